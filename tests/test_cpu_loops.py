"""The CPU's loop groups and scans, on each instruction set, against NumPy."""

import math

import numpy as np
import onnx
import pytest

import burnish
from cpu_helpers import build, compute, each_isa, isa  # noqa: F401
from helpers import assert_close, make_model, node, normal, reference

pytestmark = [each_isa, pytest.mark.usefixtures("isa")]

SPECIAL = np.array(
    [0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 1e-39, -1e-39, 3e38, -3e38, 0.5, -0.5, 1.5, 2.5], np.float32
)
TYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
]
erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def ints(*values):
    return np.array(values, np.int64)


def typed(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 2 if dtype == "bool" else 100, shape).astype(dtype)


def exactly(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("op", "exact", "ulps"),
    [
        ("Exp", np.exp, 2),
        ("Log", np.log, 3),
        ("Erf", erf, 6),
        ("Tanh", np.tanh, 6),
        ("Sigmoid", sigmoid, 4),
        ("Sqrt", np.sqrt, 0),
        ("Floor", np.floor, 0),
        ("Ceil", np.ceil, 0),
        ("Round", np.rint, 0),
        ("Sin", np.sin, 1),
    ],
)
def test_functions_are_within_a_few_ulps(op, exact, ulps):
    anything = np.random.default_rng(0).integers(0, 2**32, 20000, np.uint32).view(np.float32)
    x = np.concatenate([SPECIAL, anything, normal(20001) * 3, np.linspace(-110, 110, 9999, dtype=np.float32)])
    y = compute([node(op, "x", "y")], {"x": x})
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    finite = np.isfinite(expected)
    exactly(y[~finite], expected[~finite])
    y, expected = y[finite], expected[finite]
    floor = 3e-39 if op == "Sigmoid" else 0  # below this, exp(-x) overflows
    assert np.all(np.abs(y - expected) <= np.maximum(ulps * np.spacing(np.minimum(np.abs(expected), 3e38)), floor))


def test_the_tails_of_erf_and_tanh_are_exact():
    x = np.array([10, -10, 1e4, -1e30, np.inf], np.float32)
    for op in ("Erf", "Tanh"):
        exactly(compute([node(op, "x", "y")], {"x": x}), np.sign(x))


@pytest.mark.parametrize(("op", "exact"), [("Max", np.maximum), ("Min", np.minimum), ("Less", np.less)])
def test_comparisons_of_special_values(op, exact):
    a, b = SPECIAL[:, None], SPECIAL[None, :]
    exactly(compute([node(op, "a b", "y")], {"a": a, "b": b}), exact(a, b))


def gelu_by_tanh(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("nodes", "exact"),
    [
        ([node("Relu", "x", "y")], lambda x: np.maximum(x, 0)),
        ([node("Clip", "x one three", "y")], lambda x: np.clip(x, 1, 3)),
        ([node("Clip", "x three one", "y")], lambda x: np.clip(x, 3, 1)),
        ([node("Min", "x one", "a"), node("Max", "a three", "y")], lambda x: np.maximum(np.minimum(x, 1), 3)),
        ([node("HardSwish", "x", "y")], lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
        ([node("Gelu", "x", "y")], lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2)))),
        ([node("Gelu", "x", "y", approximate="tanh")], gelu_by_tanh),
        ([node("Sigmoid", "x", "s"), node("Mul", "s x", "y")], lambda x: x * sigmoid(x)),
        ([node("Tanh", "x", "t"), node("Mul", "t x", "y")], lambda x: x * np.tanh(x)),
        ([node("Sigmoid", "x", "s"), node("Mul", "s x", "a"), node("Add", "a s", "y")], lambda x: (x + 1) * sigmoid(x)),
        ([node("Mul", "x x", "a"), node("Tanh", "a", "t"), node("Mul", "t x", "y")], lambda x: x * np.tanh(x * x)),
    ],
)
def test_activations(nodes, exact):
    x = np.concatenate([normal(1003) * 3, np.array([np.nan, np.inf, -np.inf, 1e4, -1e4, 0], np.float32)])
    y = compute(nodes, {"x": x}, {"one": np.float32(1), "three": np.float32(3)})
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, exact(x.astype(np.float64)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("source", TYPES)
def test_casts(source):
    x = typed(source, 37, 71)
    codes = {name: onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in TYPES}
    model = make_model([node("Cast", "x", name, to=code) for name, code in codes.items()], {"x": x}, TYPES)
    for name, y in build(model).run({"x": x}).items():
        exactly(y, x.astype(name))


def test_rounding_to_16_bits():
    import ml_dtypes

    x = np.concatenate([SPECIAL, np.random.default_rng(1).integers(0, 2**32, 9001, np.uint32).view(np.float32)])
    x = np.concatenate([x, (x.view(np.uint32) & 0xFFFF8000).view(np.float32)])  # ties
    for dtype, code in [(np.float16, onnx.TensorProto.FLOAT16), (ml_dtypes.bfloat16, onnx.TensorProto.BFLOAT16)]:
        y = compute([node("Cast", "x", "h", to=code), node("Cast", "h", "y", to=onnx.TensorProto.FLOAT)], {"x": x})
        with np.errstate(all="ignore"):
            exactly(y, x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "bool", "int32", "float64"])
def test_transposes(dtype):
    cases = [
        ((70, 131), (1, 0)),
        *(((2, planes, 901), (0, 2, 1)) for planes in (2, 3, 4, 5)),
        ((2, 901, 3), (0, 2, 1)),
        ((5, 2, 17, 33), (3, 1, 0, 2)),
    ]
    for shape, order in cases:
        x = typed(dtype, *shape)
        exactly(compute([node("Transpose", "x", "y", perm=order)], {"x": x}), x.transpose(order))


def test_broadcasts_of_random_shapes():
    random = np.random.default_rng(2)
    for _ in range(40):
        shape = random.choice([1, 2, 3, 7, 16, 33], random.integers(1, 5))
        shape[random.integers(len(shape))] = random.choice([0, 5, 70, 2100], p=[0.1, 0.3, 0.4, 0.2])
        if shape.prod() > 1e6:
            continue
        a, b, c = (normal(*np.where(random.random(len(shape)) < 0.3, 1, shape), seed=i) for i in range(3))
        nodes = [node("Less", "a b", "m"), node("Mul", "b c", "p"), node("Where", "m p a", "y")]
        exactly(compute(nodes, {"a": a, "b": b, "c": c}), np.where(a < b, b * c, a))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8"])
def test_guarded_and_indexed_loads(dtype):
    x, other = typed(dtype, 5, 41, 67), typed(dtype, 5, 41, 3)
    padded = compute([node("Pad", "x pads", "y")], {"x": x}, {"pads": ints(1, 2, 19, 0, 3, 1)})
    exactly(padded, np.pad(x, [(1, 0), (2, 3), (19, 1)]))
    exactly(compute([node("Concat", "x o x", "y", axis=2)], {"x": x, "o": other}), np.concatenate([x, other, x], 2))
    steps = {"starts": ints(-1, 1), "ends": ints(-99, 99), "axes": ints(2, 1), "steps": ints(-3, 2)}
    exactly(compute([node("Slice", "x starts ends axes steps", "y")], {"x": x}, steps), x[:, 1::2, ::-3])
    for axis in range(3):
        indices = np.random.default_rng(axis).integers(-5, 5, 23)
        exactly(compute([node("Gather", "x i", "y", axis=axis)], {"x": x, "i": indices}), x.take(indices, axis))


def test_a_bad_index_is_reported():
    with pytest.raises(burnish.InputError, match="index"):
        compute([node("Gather", "x i", "y")], {"x": normal(4, 40), "i": ints(0, 4)})


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize(("op", "exact"), [("ReduceSum", np.sum), ("ReduceMax", np.max), ("ReduceMin", np.min)])
def test_reductions(op, exact, dtype):
    cases = [
        ((9, 131), (1,)),
        ((301, 3), (1,)),
        ((3, 4099), (1,)),
        ((2, 49, 200), (1,)),
        ((5000, 3), (0,)),
        ((300, 2, 20), (1,)),
        ((7, 5, 11, 13), (1, 3)),
        ((7, 5, 11, 13), (0, 2)),
        ((41, 5, 3), (0, 1, 2)),
    ]
    for shape, axes in cases:
        x = typed(dtype, *shape) - 50
        exactly(compute([node(op, "x axes", "y", keepdims=0)], {"x": x}, {"axes": ints(*axes)}), exact(x, axes))


def test_reductions_keep_nan():
    x = normal(40, 40)
    x[np.arange(0, 40, 3), np.arange(0, 40, 3)] = np.nan
    for axis in (0, 1):
        exactly(compute([node("ReduceMax", "x a", "y", keepdims=0)], {"x": x}, {"a": ints(axis)}), x.max(axis))


@pytest.mark.parametrize(("shape", "axis"), [((2, 3_000_001), 1), ((300_001, 17), 0)])
def test_long_sums_do_not_drift(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    y = compute([node("ReduceSum", "x a", "y", keepdims=0)], {"x": x}, {"a": ints(axis)})
    np.testing.assert_allclose(y, x.sum(axis, np.float64), rtol=1e-6)


@pytest.mark.parametrize("axis", [1, 2])
def test_several_reductions_over_dynamic_sizes(axis):
    nodes = [node("Softmax", "x", "y", axis=axis), node("ReduceSum", "x a", "sum")]
    model = make_model(nodes, {"x": ["a", "b", "c"]}, ["y", "sum"], {"a": ints(axis)})
    shapes = {"x": "0..2..3x0..9..6000x0..9..6000"}
    engine, alone = build(model, shapes=shapes), build(model, shapes=shapes, threads=1)
    for shape in [(2, 9, 9), (1, 1, 1), (3, 50, 2), (2, 3, 5001), (1, 5001, 19), (2, 0, 5), (2, 5, 0), (0, 3, 3)]:
        x = normal(*shape)
        results, terms = engine.run({"x": x}), np.exp(x.astype(np.float64))
        assert_close(results["y"], (terms / terms.sum(axis, keepdims=True)).astype(np.float32), 1e-6)
        assert_close(results["sum"], x.sum(axis, np.float64, keepdims=True).astype(np.float32))
        exactly(alone.run({"x": x})["y"], results["y"])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("channels", "side", "stride"), [(3, 3, 2), (35, 3, 2), (20, 7, 1)])
def test_pooling(op, channels, side, stride):
    feeds = {"x": normal(2, 19, 45, channels)}
    nodes = [
        node("Transpose", "x", "planes", perm=[0, 3, 1, 2]),
        node(op, "planes", "y", kernel_shape=[side] * 2, strides=[stride] * 2, pads=[1, 2, 2, 1]),
    ]
    model = make_model(nodes, feeds, ["y"])
    assert_close(build(model).run(feeds), reference(model, feeds))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "GlobalAveragePool", "Softmax", "Relu"])
def test_users_of_a_concatenation(op):
    feeds = {"a": normal(2, 9, 31, 24), "b": normal(2, 9, 31, 5), "c": normal(2, 9, 31, 160)}
    window = {"kernel_shape": [3, 3], "strides": [1, 2], "pads": [1] * 4} if op in ("MaxPool", "AveragePool") else {}
    nodes = [
        node("Concat", "a b c a", "joined", axis=3),
        node("Transpose", "joined", "planes", perm=[0, 3, 1, 2]),
        node(op, "planes", "result", **({"axis": 1} if op == "Softmax" else window)),
        node("Transpose", "result", "y", perm=[0, 2, 3, 1]),
    ]
    model = make_model(nodes, feeds, ["y"])
    assert_close(build(model).run(feeds), reference(model, feeds))


def test_a_channel_shuffle():
    a, b = normal(300, 1, 29), normal(300, 1, 29, seed=1)
    y = compute([node("Concat", "a b", "c", axis=1), node("Transpose", "c", "y", perm=[0, 2, 1])], {"a": a, "b": b})
    exactly(y, np.concatenate([a, b], 1).transpose(0, 2, 1))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_scans(dtype):
    for shape, axis in [((3, 5000), 1), ((2, 70, 131), 1), ((4, 0), 1), ((1, 7), 0)]:
        x = typed(dtype, *shape)
        exactly(compute([node("CumSum", "x a", "y")], {"x": x}, {"a": np.int64(axis)}), x.cumsum(axis, dtype))
