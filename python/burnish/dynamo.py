"""For exported programs, as in torch_tensorrt.dynamo."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from .errors import ModelError, OptionError
from .torch import api, capture
from .torch.module import CompiledModule


def trace(
    mod: Any, inputs: Any = None, *, arg_inputs: Any = None, kwarg_inputs: Mapping[str, Any] | None = None
) -> ExportedProgram:
    """torch.export, with `Input`s for the shapes."""
    arguments = capture.gather_arguments(kwarg_inputs, inputs=inputs, arg_inputs=arg_inputs)
    return capture.export(api.as_module(mod), arguments or capture.Arguments((), {}))


def compile(exported_program: ExportedProgram, inputs: Any = None, **settings: Any) -> CompiledModule:
    """`inputs` are optional, and give the sizes to tune for."""
    if not isinstance(exported_program, ExportedProgram):
        raise OptionError(f"expected an ExportedProgram, not a {type(exported_program).__name__}: use burnish.compile")
    return api.compile_method(exported_program, "forward", {**settings, "inputs": inputs})


def convert_exported_program_to_serialized_trt_engine(
    exported_program: ExportedProgram, inputs: Any = None, **settings: Any
) -> bytes:
    return api.convert_method_to_trt_engine(exported_program, inputs=inputs, **settings)


def refit_module_weights(
    compiled_module: CompiledModule,
    new_weight_module: Any,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    verify_output: bool = False,
    in_place: bool = False,
) -> CompiledModule:
    """`verify_output` compares the result with the new module's on the inputs, to within 16-bit rounding."""
    refitted = (compiled_module if in_place else copy.deepcopy(compiled_module)).refit(new_weight_module)
    if verify_output:
        if arg_inputs is None and kwarg_inputs is None:
            raise OptionError("verify_output needs arg_inputs or kwarg_inputs")
        model = new_weight_module.module() if isinstance(new_weight_module, ExportedProgram) else new_weight_module
        with torch.no_grad():
            results = [each(*(arg_inputs or ()), **(kwarg_inputs or {})) for each in (refitted, model)]
        try:
            torch.testing.assert_close(*results, rtol=2e-2, atol=2e-2)
        except AssertionError as error:
            raise ModelError(f"the refitted module differs from the new one: {error}") from None
    return refitted
