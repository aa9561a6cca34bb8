"""torch.compile(model, backend="burnish", options={...})"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from ..errors import OptionError, UnsupportedError
from . import graphs, watch
from .capture import device_of, refuse_training
from .lowering import Lowered, lower
from .program import Program, decompositions
from .runtime import EngineModule
from .settings import Settings, log


@dataclass
class _Fit:
    """The engines for one set of weights. torch.compile runs one graph for all the modules of a class."""

    engines: list[EngineModule]
    graph: GraphModule
    fingerprints: list[bytes]
    storages: list[weakref.ref[Any]]
    renewals: int


class _CompiledGraph:
    """Takes weights and inputs alike as arguments. It builds at the first call, and refits when weights change."""

    _boxed_call = True

    def __init__(self, module: GraphModule, settings: Settings) -> None:
        about = torch._guards.TracingContext.get().fw_metadata
        assert about is not None
        self._static = sorted(set(about.static_input_indices) - set(about.mutated_inp_runtime_indices))
        self._nodes = module.graph.find_nodes(op="placeholder")
        device = device_of(node.meta.get("val") for node in module.graph.nodes)
        if settings.device not in (None, device):
            raise OptionError(f"under torch.compile the device is the tensors' own, {device}, not {settings.device}")
        self._program: Any = Program(module, device, {}, list(module.graph.output_node().args[0]))  # type: ignore[arg-type]
        self._settings, self._lock = settings, threading.Lock()
        self._lowered: Lowered | None = None
        self._fits: dict[tuple[Any, ...], _Fit] = {}

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if self._lowered is None:
            with self._lock:
                self._lowered = self._lowered or self._lower(arguments)
        weights = [arguments[index] for index in self._weights]
        places = watch.places(weights)
        fit = self._fits.get(places)
        if fit is None or fit.renewals != watch.renewals or not all(map(watch.is_marked, weights)):
            with self._lock:
                fit = self._refit(places, weights)
        return fit.graph.forward(*self._constants, *[arguments[index] for index in self._passed])

    def _lower(self, arguments: list[Any]) -> Lowered:
        program, constants = self._program, dict(self._program.weights.values())
        watched = [index for index in self._static if watch.mark(arguments[index])]
        if len(watched) < len(self._static):
            log.warning(
                "%d weights lie in memory that cannot be watched for changes, such as a mapped file, so they are read "
                "at each call, which is slower; burnish.compile, or copy.deepcopy(model) first, avoids that",
                len(self._static) - len(watched),
            )
        program.weights.update({self._nodes[index]: (str(index), arguments[index]) for index in watched})
        lowered = lower(program, self._settings, program.device)
        self._steps = lowered.steps
        self._weights = sorted(
            {int(name) for each in lowered.engines for name in each.weight_names if name not in constants}
        )
        self._constants = [constants[name] for name in lowered.kept if name in constants]
        self._passed = [int(name) for name in lowered.kept if name not in constants]
        self._passed += sorted(set(range(len(arguments))) - set(watched))
        weights = [arguments[index] for index in self._weights]
        self._keep(watch.places(weights), weights, lowered.engines, list(map(watch.fingerprint, weights)), -1)
        self._program = None  # which would keep the first weights alive
        return Lowered([], [], {}, lowered.report)

    def _refit(self, places: tuple[Any, ...], weights: list[torch.Tensor]) -> _Fit:
        for weight in weights:
            watch.mark(weight)
        renewals, fingerprints = watch.renewals, list(map(watch.fingerprint, weights))
        fit = self._fits.get(places) or next(reversed(self._fits.values()))
        if fit is self._fits.get(places) and fingerprints == fit.fingerprints:
            fit.renewals = renewals
            return fit
        changed = {
            str(index): weight
            for index, weight, new, old in zip(self._weights, weights, fingerprints, fit.fingerprints, strict=True)
            if new != old
        }
        if changed:
            log.info("refitting %d changed weights", len(changed))
        return self._keep(places, weights, [each.refitted(changed) for each in fit.engines], fingerprints, renewals)

    def _keep(
        self, places: Any, weights: list[Any], engines: list[EngineModule], fingerprints: list[bytes], renewals: int
    ) -> _Fit:
        storages = [weakref.ref(weight.untyped_storage()) for weight in weights]
        fit = _Fit(engines, graphs.decode(self._steps, engines, {}), fingerprints, storages, renewals)
        alive = {key: each for key, each in self._fits.items() if all(ref() is not None for ref in each.storages)}
        self._fits = {**alive, places: fit}
        return fit


class _Inference(torch.autograd.Function):
    """Makes a backward pass fail by name, where it would otherwise leave some gradients out in silence."""

    @staticmethod
    def forward(context: Any, run: Callable[..., Any], *arguments: Any) -> Any:
        return tuple(run(*arguments))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> None:
        raise UnsupportedError("Burnish only infers, so a model compiled with it cannot be used for training")


def _refuse_training_modules(example_inputs: list[Any]) -> None:
    used = set(map(id, example_inputs))
    for value in InstructionTranslator.current_tx().output.root_tx.f_locals.values():
        for path, module in value.named_modules() if isinstance(value, torch.nn.Module) else ():
            if module.training and any(id(weight) in used for weight in module.parameters(recurse=False)):
                refuse_training(f"the module {path or type(module).__name__!r}")


def backend(
    module: GraphModule, example_inputs: list[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` is for Inductor, and has no effect."""
    settings = Settings.parse(options or {})
    _refuse_training_modules(example_inputs)
    compiler = aot_autograd(
        fw_compiler=lambda graph, _: _CompiledGraph(graph, settings),
        bw_compiler=lambda graph, _: _Inference.backward(None),
        decompositions=decompositions(settings),
    )
    with torch.no_grad():
        run = compiler(module, example_inputs)
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in example_inputs):
        return lambda *arguments: _Inference.apply(run, *arguments)
    return run
