"""ONNX's own back end tests, from the installed package. Each passes or is refused, for a reason listed here."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import burnish
from burnish import onnx_backend
from helpers import assert_close, make_model, node, normal, reference

SHARDS = 8
REFUSALS = re.compile(
    r"the type string|is not a tensor|training mode is not supported|one type and rank|depends on the data"
    r"|unsupported operators?: (ai\.onnx\.ml::|ai\.onnx\.preview\.training::|Bernoulli|BitCast|ImageDecoder"
    r"|Random|TfIdf)|in operator set [1-8] "
)


def inverse_dft(model, inputs):
    """The suite's values hold the rounding errors of a float32 FFT, which are larger than its own tolerance."""
    y = np.fft.ifft(inputs[0].astype(np.float64) @ [1, 1j], axis=1)
    return [np.stack([y.real, y.imag], -1).astype(np.float32)]


def unpool(model, inputs):
    """The suite counts the indices in a tensor other than the result, unlike MaxPool, PyTorch and ONNX Runtime."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.ir_version = 10
    return list(reference(model, {port.name: x for port, x in zip(model.graph.input, inputs, strict=True)}).values())


OTHER_ANSWERS = {
    "test_dft_inverse": inverse_dft,
    "test_dft_inverse_opset19": inverse_dft,
    "test_maxunpool_export_with_output_shape": unpool,
}


@functools.cache
def load(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind=kind), key=lambda case: case.name)


def read(case):
    """The model, and pairs of inputs and outputs."""
    if case.model:
        return case.model, case.data_sets
    sides = [
        [[onnx.load_tensor(path) for path in sorted(folder.glob(f"{side}_*.pb"))] for side in ("input", "output")]
        for folder in Path(case.model_dir).glob("test_data_set*")
    ]
    return onnx.load(Path(case.model_dir) / "model.onnx"), sides


def passes(case, device):
    """False if it is refused."""
    model, data_sets = read(case)
    prepared = onnx_backend.prepare(model, device.upper(), tune=False)
    for inputs, outputs in data_sets:
        try:
            actual = prepared.run(inputs)
        except burnish.UnsupportedError as error:
            assert REFUSALS.search(str(error)), f"{case.name}: {error}"
            return False
        expected = [numpy_helper.to_array(y) if isinstance(y, onnx.TensorProto) else y for y in outputs]
        if case.name in OTHER_ANSWERS:
            expected = OTHER_ANSWERS[case.name](model, inputs)
        try:
            Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
        except AssertionError as error:
            raise AssertionError(f"{case.name}: {error}") from None
    return True


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_tests(device, shard):
    results = [passes(case, device) for case in load("node")[shard::SHARDS]]
    print(f"{sum(results)} of {len(results)} pass")
    assert np.mean(results) >= 0.92


@pytest.mark.parametrize(("kind", "least"), [("pytorch-converted", 0.7), ("pytorch-operator", 0.6), ("simple", 0.6)])
def test_model_tests(device, kind, least):
    """Most of these models are of operator set 6."""
    assert np.mean([passes(case, device) for case in load(kind)]) >= least


def test_an_input_that_decides_axes_is_built_in_again_when_it_changes():
    x = normal(2, 3)
    model = make_model([node("ReduceSum", "x axes", "y", keepdims=0)], {"x": x, "axes": np.array([0])}, ["y"])
    prepared = onnx_backend.prepare(model)
    for axis in (0, 1, 0):
        assert_close(prepared.run([x, np.array([axis])]).y, x.sum(axis))
    assert prepared.constant_inputs == {"axes"}


def test_run_node_and_devices():
    x = normal(4)
    assert_close(onnx_backend.run_node(node("Neg", "x", "y"), [x])[0], -x)
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("TPU")
