"""Runs a TorchScript graph in Python, so that torch.export can trace it with sizes that vary."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..errors import UnsupportedError
from .network import number_dtype

_NUMBERS: Any = (int, float, *torch.types.py_sym_types)


def _as_number(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: convert(x.item() if isinstance(x, torch.Tensor) else x)


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _raise(message: str, *kind: Any) -> None:
    raise RuntimeError(message)


def _divide(a: Any, b: Any, rounding: str | None = None) -> Any:
    return a / b if rounding is None else a // b if rounding == "floor" else torch.sym_int(a / b)


# Whatever their operands are. A number that tracing wrapped in a tensor stays a number, so that sizes stay symbolic.
_BUILT_IN: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::RaiseException": _raise,
    "prim::device": lambda x: x.device,
    "prim::dtype": lambda x: x.dtype,
    "prim::is_cuda": lambda x: x.is_cuda,
    "prim::is_nested": lambda x: x.is_nested,
    # Which steers nn.Transformer's layers away from their opaque kernels for inference.
    **dict.fromkeys(["aten::is_grad_enabled", "prim::requires_grad"], lambda *x: True),
    "aten::size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "aten::numel": lambda x: x.numel(),
    "aten::_convolution": lambda *operands: torch.convolution(*operands[:9]),
    "aten::dim": lambda x: x.dim(),
    "aten::len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x),
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": operator.setitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": torch.sym_not,
    "aten::append": _append,
    "aten::list": list,
    "aten::format": lambda text, *items: text,
    "aten::warn": lambda *items: None,
    "aten::Bool": _as_number(bool),
    "aten::Float": _as_number(torch.sym_float),
    "aten::Int": _as_number(torch.sym_int),
    "aten::IntImplicit": _as_number(torch.sym_int),
    "aten::ScalarImplicit": _as_number(lambda x: x),
    **dict.fromkeys(["prim::NumToTensor", "prim::unchecked_cast", "prim::data"], lambda x: x),
}
# For operands that are not tensors.
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "aten::add": lambda a, b, alpha=1: a + (b if alpha == 1 else b * alpha),
    "aten::sub": lambda a, b, alpha=1: a - b * alpha,
    "aten::rsub": lambda a, b, alpha=1: b - a * alpha,
    "aten::div": _divide,
    "prim::max": lambda *items: functools.reduce(torch.sym_max, items if len(items) > 1 else items[0]),
    "prim::min": lambda *items: functools.reduce(torch.sym_min, items if len(items) > 1 else items[0]),
    "aten::floor_divide": operator.floordiv,
    "aten::remainder": operator.mod,
    "aten::sqrt": torch.sym_sqrt,  # type: ignore[attr-defined]
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::slice": lambda items, *bounds: items[slice(*bounds)],
    "aten::__contains__": operator.contains,
    **{f"aten::{name}": getattr(operator, name) for name in "eq floordiv ge gt le lt mul ne neg pow".split()},
}
_DTYPES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool".split()
_ENUMS: dict[str, dict[int, Any]] = {
    "ScalarType": {**{number: getattr(torch, name) for number, name in enumerate(_DTYPES)}, 15: torch.bfloat16},
    "Layout": {0: torch.strided},
    "MemoryFormat": dict(
        enumerate([torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d])
    ),
}


def is_script(model: Any) -> bool:
    return isinstance(getattr(model, "_c", None), torch._C.ScriptModule)


class _Mirror(torch.nn.Module):
    """A script module's tensors and submodules under the same names, where torch.export can replace them."""

    def __init__(self, script: Any) -> None:
        super().__init__()
        vars(self)["_script"] = script
        self.training = script._c.hasattr("training") and script.training
        self._parameters.update(
            (name, torch.nn.Parameter(x, requires_grad=False)) for name, x in script.named_parameters(recurse=False)
        )
        self._buffers.update(script.named_buffers(recurse=False))
        self._modules.update((name, _Mirror(child)) for name, child in script._modules.items())

    def read(self, name: str) -> Any:
        held = next((each for each in (self._parameters, self._buffers, self._modules) if name in each), None)
        return vars(self)["_script"]._c.getattr(name) if held is None else held[name]


class Interpreted(_Mirror):
    def __init__(self, script: Any, method: str) -> None:
        super().__init__(script)
        compiled = script._c._get_method(method)
        graph, kind = compiled.inlined_graph, inspect.Parameter.POSITIONAL_OR_KEYWORD
        # A frozen module keeps its weights here.
        self.constants = lambda: [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
        signature = inspect.Signature(
            [
                inspect.Parameter(
                    each.name.replace(".", "_"),
                    kind,
                    **({"default": each.default_value} if each.has_default_value() else {}),
                )
                for each in compiled.schema.arguments[1:]
            ]
        )

        def forward(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return _run_block(graph, [self, *bound.args], {})[0]

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward  # type: ignore[method-assign]


def _run_block(block: Any, arguments: list[Any], values: dict[int, Any]) -> list[Any]:
    values.update(zip((each.unique() for each in block.inputs()), arguments, strict=True))
    for node in block.nodes():
        results = _run_node(node, [values[each.unique()] for each in node.inputs()], values)
        values.update(zip((each.unique() for each in node.outputs()), results, strict=False))
    return [values[each.unique()] for each in block.outputs()]


def _run_node(node: Any, operands: list[Any], values: dict[int, Any]) -> Any:
    """Gives a sequence of results."""
    kind = node.kind()
    if kind == "prim::Constant":
        value = node.output().toIValue()
        traced_number = (
            isinstance(value, torch.Tensor) and not value.dim() and value.dtype in (torch.int64, torch.float64)
        )
        if traced_number:
            with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
                value = value.item()
        return [value]
    if kind == "prim::GetAttr":
        return [operands[0].read(node.s("name"))]
    if kind == "prim::If":
        return _run_block(list(node.blocks())[0 if operands[0] else 1], [], values)
    if kind == "prim::Loop":
        (count, going, *carried), turn = operands, 0
        while going and turn < count:
            going, *carried = _run_block(next(node.blocks()), [turn, *carried], values)
            turn += 1
        return carried
    if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
        return operands[0]
    if kind == "prim::ConstantChunk":
        return operands[0].chunk(node.i("chunks"), node.i("dim"))
    if kind in _BUILT_IN:
        return [_BUILT_IN[kind](*operands)]
    if kind in _IN_PYTHON and not any(isinstance(x, torch.Tensor) for x in operands):
        return [_IN_PYTHON[kind](*operands)]
    result = _call_operator(node, operands)
    return result if node.outputsSize() > 1 else [result]


def _call_operator(node: Any, operands: list[Any]) -> Any:
    if node.schema() == "(no schema)":
        raise UnsupportedError(f"TorchScript's {node.kind()} is not supported")
    schema = torch._C.parse_schema(node.schema())
    namespace, name = schema.name.split("::")
    function = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
    args, kwargs = [], {}
    for argument, value in zip(function._schema.arguments, operands, strict=False):
        kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
        if kind in _ENUMS and isinstance(value, int):
            value = _ENUMS[kind][value]
        elif kind == "Tensor" and isinstance(value, _NUMBERS):
            value = torch.scalar_tensor(value, dtype=number_dtype(value))
        if argument.kwarg_only:
            kwargs[argument.name] = value
        else:
            args.append(value)
    return function(*args, **kwargs)
