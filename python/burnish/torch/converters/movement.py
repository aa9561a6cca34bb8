"""Views and copies."""

from __future__ import annotations

from typing import Any

import torch

from ..network import Declined, Network, Value
from .registry import aten

END = 2**63 - 1


@aten("clone alias detach lift_fresh_copy _to_copy", arithmetic=False)
def identity(net: Network, x: Value, dtype: Any = None) -> Value:
    return x


@aten("view _unsafe_view view_copy", arithmetic=False)
def view(net: Network, x: Value, sizes: list[Any]) -> Value:
    sizes = [known if isinstance(known, int) else size for known, size in zip(net.result.shape, sizes, strict=True)]
    return net.op("Reshape", x, sizes, allowzero=1)


@aten("permute permute_copy", arithmetic=False)
def permute(net: Network, x: Value, order: list[int]) -> Value:
    return net.permute(x, [axis % x.rank for axis in order])


@aten("expand", arithmetic=False)
def expand(net: Network, x: Value, sizes: list[Any], implicit: bool) -> Value:
    return net.op("Expand", x, [1 if size == -1 else size for size in sizes])


@aten("copy", arithmetic=False)
def copy(net: Network, x: Value, source: Value, non_blocking: bool) -> Value:
    return net.op("Expand", source, [net.size(x, axis) for axis in range(x.rank)])


@aten("squeeze.dims", arithmetic=False)
def squeeze(net: Network, x: Value, axes: list[int]) -> Value:
    axes = [axis for axis in axes if x.rank and x.shape[axis] == 1]
    return net.op("Squeeze", x, axes) if axes else x


@aten("unsqueeze", arithmetic=False)
def unsqueeze(net: Network, x: Value, axis: int) -> Value:
    return net.op("Unsqueeze", x, [axis])


@aten("slice.Tensor slice_copy.Tensor", arithmetic=False)
def take_slice(net: Network, x: Value, axis: int, start: Any, end: Any, step: Any = 1) -> Value:
    return net.op("Slice", x, [start or 0], [END if end is None else end], [axis], [step])


@aten("select.int select_copy.int", arithmetic=False)
def select(net: Network, x: Value, axis: int, index: Any) -> Value:
    return net.op("Gather", x, net.cast(index, torch.int64), axis=axis)


@aten("split_with_sizes", arithmetic=False)
def split(net: Network, x: Value, sizes: list[Any], axis: int) -> list[Value]:
    return net.ops("Split", len(sizes), x, sizes, axis=axis)


@aten("cat", arithmetic=False)
def cat(net: Network, parts: list[Value], axis: int) -> Value:
    kept = [part for part in parts if part.rank == net.result.dim()]  # PyTorch skips those of shape [0]
    return net.op("Concat", *(net.cast(part, net.dtype) for part in kept), axis=axis)


@aten("slice_scatter", arithmetic=False)
def slice_scatter(net: Network, x: Value, source: Value, axis: int, start: Any, end: Any, step: Any) -> Value:
    source = net.cast(source, x.dtype)
    length, count = x.shape[axis], source.shape[axis]
    if step == 1 and count != 0:
        before, after = (
            take_slice(net, x, axis, 0, start or 0),
            take_slice(net, x, axis, END if end is None else end, END),
        )
        return net.op("Concat", before, source, after, axis=axis)
    if length is None or any(isinstance(bound, Value) for bound in (start, end, step)):
        raise Declined("it has a step along an axis whose size varies")
    places = {place: length + i for i, place in enumerate(range(length)[start:end:step])}
    return net.op(
        "Gather", net.op("Concat", x, source, axis=axis), [places.get(i, i) for i in range(length)], axis=axis
    )


@aten("repeat", arithmetic=False)
def repeat(net: Network, x: Value, counts: list[Any]) -> Value:
    if len(counts) > x.rank:
        x = net.op("Unsqueeze", x, list(range(len(counts) - x.rank)))
    return net.op("Tile", x, counts)


@aten("flip", arithmetic=False)
def flip(net: Network, x: Value, axes: list[int]) -> Value:
    count = len(axes)
    return net.op("Slice", x, [-1] * count, [-END] * count, axes, [-1] * count) if count and x.rank else x


@aten("constant_pad_nd", arithmetic=False)
def pad(net: Network, x: Value, amounts: list[Any], value: Any) -> Value:
    axes = [-1 - i for i in range(len(amounts) // 2)]
    return net.op("Pad", x, [*amounts[::2], *amounts[1::2]], net.cast(value, x.dtype), axes) if axes else x


@aten("diagonal", arithmetic=False)
def diagonal(net: Network, x: Value, offset: int, first: int, second: int) -> Value:
    rows, columns = x.shape[first], x.shape[second]
    if rows is None or columns is None:
        raise Declined("the sizes of its two axes vary")
    others = [axis for axis in range(x.rank) if axis not in (first % x.rank, second % x.rank)]
    flat = net.op("Reshape", permute(net, x, [*others, first, second]), [0] * len(others) + [rows * columns])
    start = offset if offset >= 0 else -offset * columns
    return take_slice(net, flat, -1, start, start + net.result.shape[-1] * (columns + 1), columns + 1)


@aten("unfold", arithmetic=False)
def unfold(net: Network, x: Value, axis: int, size: int, step: int) -> Value:
    if not x.rank:
        raise Declined("its input has no axis")
    axis %= x.rank
    starts = net.op("Range", 0, net.op("Sub", net.size(x, axis), size - 1), step)
    windows = net.op("Gather", x, net.op("Add", net.op("Unsqueeze", starts, [1]), list(range(size))), axis=axis)
    return net.op("Transpose", windows, perm=[i for i in range(x.rank + 1) if i != axis + 1] + [axis + 1])
