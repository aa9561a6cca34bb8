"""Tensors made from nothing but sizes."""

from __future__ import annotations

from typing import Any

import torch

from ..network import Declined, Network, Value
from .registry import aten


@aten("full", arithmetic=False)
def full(net: Network, sizes: Any, value: Any, dtype: Any = None) -> Value:
    return net.op("Expand", net.cast(value, net.dtype), sizes)


@aten("full_like", arithmetic=False)
def full_like(net: Network, x: Value, value: Any, dtype: Any) -> Value:
    return full(net, [net.size(x, axis) for axis in range(x.rank)], value)


@aten("empty.memory_format empty_strided empty_permuted", arithmetic=False)
def empty(net: Network, sizes: Any, order: Any = None, dtype: Any = None) -> Value:
    return full(net, sizes, 0)


@aten("scalar_tensor", arithmetic=False)
def scalar_tensor(net: Network, value: Any, dtype: Any) -> Value:
    return net.cast(value, net.dtype)


@aten("arange.start_step", arithmetic=False)
def arange(net: Network, start: Any, end: Any, step: Any, dtype: Any) -> Value:
    bounds = (start, end, step)
    if any(isinstance(x, float) or (isinstance(x, Value) and x.dtype.is_floating_point) for x in bounds):
        if not isinstance(count := net.result.shape[0], int):
            raise Declined("its length varies, and its bounds are not integers")
        steps = net.cast(net.op("Range", 0, count, 1), torch.float64)
        return net.op("Add", net.op("Mul", steps, net.cast(step, torch.float64)), net.cast(start, torch.float64))
    return net.op("Range", *bounds)
