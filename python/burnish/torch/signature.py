"""What a compiled module accepts and returns, as plain data, and the checks of a call against it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.utils._pytree import TreeSpec, tree_structure

from ..errors import InputError

# An expression is a number, a symbol's name, or [function, operands...], with sympy's names for the functions.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *truths: all(truths),
    "Or": lambda *truths: any(truths),
    "Not": operator.not_,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
}


def encode(expression: Any) -> Any:
    """Raises KeyError for a function that is not in the table."""
    if isinstance(expression, int) or expression.is_Integer:
        return int(expression)
    if isinstance(expression, sympy.Symbol | sympy.Number):
        return expression.name if expression.is_Symbol else float(expression)
    name = type(expression).__name__
    if name not in _FUNCTIONS:
        raise KeyError(name)
    return [name, *map(encode, expression.args)]


def evaluate(expression: Any, sizes: Mapping[str, int]) -> Any:
    """Gives None if a symbol is not among the sizes."""
    if not isinstance(expression, list):
        return sizes.get(expression) if isinstance(expression, str) else expression
    operands = [evaluate(operand, sizes) for operand in expression[1:]]
    try:
        return None if None in operands else _FUNCTIONS[expression[0]](*operands)
    except ZeroDivisionError:
        return None


@dataclass
class Signature:
    takes: TreeSpec  # of (args, kwargs)
    gives: TreeSpec
    names: list[str]  # of the arguments, the positional ones first
    # For each leaf: a name, and a dtype with a shape of expressions, or a fixed value, or an integer's symbol.
    inputs: list[dict[str, Any]]
    bounds: dict[str, list[int | None]]  # each symbol's least and greatest value
    conditions: list[list[Any]]  # what tracing assumed of the sizes, as [expression, text]
    weights: list[list[str]]  # for each of the model's tensors, its names: several if it is tied

    def __reduce__(self) -> tuple[Any, ...]:
        """PyTorch warns when it copies one of its own leaves."""
        return _restore, ({**vars(self), "takes": _unfold(self.takes), "gives": _unfold(self.gives)},)

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        positional = self.takes.child(0).num_children
        if len(args) != positional and len(args) + len(kwargs) == len(self.names):
            given = {**dict(zip(self.names, args, strict=False)), **kwargs}
            if set(given) == set(self.names):
                args, kwargs = tuple(given.pop(name) for name in self.names[:positional]), given
        try:
            return self.takes.flatten_up_to(_conform((args, kwargs), self.takes))
        except ValueError as error:
            got = f"{len(args)} positional" + (f" and the keywords {', '.join(kwargs)}" if kwargs else "")
            takes = ", ".join(each["name"] for each in self.inputs)
            raise InputError(f"the module was compiled for the inputs ({takes}), but got {got}: {error}") from None

    def check(self, leaves: list[Any], device: torch.device) -> None:
        """An input that was traced on another device than the module's has that one's name under "device"."""
        shapes = []
        for expected, value in zip(self.inputs, leaves, strict=True):
            name = expected["name"]
            if "dtype" in expected:
                check_tensor(name, value, torch.device(expected.get("device", device)))
                if value.dtype != expected["dtype"]:
                    raise InputError(f"input '{name}' must be {expected['dtype']}, but is {value.dtype}")
            elif "value" in expected and (type(value), value) != (type(expected["value"]), expected["value"]):
                raise InputError(f"input '{name}' was fixed at {expected['value']!r} by compiling, but is {value!r}")
            elif "shape" in expected and not isinstance(value, int):
                raise InputError(f"input '{name}' must be an int, but is a {type(value).__name__}")
            shapes.append(value.shape if "dtype" in expected else [value] if "shape" in expected else [])
        self.check_shapes(shapes)

    def check_shapes(self, shapes: list[Any]) -> None:
        sizes: dict[str, int] = {}
        sources: dict[str, str] = {}
        for expected, shape in zip(self.inputs, shapes, strict=True):
            wanted = expected.get("shape", [])
            if len(wanted) != len(shape):
                raise InputError(f"input '{expected['name']}' must have {len(wanted)} axes, but is {list(shape)}")
            for axis, (symbol, size) in enumerate(zip(wanted, shape, strict=True)):
                if isinstance(symbol, str) and symbol not in sizes:
                    sizes[symbol], sources[symbol] = size, f"axis {axis} of input '{expected['name']}'"
        for expected, shape in zip(self.inputs, shapes, strict=True):
            for axis, (expression, size) in enumerate(zip(expected.get("shape", []), shape, strict=True)):
                if (wanted := evaluate(expression, sizes)) not in (None, size):
                    why = f", like {sources[expression]}" if isinstance(expression, str) else ""
                    raise InputError(
                        f"input '{expected['name']}' is {list(shape)}, but axis {axis} must be {wanted}{why}"
                    )
        for symbol, size in sizes.items():
            least, most = self.bounds.get(symbol, (None, None))
            if (least is not None and size < least) or (most is not None and size > most):
                span = f"{least}..{'' if most is None else most}"
                raise InputError(f"{sources[symbol]} is {size}, outside the range {span} that was compiled for")
        for expression, text in self.conditions:
            if evaluate(expression, sizes) is False:
                where = ", ".join(
                    f"{symbol}, {sources[symbol]}, is {sizes[symbol]}" for symbol in sizes if symbol in text
                )
                raise InputError(f"the model was traced for sizes with {text}, but {where}")


def _unfold(spec: TreeSpec) -> Any:
    return None if spec.is_leaf() else (spec.type, spec.context, list(map(_unfold, spec.children())))


def _fold(tree: Any) -> TreeSpec:
    return tree_structure(0) if tree is None else TreeSpec(tree[0], tree[1], list(map(_fold, tree[2])))


def _restore(fields: dict[str, Any]) -> Signature:
    return Signature(**{**fields, "takes": _fold(fields["takes"]), "gives": _fold(fields["gives"])})


def _conform(value: Any, spec: TreeSpec) -> Any:
    """Lets a list stand for a tuple, and the other way round."""
    if spec.type in (list, tuple) and type(value) in (list, tuple) and len(value) == spec.num_children:
        return spec.type([_conform(item, child) for item, child in zip(value, spec.children(), strict=True)])
    if spec.type is dict and type(value) is dict and set(value) == set(spec.context):
        return {key: _conform(value[key], child) for key, child in zip(spec.context, spec.children(), strict=True)}
    return value


def check_tensor(name: str, value: Any, device: torch.device) -> None:
    if not isinstance(value, torch.Tensor):
        raise InputError(f"input '{name}' must be a tensor, but is a {type(value).__name__}")
    if value.device != device:
        raise InputError(f"input '{name}' must be on {device}, but is on {value.device}")
