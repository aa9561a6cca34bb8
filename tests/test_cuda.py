"""Every CUDA tactic against ONNX Runtime on the GPU, and through the compiler without one."""

import itertools

import numpy as np
import pytest

import burnish
from cuda_cases import ATTENTIONS, CASES, LARGE, LOOPS, MANY_HEADS, PRODUCTS, attention
from helpers import assert_close, reference

# A few times the rounding of one element, since each case is a few layers deep.
TOLERANCES = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 2e-3, "bf16": 1.6e-2}


def build(case, precision, **options):
    return burnish.build(case.model(), device="cuda", precision=precision, shapes=case.shapes(), **options)


def tactics_of(engine):
    return [layer["tactic"] for layer in engine.describe()["plans"][0]["layers"]]


def each_tactic(case, precision, **options):
    """Engines that take each group's first offer, then its second, until one brings nothing new."""
    seen = set()
    for turn in itertools.count():
        engine = build(case, precision, tune=0, tactics=f"#{turn}", **options)
        chosen = set(enumerate(tactics_of(engine)))
        if chosen <= seen:
            return
        seen |= chosen
        yield engine


def check(engines, case, precision):
    examples = [(feeds, reference(case.model(), feeds)) for feeds in case.feeds()]
    for engine in engines:
        print(tactics_of(engine))
        for feeds, expected in examples:
            assert_close(engine.run(feeds), expected, TOLERANCES[precision])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision"),
    [*itertools.product(LOOPS, ["fp32"]), *itertools.product(PRODUCTS | ATTENTIONS | LARGE, ["fp16", "fp32"])],
)
def test_every_offered_tactic_is_right(name, precision):
    check(each_tactic(CASES[name], precision), CASES[name], precision)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "tf32"])
@pytest.mark.parametrize("name", ["linear", "batched", "conv", "inverted_residual", "encoder_layer"])
def test_other_operand_types_are_right(name, precision):
    check(each_tactic(CASES[name], precision), CASES[name], precision)


VARIANTS = [
    *itertools.product(["mlp", "conv"], ["split 2", "split 4", "to 2", "exclusive", "g2", "mma.sync 128x128", "x8 s"]),
    *itertools.product(LARGE, ["ping-pong x1", "ping-pong x2", "persistent x1", "weights to 2", "rows to 2", "256"]),
    *itertools.product(MANY_HEADS, ["qkv"]),
    ("inverted_residual", "prologue"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "variant"), VARIANTS)
def test_variants_beyond_the_shortlist_are_right(name, variant, monkeypatch):
    monkeypatch.setenv("BURNISH_CUDA_BREADTH", "100")
    engine = build(CASES[name], "fp16", tune=0, tactics=variant)
    if not any(variant in tactic for tactic in tactics_of(engine)):
        pytest.skip("this GPU has no such tactic")
    check([engine], CASES[name], "fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["encoder_layer", "inverted_residual", "mlp", "large_mlp"])
def test_overlapped_launches_give_the_same_bits(name, monkeypatch):
    feeds = next(CASES[name].feeds())
    overlapped = build(CASES[name], "fp16")
    monkeypatch.setenv("BURNISH_CUDA_PDL", "0")
    serial = burnish.Engine.deserialize(overlapped.serialize(), device="cuda")
    assert tactics_of(serial) == tactics_of(overlapped)
    expected = serial.run(feeds)["y"]
    for _ in range(10):
        np.testing.assert_array_equal(overlapped.run(feeds)["y"], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
def test_masked_keys_and_rows(precision, masked):
    case = attention(2, 70, 150, 32, 32, bias=[2, 1, 70, 150])
    feeds = next(case.feeds())
    feeds["bias"][0, :, :, :140] = feeds["bias"][1, :, 3] = masked
    expected = reference(case.model(), feeds)["y"]
    # A softmax over nothing but -infinity is NaN, and one over equal numbers is uniform.
    undefined = np.zeros(expected.shape, bool)
    undefined[1, :, 3] = masked == -np.inf
    for engine in each_tactic(case, precision):
        actual = engine.run(feeds)["y"]
        np.testing.assert_array_equal(np.isnan(actual), undefined)
        assert_close(actual[~undefined], expected[~undefined], TOLERANCES[precision])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", ["encoder_layer", "strided_residual"])
def test_every_offered_tactic_compiles(name, arch):
    families = {
        tactic.split()[0] for engine in each_tactic(CASES[name], "fp16", arch=arch) for tactic in tactics_of(engine)
    }
    assert "mma.sync" in families
    assert ("wgmma" in families) == (arch == "sm_90a")


@pytest.mark.parametrize(("arch", "precision"), [("sm_80", "fp32"), ("sm_90a", "bf16")])
@pytest.mark.parametrize("name", CASES)
def test_every_case_compiles(name, arch, precision):
    assert tactics_of(build(CASES[name], precision, arch=arch))
