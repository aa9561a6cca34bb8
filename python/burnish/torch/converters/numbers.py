"""Python's arithmetic on sizes and other numbers."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..network import Network, Value
from . import elementwise
from .registry import aten, register_converter

_register = partial(register_converter, arithmetic=False)


@aten("sym_size.int", arithmetic=False)
def size(net: Network, x: Value, axis: int) -> Value:
    return net.cast(net.size(x, axis), torch.int64)


@aten("sym_numel", arithmetic=False)
def numel(net: Network, x: Value) -> Value:
    return net.op("Size", x, dtype=torch.int64)


@aten("_local_scalar_dense item", arithmetic=False)
def item(net: Network, x: Value) -> Value:
    return net.op("Reshape", x, [])


def _apply(net: Network, *operands: Any, type: str) -> Value:
    return net.op(type, *elementwise.promoted(net, *operands))


for _function, _type in {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.truediv: "Div",
    operator.mod: "Mod",
    operator.pow: "Pow",
    operator.neg: "Neg",
    torch.sym_max: "Max",
    torch.sym_min: "Min",
    torch.sym_float: "Identity",
    torch.sym_int: "Identity",
    math.trunc: "Identity",
    torch._sym_sqrt: "Sqrt",  # type: ignore[attr-defined]
}.items():
    _register(_function)(partial(_apply, type=_type))
for _name, _type in elementwise.COMPARISONS.items():
    _register(getattr(operator, _name))(partial(elementwise.compare, type=_type))
_register(math.floor)(lambda net, x: net.op("Floor", net.cast(x, torch.float64)))
_register(math.ceil)(lambda net, x: net.op("Ceil", net.cast(x, torch.float64)))


@_register(operator.floordiv)
def floor_divide(net: Network, a: Any, b: Any) -> Value:
    if isinstance(b, int) and b > 0 and net.dtype == torch.int64 and statically_known_true(net.result >= 0):
        return _apply(net, a, b, type="Div")
    return elementwise.divide(net, a, b, "floor")
