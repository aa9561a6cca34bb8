"""ONNX files as exporters write them, and as they should not be."""

import os
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import burnish
from helpers import assert_close, make_model, node, normal, reference

X, W = normal(2, 3), normal(3, 4)


def run(model, **feeds):
    return burnish.build(model, device="cpu", tune=False).run(feeds)


def product():
    return make_model([node("MatMul", "x w", "h"), node("Relu", "h", "y")], {"x": ["n", 3]}, ["y"], {"w": W})


def check_product(model):
    assert_close(run(model, x=X)["y"], np.maximum(X @ W, 0))


def refusal(model, error=burnish.ModelError):
    with pytest.raises(error) as caught:
        burnish.build(model, device="cpu", tune=False)
    return str(caught.value)


def test_unsorted_nodes_weights_listed_as_inputs_and_unneeded_nodes():
    model = product()
    model.graph.node.reverse()
    model.graph.node.append(node("NoSuchOperator", "y", "unused"))
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, W.shape))
    check_product(model)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("kind", [1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16])
def test_weights_of_every_type_in_either_field(kind, raw):
    values = np.array([[0, 1, -2], [100, -(2**62) - 1, 2**31 + 5]]).astype(
        helper.tensor_dtype_to_np_dtype(TensorProto.INT8 if kind == 10 else kind)
    )
    values = values.astype(helper.tensor_dtype_to_np_dtype(kind))
    model = make_model([], {}, ["w"])
    model.graph.initializer.append(
        helper.make_tensor("w", kind, values.shape, values.tobytes() if raw else values, raw)
    )
    assert_close(run(model)["w"], values, 0)


def test_outputs_that_are_inputs_and_names_that_are_odd():
    name = 'a "b"/\n*/%s é'
    model = make_model([node("Neg", [name], [name + "!"], name=name)], {name: X}, [name + "!", name])
    assert_close(run(model, **{name: X}), {name + "!": -X, name: X})


def test_placeholder_sizes_are_unrelated():
    model = make_model([node("Concat", "a b", "y", axis=0)], {"a": ["?"], "b": ["?"]}, ["y"])
    assert run(model, a=normal(2), b=normal(3))["y"].shape == (5,)


def test_a_long_chain_needs_no_deep_stack():
    nodes = [node("Identity", f"v{i}", f"v{i + 1}") for i in reversed(range(100_000))]
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, X.shape)] for name in ("v0", "v100000")]
    assert_close(run(helper.make_model(helper.make_graph(nodes, "chain", *ports)), v0=X)["v100000"], X)


# Functions


def call(name, inputs, outputs, **attributes):
    return node(name, inputs, outputs, domain="local", **attributes)


def function(name, nodes, inputs="x", **options):
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs.split(), ["y"], nodes, opsets, **options)


def with_functions(nodes, *functions):
    model = make_model([], {"x": X}, [])
    model.graph.node.extend(nodes)
    model.graph.output.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, X.shape))
    model.functions.extend(functions)
    model.opset_import.append(helper.make_opsetid("local", 1))
    return model


def test_functions_nest_and_pass_attributes_on():
    leaky, inner = node("LeakyRelu", "x", "h"), call("Inner", "x", "h")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    inner.attribute.add(name="slope", ref_attr_name="steepness", type=onnx.AttributeProto.FLOAT)
    model = with_functions(
        [call("Outer", "x", "h", steepness=3.0), call("Inner", "h", "y")],
        function(
            "Inner",
            [leaky, node("Clip", ["h", "", "top"], "y")],
            "x top",
            attribute_protos=[helper.make_attribute("slope", 0.5)],
        ),
        function("Outer", [inner, node("Sub", "h x", "y")], attributes=["steepness"]),
    )
    assert_close(run(model, x=X), reference(model, {"x": X}))


def test_a_function_that_calls_itself():
    model = with_functions([call("F", "x", "y")], function("F", [call("F", "x", "y")]))
    assert "nest deeper than the limit" in refusal(model, burnish.UnsupportedError)


def test_functions_that_expand_without_bound():
    doubling = [function(f"F{i}", [call(f"F{i + 1}", "x", "h"), call(f"F{i + 1}", "h", "y")]) for i in range(30)]
    model = with_functions([call("F0", "x", "y")], *doubling, function("F30", [node("Neg", "x", "y")]))
    assert "expand past the limit" in refusal(model, burnish.UnsupportedError)


# External data


def save_with_data(folder, location="weights.bin", **entries):
    model = product()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_at_an_odd_offset_from_another_folder(tmp_path, monkeypatch):
    path = save_with_data(tmp_path / "model", "data/weights.bin", offset=3, length=W.nbytes)
    (tmp_path / "model/data").mkdir()
    (tmp_path / "model/data/weights.bin").write_bytes(b"abc" + W.tobytes() + b"more")
    check_product(path)
    monkeypatch.chdir(path.parent)
    check_product("model.onnx")


def test_external_data_in_a_hugging_face_snapshot(tmp_path):
    blobs, snapshot = save_with_data(tmp_path / "blobs").parent, tmp_path / "snapshots/revision/onnx"
    (blobs / "model.onnx").rename(blobs / "hash0")
    (blobs / "hash1").write_bytes(W.tobytes())
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/hash0")
    (snapshot / "weights.bin").symlink_to("../../../blobs/hash1")
    check_product(snapshot / "model.onnx")


@pytest.mark.parametrize("way", ["../model-private/w", "absolute", "link", "linked_folder/w"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    private = tmp_path / "model-private"
    private.mkdir()
    (private / "w").write_bytes(W.tobytes())
    path = save_with_data(tmp_path / "model", private / "w" if way == "absolute" else way)
    (path.parent / "link").symlink_to(private / "w")
    (path.parent / "linked_folder").symlink_to(private)
    assert "outside the model's folder" in refusal(path)


@pytest.mark.parametrize(
    ("entries", "contents", "message"),
    [
        ({}, W.tobytes()[:-1], "cut off"),
        ({"offset": 2**64 - 8}, W.tobytes(), "cut off"),
        ({"offset": -4}, W.tobytes(), "not a size"),
        ({"length": 8}, W.tobytes(), "8 bytes of data, but float32[3, 4] needs 48"),
        ({}, b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64, "Git LFS pointer"),
    ],
    ids=["short", "far", "negative", "length", "pointer"],
)
def test_external_data_that_does_not_fit(tmp_path, entries, contents, message):
    (tmp_path / "weights.bin").write_bytes(contents)
    found = refusal(save_with_data(tmp_path, **entries))
    assert "weight 'w'" in found and message in found


def test_external_data_that_cannot_be_read(tmp_path):
    path = save_with_data(tmp_path)
    assert "weights.bin': No such file" in refusal(path, burnish.FileError)
    assert "has no folder" in refusal(path.read_bytes())
    os.mkfifo(tmp_path / "weights.bin")
    assert "not a regular file" in refusal(path, burnish.FileError)


# Faults


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(40), "PyTorch checkpoint"),
        (b"just some text\n", "not an ONNX model"),
        (numpy_helper.from_array(W).SerializeToString(), "not an ONNX model"),
    ],
    ids=["empty", "pointer", "checkpoint", "text", "tensor"],
)
def test_foreign_files_are_named(tmp_path, contents, message):
    (tmp_path / "model.onnx").write_bytes(contents)
    found = refusal(tmp_path / "model.onnx")
    assert "model.onnx" in found and message in found


def test_a_file_cut_anywhere_is_called_cut_off():
    data = product().SerializeToString()
    for size in range(1, len(data)):
        assert "cut off" in refusal(data[:size])


def test_altered_bytes_give_a_model_or_an_error():
    from random_graphs import RandomGraph

    rng, refused = random.Random(0), 0
    for seed in range(20):
        data = RandomGraph(seed, moves=4).model().SerializeToString()
        for _ in range(100):
            altered = bytearray(data)
            altered[rng.randrange(len(data))] = rng.choice([0, 1, 2, 127, 255, rng.randrange(256)])
            try:
                burnish.build(bytes(altered), device="cpu", tune=False)
            except (burnish.ModelError, burnish.UnsupportedError):
                refused += 1
    assert 0 < refused < 2000


def test_all_unsupported_operators_are_reported_at_once():
    branch = helper.make_graph([node("Hidden", "x", "z")], "branch", [], [helper.make_empty_tensor_value_info("z")])
    nodes = [
        node("First", "x", "a", name="one"),
        node("First", "a", "b"),
        node("Second", "b", "c", domain="vendor", body=branch, blob=b"\0\1"),
        node("If", "c", "y", then_branch=branch, else_branch=branch),
    ]
    found = refusal(with_functions(nodes), burnish.UnsupportedError)
    assert "unsupported operators: First (node 'one'), vendor::Second (node 'c'), Hidden" in found


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Neg", "nowhere", "y", name="n")], "node 'n' (Neg): nothing defines its input 'nowhere'"),
        ([node("Neg", "x", "z")], "nothing defines the output 'y'"),
        ([node("Add", "x y", "z"), node("Neg", "z", "y")], "part of a cycle"),
        ([node("Neg", "x", "y"), node("Abs", "x", "y")], "'y' is defined twice"),
    ],
)
def test_a_graph_that_does_not_hold_together(nodes, message):
    assert message in refusal(with_functions(nodes))


def test_operator_sets_outside_the_range():
    model = with_functions([node("Add", "x x", "y")])
    for version in (6, 99):
        model.opset_import[0].version = version
        assert f"operator set {version}" in refusal(model, burnish.UnsupportedError)


def test_a_weight_larger_than_its_data():
    model = product()
    model.graph.initializer[0].dims[:] = [2**20, 2**19]
    assert "weight 'w': it has 48 bytes of data" in refusal(model)


def test_subgraphs_nested_past_the_limit():
    """Written by hand, since protobuf's own writers refuse such depth."""

    def field(tag, contents):
        size, length = len(contents), b""
        while size > 127:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        return bytes([tag << 3 | 2]) + length + bytes([size]) + contents

    graph = b""
    for _ in range(2000):
        graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
    assert "nest deeper than the limit" in refusal(
        product().SerializeToString() + field(7, graph), burnish.UnsupportedError
    )
