"""Indexing by tensors."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch

from ..network import Declined, Network, Value, inverse
from .elementwise import select
from .registry import aten


@aten("embedding")
def embedding(net: Network, table: Value, indices: Value, *training_options: Any) -> Value:
    return net.op("Gather", table, indices)


@aten("index_select")
def index_select(net: Network, x: Value, axis: int, indices: Value) -> Value:
    if not x.rank:
        raise Declined("its input has no axis")
    return net.op("Gather", x, net.op("Reshape", indices, [-1]), axis=axis)


@aten("gather")
def gather(net: Network, x: Value, axis: int, indices: Value, sparse_grad: bool) -> Value:
    if not x.rank or not indices.rank:
        raise Declined("an input has no axis")
    return net.op("GatherElements", x, indices, axis=axis)


@aten("nonzero")
def nonzero(net: Network, x: Value) -> Value:
    if not x.rank:
        raise Declined("its input has no axis")
    return net.op("Transpose", net.op("NonZero", x, dtype=torch.int64))


@aten("masked_select")
def masked_select(net: Network, x: Value, mask: Value) -> Value:
    x, mask = _broadcast(net, [x, mask])
    return net.op("Compress", x, net.op("Reshape", mask, [-1]))


def _broadcast(net: Network, values: list[Value]) -> list[Value]:
    shapes = [net.op("Shape", x, dtype=torch.int64) for x in values]
    return [reduce(lambda grown, shape: net.op("Expand", grown, shape), shapes, x) for x in values]


def _is_mask(index: Value) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _by_axis(net: Network, indices: list[Value | None]) -> dict[int, Value]:
    """Integer indices for each indexed axis. A mask stands for its true positions, on as many axes as it has."""
    found, axis = {}, 0
    for index in indices:
        if index is not None and _is_mask(index):
            if not index.rank:
                raise Declined("a mask has no axis")
            positions = net.op("NonZero", index, dtype=torch.int64)
            for row in range(index.rank):
                found[axis + row] = Value(net.op("Gather", positions, row).name, torch.int64, (None,))
            axis += index.rank
            continue
        if index is not None:
            found[axis] = net.cast(index, torch.int64)
        axis += 1
    return found


def _coordinates(net: Network, by_axis: dict[int, Value]) -> Value:
    columns = [net.op("Unsqueeze", column, [-1]) for column in _broadcast(net, list(by_axis.values()))]
    return net.op("Concat", *columns, axis=-1)


def _orders(x: Value, by_axis: dict[int, Value]) -> tuple[list[int], list[int]]:
    """The order that puts x's indexed axes first, and the one from what that selects to what PyTorch does.

    In PyTorch the indices' axes come first, unless the indexed axes are neighbours: then they take their place.
    """
    axes, rank = list(by_axis), max(index.rank for index in by_axis.values())
    others = [axis for axis in range(x.rank) if axis not in axes]
    leading = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return axes + others, [*range(rank, rank + leading), *range(rank), *range(rank + leading, rank + len(others))]


@aten("index.Tensor")
def index(net: Network, x: Value, indices: list[Value | None]) -> Value:
    by_axis = _by_axis(net, indices)
    if len(by_axis) == 1:
        ((axis, only),) = by_axis.items()
        return net.op("Gather", x, only, axis=axis)
    before, after = _orders(x, by_axis)
    return net.permute(net.op("GatherND", net.permute(x, before), _coordinates(net, by_axis)), after)


@aten("index_put")
def index_put(net: Network, x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Value:
    *whole, mask = indices
    values = net.cast(values, x.dtype)
    if not accumulate and not any(whole) and mask and _is_mask(mask) and all(size == 1 for size in values.shape):
        trailing = x.rank - len(whole) - mask.rank
        mask = net.op("Unsqueeze", mask, list(range(-trailing, 0))) if trailing else mask
        return select(net, net.cast(mask, torch.bool), net.op("Reshape", values, []), x)
    by_axis = _by_axis(net, indices)
    before, after = _orders(x, by_axis)
    shape = net.op("Shape", index(net, x, indices), dtype=torch.int64)
    if values.rank > len(after):
        values = net.op("Squeeze", values, list(range(values.rank - len(after))))
    updates = net.permute(net.op("Expand", values, shape), inverse(after))
    reduction = "none" if not accumulate else "max" if x.dtype == torch.bool else "add"
    scattered = net.op("ScatterND", net.permute(x, before), _coordinates(net, by_axis), updates, reduction=reduction)
    return net.permute(scattered, inverse(before))


@aten("scatter.src scatter.value")
def scatter(net: Network, x: Value, axis: int, indices: Value, source: Any, reduction: str = "none") -> Value:
    if not x.rank or not indices.rank:
        raise Declined("an input has no axis")
    sizes, source = [net.size(indices, each) for each in range(indices.rank)], net.cast(source, x.dtype)
    updates = net.op("Slice", source, [0] * len(sizes), sizes) if source.rank else net.op("Expand", source, sizes)
    return net.op("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)


@aten("scatter_add")
def scatter_add(net: Network, x: Value, axis: int, indices: Value, source: Value) -> Value:
    return scatter(net, x, axis, indices, source, "add")


@aten("scatter_reduce.two")
def scatter_reduce(
    net: Network, x: Value, axis: int, indices: Value, source: Value, way: str, include_self: bool
) -> Value:
    reduction = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.get(way)
    if reduction is None or not include_self:
        raise Declined("it takes a mean, or leaves the first values out")
    return scatter(net, x, axis, indices, source, reduction)


@aten("topk")
def topk(net: Network, x: Value, count: Any, axis: int, largest: bool, ordered: bool = True) -> list[Value]:
    if not x.rank or x.dtype == torch.bool:
        raise Declined("its input has no axis, or holds bools")
    values, positions = net.ops("TopK", 2, x, [count], axis=axis, largest=largest)
    return [values, Value(positions.name, torch.int64)]


@aten("sort sort.stable")
def sort(net: Network, x: Value, dim: int, descending: bool, stable: bool = True) -> list[Value]:
    return topk(net, x, net.size(x, dim) if x.rank else 1, dim, descending)
