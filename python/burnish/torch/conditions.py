"""What a trace assumed of the sizes that vary. A call that breaks one of these conditions is refused.

Tracing takes such a size to be at least 2, and keeps no record of the questions that this alone answers. A range may
start at 1, so those are gathered here: the model's own branches, and the axes that a `squeeze` would remove.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram

from . import signature
from .converters import aten_operators

_TORCH = os.path.dirname(torch.__file__) + os.sep
_SQUEEZES = aten_operators("squeeze squeeze.dim squeeze.dims squeeze_ squeeze_.dim squeeze_.dims")


def _is_model_code(file: str) -> bool:
    return not file.startswith(_TORCH) or file.startswith(_TORCH + "nn")


def _is_asked_by_model() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename in (__file__, torch.__file__):
        frame = frame.f_back
    return _is_model_code(frame.f_code.co_filename)


def _differs(question: torch.SymBool, ones: Collection[Any]) -> bool:
    """Whether the answer would change if these symbols were 1."""
    expression, examples = question.node.expr, question.node.shape_env.backed_var_to_val
    if not ones or not expression.free_symbols <= examples.keys():
        return False
    return expression.xreplace(examples) != expression.xreplace({**examples, **dict.fromkeys(ones, sympy.Integer(1))})


class _Trace:
    """Exports, and answers the model's comparisons of sizes as if the symbols `ones` were 1."""

    def __init__(self, export: Callable[[], ExportedProgram], ones: Collection[Any] = ()) -> None:
        self.held: list[Any] = []  # what held at each branch
        self.at_one: set[Any] = set()  # the symbols of the branches that a size of 1 would take otherwise
        decide = torch.SymBool.__bool__

        def record(question: torch.SymBool) -> bool:
            truth, expression = decide(question), question.node.expr
            if _is_asked_by_model():
                self.held.append(expression if truth else sympy.Not(expression))
                for symbols in [*([symbol] for symbol in expression.free_symbols), expression.free_symbols]:
                    self.at_one.update(symbols if _differs(question, symbols) else ())
            return truth

        def pretending(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
            def answer(a: Any, b: Any) -> Any:
                question = compare(a, b)
                flips = isinstance(question, torch.SymBool) and _is_asked_by_model() and _differs(question, ones)
                return not decide(question) if flips else question

            return answer

        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(torch.SymBool, "__bool__", record))
            for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__") if ones else ():
                patches.enter_context(mock.patch.object(torch.SymInt, name, pretending(getattr(torch.SymInt, name))))
            self.exported = export()

    def is_like(self, other: _Trace) -> bool:
        def parts(exported: ExportedProgram) -> Any:
            graphs = [getattr(module, "code", None) for module in exported.graph_module.modules()]
            return graphs, str(exported.call_spec), list(exported.constants)

        ours, theirs = self.exported, other.exported
        return parts(ours) == parts(theirs) and all(
            map(torch.equal, ours.constants.values(), theirs.constants.values())
        )


def _is_same_at_one(export: Callable[[], ExportedProgram], first: _Trace) -> bool:
    """Many branches for size 1 lead to the same graph either way."""
    counts = range(1, len(first.at_one) + 1)
    try:
        others = (_Trace(export, ones) for count in counts for ones in itertools.combinations(first.at_one, count))
        return len(counts) <= 3 and all(other.at_one <= first.at_one and other.is_like(first) for other in others)
    except Exception:  # the other path cannot be traced
        return False


def export_with_branches(export: Callable[[], ExportedProgram]) -> ExportedProgram:
    first = _Trace(export)
    vars(first.exported)["burnish_branches"] = [] if _is_same_at_one(export, first) else first.held
    return first.exported


def _unsqueezed(exported: ExportedProgram) -> Iterator[Any]:
    for module in exported.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if node.target in _SQUEEZES and (shape := node.args[0].meta["val"].shape):  # type: ignore[union-attr]
                axes: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(len(shape)))
                sizes = [shape[axis] for axis in ([axes] if isinstance(axes, int) else axes)]
                yield from (sympy.Ne(size.node.expr, 1) for size in sizes if isinstance(size, torch.SymInt))


def _is_incidental(guard: Any) -> bool:
    """PyTorch's own rules ask whether a size is 1, to choose strides and broadcasts that hold at 1 too."""
    place = guard.sloc.framework_loc
    inequations = all(isinstance(relation, sympy.Ne) for relation in guard.expr.atoms(sympy.Rel))
    return inequations and not _is_model_code(getattr(place, "filename", str(place)))


def find_conditions(traced: ExportedProgram, decomposed: ExportedProgram, environment: Any) -> list[list[Any]]:
    """As [expression, text]."""
    found = [*getattr(traced, "burnish_branches", ()), *_unsqueezed(traced)]
    found += [guard.expr for guard in environment.guards if not _is_incidental(guard)]
    for node in decomposed.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        found += [each.meta["val"].node.expr for each in node.all_input_nodes if hasattr(each.meta["val"], "node")]
    conditions = []
    for condition in dict.fromkeys(map(environment.replace, dict.fromkeys(found))):
        if condition.free_symbols:
            with contextlib.suppress(KeyError):
                conditions.append([signature.encode(condition), str(condition)])
    return conditions
