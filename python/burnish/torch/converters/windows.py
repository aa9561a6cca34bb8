"""Convolution, pooling and resizing."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..network import Declined, Network, Value
from .registry import aten


def _each(values: Any, count: int) -> list[int]:
    """One number stands for every axis."""
    listed = list(values) if isinstance(values, list | tuple) else [values]
    if any(isinstance(value, Value) for value in listed):
        raise Declined("its window varies")
    return listed * count if len(listed) == 1 else listed


@aten("convolution")
def convolution(
    net: Network,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Value:
    axes = weight.rank - 2
    window = {"strides": _each(stride, axes), "pads": _each(padding, axes) * 2, "dilations": _each(dilation, axes)}
    if transposed:
        window["output_padding"] = _each(output_padding, axes)
    return net.op("ConvTranspose" if transposed else "Conv", x, weight, bias, dtype=None, group=groups, **window)


def _batched(net: Network, type: str, x: Value, axes: int, **attributes: Any) -> Value:
    if x.rank > axes + 1:
        return net.op(type, x, **attributes)
    return net.op("Squeeze", net.op(type, net.op("Unsqueeze", x, [0]), **attributes), [0])


def _pool(net: Network, type: str, x: Value, axes: int, kernel: Any, stride: Any, padding: Any, **more: Any) -> Value:
    more.update(kernel_shape=_each(kernel, axes), strides=_each(stride or kernel, axes), pads=_each(padding, axes) * 2)
    return _batched(net, type, x, axes, **more)


def _max_pool(
    net: Network, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, axes: int
) -> list[Value]:
    dilations = _each(dilation, axes)
    return [_pool(net, "MaxPool", x, axes, kernel, stride, padding, dilations=dilations, ceil_mode=ceil_mode)]


def _average_pool(
    net: Network,
    x: Value,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    padded: bool,
    divisor: Any,
    axes: int,
) -> Value:
    if divisor is not None:
        raise Declined("it has a divisor_override")
    return _pool(net, "AveragePool", x, axes, kernel, stride, padding, ceil_mode=ceil_mode, count_include_pad=padded)


def _adaptive_pool(net: Network, x: Value, sizes: Any, axes: int, kind: str) -> Value:
    return _batched(net, f"burnish::Adaptive{kind}Pool", x, axes, output_size=_each(sizes, axes))


def _adaptive_max_pool(net: Network, x: Value, sizes: Any, axes: int) -> list[Value]:
    return [_adaptive_pool(net, x, sizes, axes, "Max")]


for _axes in (2, 3):
    aten(f"max_pool{_axes}d_with_indices")(partial(_max_pool, axes=_axes))
    aten(f"avg_pool{_axes}d")(partial(_average_pool, axes=_axes))
    aten(f"_adaptive_avg_pool{_axes}d")(partial(_adaptive_pool, axes=_axes, kind="Average"))
    aten(f"adaptive_max_pool{_axes}d")(partial(_adaptive_max_pool, axes=_axes))


def _resize(net: Network, x: Value, sizes: Any, align_corners: bool, scales: Any, mode: str) -> Value:
    if scales is not None and align_corners:  # where only the resulting sizes count
        sizes = [size if isinstance(size, int) else None for size in net.result.shape[2:]]
        if None in sizes and not all(float(scale).is_integer() for scale in scales):
            raise Declined("it aligns corners at a scale that is not whole, and its sizes vary")
        sizes, scales = (None, scales) if None in sizes else (sizes, None)
    if scales is not None and any(isinstance(scale, Value) for scale in scales):
        raise Declined("its scale varies")
    return net.op(
        "Resize",
        x,
        None,
        None if scales is None else net.constant(list(map(float, scales)), torch.float64),
        sizes,
        axes=list(range(2, x.rank)),
        mode=mode,
        coordinate_transformation_mode="align_corners" if align_corners else "half_pixel",
    )


aten("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(partial(_resize, mode="linear"))
aten("upsample_bicubic2d.vec")(partial(_resize, mode="cubic"))


@aten("grid_sampler_2d grid_sampler_3d")
def grid_sample(net: Network, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    if modes[mode] == "cubic" and padding:
        raise Declined("ONNX pads cubic samples in another way")
    return net.op("GridSample", x, grid, mode=modes[mode], padding_mode=paddings[padding], align_corners=align_corners)
