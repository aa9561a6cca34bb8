"""Burnish behind ONNX's standard back end interface, `onnx.backend.base.Backend`."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend import base

from .builder import build
from .engine import Engine
from .errors import DeviceError, InputError, UnsupportedError

_NEEDS_CONSTANT = re.compile(r"\('(.*)'\) must be constant$", re.DOTALL)


def _sources(graph: onnx.GraphProto, name: str) -> set[str]:
    """The values whose contents that of `name` comes from."""
    makers = {output: node for node in graph.node for output in node.output}
    found, pending = {name}, [name]
    while pending:
        node = makers.get(pending.pop())
        if node and node.op_type not in ("Shape", "Size"):
            pending += set(node.input) - found
            found.update(node.input)
    return found


def _with_declared_type(array: np.ndarray, output: onnx.ValueInfoProto) -> np.ndarray:
    """Engines give the types of 8 bits and fewer as uint8 codes, which is how ml_dtypes stores them."""
    declared = output.type.tensor_type.elem_type
    is_small = array.dtype == np.uint8 and declared > onnx.TensorProto.BFLOAT16
    return array.view(helper.tensor_dtype_to_np_dtype(declared)) if is_small else array


def _as_codes(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint8) if array.itemsize == 1 and array.dtype.type.__module__ == "ml_dtypes" else array


class Prepared(base.BackendRep):
    """A model, built on first use. An input that decides axes or a rank is built in, and a new value builds again."""

    def __init__(self, model: onnx.ModelProto, **options: Any) -> None:
        self.constant_inputs: set[str] = set()
        self._model, self._options = model, options
        weights = {weight.name for weight in model.graph.initializer}
        self._inputs = {port.name: port for port in model.graph.input if port.name not in weights}
        self._built: tuple[Any, Engine] | None = None

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(values) != len(self._inputs):
                raise InputError(f"the model takes {len(self._inputs)} inputs, but got {len(values)}")
            inputs = dict(zip(self._inputs, values, strict=True))
        if others := [name for name, port in self._inputs.items() if not port.type.HasField("tensor_type")]:
            raise UnsupportedError(f"input '{others[0]}' is not a tensor")
        feeds = {
            name: numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
            for name, value in inputs.items()
        }
        engine = self._engine(feeds)
        results = engine.run({name: _as_codes(feeds[name]) for name in feeds if name not in self.constant_inputs})
        outputs = [_with_declared_type(np.asarray(results[port.name]), port) for port in self._model.graph.output]
        return base.namedtupledict("Outputs", list(results))(*outputs)

    def _engine(self, feeds: Mapping[str, np.ndarray]) -> Engine:
        while True:
            constants = [numpy_helper.from_array(feeds[name], name) for name in sorted(self.constant_inputs)]
            shapes = {
                name: "x".join(map(str, feeds[name].shape))
                for name, port in self._inputs.items()
                if name in feeds and name not in self.constant_inputs and not port.type.tensor_type.HasField("shape")
            }
            if self._built and self._built[0] == (constants, shapes):
                return self._built[1]
            model = copy.deepcopy(self._model) if constants else self._model
            model.graph.initializer.extend(constants)
            try:
                self._built = (constants, shapes), build(model, shapes=shapes, **self._options)
            except UnsupportedError as error:
                needed = _NEEDS_CONSTANT.search(str(error))
                more = (
                    _sources(self._model.graph, needed[1]) & (feeds.keys() - self.constant_inputs) if needed else None
                )
                if not more:
                    raise
                self.constant_inputs |= more


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        """`options` are those of `burnish.build`."""
        return Prepared(model, device=device.lower(), **options)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = options.pop("opset_version", onnx.defs.onnx_opset_version())
        graph = helper.make_graph([node], "node", ports, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", version)])
        return cls.prepare(model, device, **options).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        if device.partition(":")[0] not in ("CPU", "CUDA"):
            return False
        try:
            cls.run_node(helper.make_node("Identity", ["x"], ["y"]), [np.float32(0)], device, opset_version=13)
        except DeviceError:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
