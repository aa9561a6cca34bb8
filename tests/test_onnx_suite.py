"""ONNX's own back end tests, from the installed package. Each passes or is refused, for a reason listed here."""

import copy
import functools
import re
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import burnish
from burnish import onnx_backend
from helpers import assert_close, make_model, node, normal, reference

SHARDS = 8
REFUSALS = re.compile(
    r"the type string|is not a tensor|training mode is not supported|one type and rank|depends on the data"
    r"|unsupported operators?: (ai\.onnx\.ml::|ai\.onnx\.preview\.training::|Bernoulli|BitCast|ImageDecoder"
    r"|Random|TfIdf)|in operator set [1-8] "
)


def inverse_dft(case, inputs, expected):
    """The suite's values hold the rounding errors of a float32 FFT, which are larger than its own tolerance."""
    y = np.fft.ifft(inputs[0].astype(np.float64) @ [1, 1j], axis=1)
    return [np.stack([y.real, y.imag], -1).astype(np.float32)]


def unpool(case, inputs, expected):
    """The suite counts the indices in a tensor other than the result, unlike MaxPool, PyTorch and ONNX Runtime."""
    model = copy.deepcopy(case.model)
    model.ir_version = 10
    return list(reference(model, {port.name: x for port, x in zip(model.graph.input, inputs, strict=True)}).values())


def small_integers(case, inputs, expected):
    """ONNX leaves a real that does not fit undefined, and the suite's values change with the version of ml_dtypes."""
    limits, x = ml_dtypes.iinfo(expected[0].dtype), as_array(inputs[0])
    return [np.where((x >= limits.min) & (x <= limits.max), expected[0].astype(np.int8), 0).astype(expected[0].dtype)]


def float32_attention(case, inputs, expected):
    """The suite rounds every step to float16, which takes up nearly all of its tolerance; a GPU rounds elsewhere."""
    (whole,) = (each.model for each in load("node") if each.name == case.name.removesuffix("_expanded"))
    wide = [x.astype(np.float32) if x.dtype == np.float16 else x for x in inputs]
    results = ReferenceEvaluator(whole).run(
        None, {port.name: x for port, x in zip(whole.graph.input, wide, strict=True)}
    )
    return [y.astype(np.float16) for y in results]


# By "device name".
OTHER_ANSWERS = {
    r".* test_dft_inverse(_opset19)?": inverse_dft,
    r".* test_maxunpool_export_with_output_shape": unpool,
    r".* test_cast(like)?_FLOAT(16)?_to_U?INT[24](_expanded)?": small_integers,
    r"cuda test_attention_.*_fp16(_expanded)?": float32_attention,
}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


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
            assert REFUSALS.search(str(error)), error
            return False
        expected = [as_array(y) for y in outputs]
        for pattern, answer in OTHER_ANSWERS.items():
            if re.fullmatch(pattern, f"{device} {case.name}"):
                expected = answer(case, inputs, expected)
        Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
    return True


def share_that_passes(cases, device):
    """Fails with every wrong answer at once."""
    passed, faults = 0, []
    for case in cases:
        try:
            passed += passes(case, device)
        except (AssertionError, burnish.Error) as error:
            faults.append(f"{case.name}: {error}"[:600])
    assert not faults, "\n".join(faults)
    print(f"{passed} of {len(cases)} pass")
    return passed / len(cases)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_tests(device, shard):
    assert share_that_passes(load("node")[shard::SHARDS], device) >= 0.92


@pytest.mark.parametrize(("kind", "least"), [("pytorch-converted", 0.7), ("pytorch-operator", 0.6), ("simple", 0.6)])
def test_model_tests(device, kind, least):
    """Most of these models are of operator set 6."""
    assert share_that_passes(load(kind), device) >= least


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
