"""Each kind of bad input, through Python and through the command. tests/c/test_errors.c has them through C."""

import re

import numpy as np
import onnx
import pytest

import burnish
from helpers import assert_close, command, dense_model, make_model, node, normal

MODEL = dense_model().SerializeToString()
UNSUPPORTED = make_model([node("Frobnicate", "x", "y")], {"x": [2]}, ["y"]).SerializeToString()


def engine_bytes():
    return burnish.build(MODEL, device="cpu").serialize()


def flip_a_bit(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


def open_onnx(path):
    return burnish.build(path, device="cpu")


# The contents, the way to open them, the exception and what its message says.
BAD_FILES = {
    "missing model": (None, open_onnx, burnish.FileError, "No such file"),
    "missing engine": (None, burnish.Engine.load, burnish.FileError, "No such file"),
    "empty": (lambda: b"", open_onnx, burnish.ModelError, "empty"),
    "cut-off model": (lambda: MODEL[: len(MODEL) // 2], open_onnx, burnish.ModelError, "cut"),
    "cut-off engine": (lambda: engine_bytes()[:-40], burnish.Engine.load, burnish.ModelError, "cut"),
    "altered engine": (lambda: flip_a_bit(engine_bytes()), burnish.Engine.load, burnish.ModelError, "damaged"),
    "text": (lambda: b"just some notes\n", open_onnx, burnish.ModelError, "not an ONNX"),
    "LFS pointer": (lambda: b"version https://git-lfs.github.com/spec/v1\n", open_onnx, burnish.ModelError, "LFS"),
    "checkpoint": (lambda: b"PK\3\4" + bytes(60), burnish.Engine.load, burnish.ModelError, "PyTorch checkpoint"),
    "unsupported operator": (lambda: UNSUPPORTED, open_onnx, burnish.UnsupportedError, "Frobnicate"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_named_and_the_old_output_stays(case, tmp_path):
    contents, open_file, error, cause = BAD_FILES[case]
    path, output = tmp_path / "model", tmp_path / "old.engine"
    if contents:
        path.write_bytes(contents())
    with pytest.raises(error) as raised:
        open_file(path)
    assert cause in str(raised.value).replace(str(tmp_path), "")
    output.write_text("old")
    before = sorted(tmp_path.iterdir())
    assert cause in command("build", "model", "-o", output, status=1, cwd=tmp_path).stderr
    assert output.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == before


def test_a_model_and_an_engine_are_not_mistaken_for_each_other():
    with pytest.raises(burnish.ModelError, match="Burnish engine"):
        burnish.build(engine_bytes())
    with pytest.raises(burnish.ModelError, match=r"not a Burnish engine|ONNX"):
        burnish.Engine.deserialize(MODEL)


A, B = normal(2, 3), normal(2, 3, seed=1)
BAD_INPUTS = {
    "name": ({"a": A, "c": B}, "unknown input 'c'.*'a', 'b'"),
    "too few": ({"a": A}, "missing input 'b'"),
    "too many": ({"a": A, "b": B, "c": B}, "unknown input 'c'"),
    "type": ({"a": A, "b": B.astype(np.float64)}, "'b'.*float32.*float64|'b'.*float64.*float32"),
    "foreign type": ({"a": A, "b": B.astype(np.complex64)}, "complex"),
    "rank": ({"a": A, "b": B[0]}, r"'b'.*\[3\]"),
    "size": ({"a": A, "b": normal(2, 4)}, r"'b'.*\[2, 4\]"),
    "shared size": ({"a": A, "b": normal(5, 3)}, "2 on axis 0 of input 'a', but 5 on axis 0 of input 'b'"),
}


@pytest.mark.parametrize("case", BAD_INPUTS)
def test_a_bad_input_is_named_and_the_old_output_stays(case, device, tmp_path):
    feeds, cause = BAD_INPUTS[case]
    engine = burnish.build(make_model([node("Add", "a b", "y")], {"a": ["n", 3], "b": ["n", 3]}, ["y"]), device=device)
    with pytest.raises(burnish.InputError, match=cause):
        engine.run(feeds)
    assert_close(engine.run({"a": A, "b": B})["y"], A + B)

    engine.save(tmp_path / "add.engine")
    (tmp_path / "y.npy").write_text("old")
    for name, value in feeds.items():
        np.save(tmp_path / name, value)
    flags = [f"--input={name}={name}.npy" for name in feeds]
    assert re.search(cause, command("run", "add.engine", "--device", device, *flags, status=1, cwd=tmp_path).stderr)
    assert (tmp_path / "y.npy").read_text() == "old"


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: burnish.build(MODEL, precison="fp16"), burnish.OptionError, "precison"),
        (lambda: burnish.build(MODEL, precision="fp12"), burnish.OptionError, "fp12"),
        (lambda: burnish.build(MODEL, threads=-2), burnish.OptionError, "threads"),
        (lambda: burnish.build(MODEL, device="cuda:99"), burnish.DeviceError, "(?i)cuda|GPU"),
        (lambda: burnish.build(MODEL, shapes={"z": "1x4"}), burnish.Error, "'z'"),
        (lambda: burnish.build(MODEL, shapes={"x": "8..4..1x4"}), burnish.OptionError, "8..4..1"),
        (lambda: burnish.build(MODEL, shapes={"x": 4}), burnish.OptionError, "'x'"),
        (lambda: burnish.build(MODEL, shapes=[1, 4]), burnish.OptionError, "maps input names"),
        (lambda: burnish.build(42), burnish.ModelError, "not a int"),
        (lambda: burnish.build("a\0b"), burnish.OptionError, "NUL"),
        (lambda: burnish.Engine("model.engine"), burnish.ModelError, "Engine.load"),
        (lambda: burnish.Engine.deserialize("text"), burnish.ModelError, "bytes"),
        (lambda: burnish.build(MODEL).save("/no/such/folder/a.engine"), burnish.FileError, "/no/such/folder"),
        (lambda: burnish.build(MODEL).run(normal(2, 4)), burnish.InputError, "a dict with the inputs 'x'"),
        (lambda: burnish.build(MODEL).run({"x": [[1, 2, 3, 4]]}), burnish.InputError, "'x'.*list"),
        (lambda: burnish.build(MODEL).run({"x": np.zeros([1] * 17, "f4")}), burnish.InputError, "'x' has rank 17"),
    ],
)
def test_a_bad_argument_raises_a_burnish_error(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_the_model_is_not_overwritten_by_its_engine(tmp_path):
    onnx.save(dense_model(), tmp_path / "model.onnx")
    assert "overwrite" in command("build", "model.onnx", "-o", "./model.onnx", status=1, cwd=tmp_path).stderr
    assert (tmp_path / "model.onnx").read_bytes() == MODEL
