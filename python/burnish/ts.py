"""For TorchScript modules, as in torch_tensorrt.ts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .errors import OptionError
from .torch import api
from .torch.api import convert_method_to_trt_engine
from .torch.module import CompiledMethods
from .torch.settings import check_names

__all__ = ["TensorRTCompileSpec", "compile", "convert_method_to_trt_engine"]


class TensorRTCompileSpec(dict[str, Any]):
    """The inputs and settings for one method, as keywords or as one dict."""

    def __init__(self, inputs: Any = None, **settings: Any) -> None:
        super().__init__(inputs if isinstance(inputs, Mapping) else {} if inputs is None else {"inputs": inputs})
        self.update(settings)
        check_names(self, api.KEYWORDS)


def compile(module: Any, inputs: Any = None, **settings: Any) -> Any:
    """Takes {method name: spec} and gives a module with those methods, or takes one spec's keywords for `forward`."""
    if not isinstance(inputs, Mapping) or not all(isinstance(spec, Mapping) for spec in inputs.values()):
        return api.compile_method(module, "forward", TensorRTCompileSpec(inputs, **settings))
    if not inputs:
        raise OptionError("name at least one method to compile")
    return CompiledMethods(
        {name: api.compile_method(module, name, {**settings, **spec}) for name, spec in inputs.items()}
    )
