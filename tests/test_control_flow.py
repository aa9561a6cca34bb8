"""Branches, loops, sequences, and the small ONNX models of cases.py."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import burnish
from helpers import assert_close, make_model, node, normal, reference

TYPES = {"turn": TensorProto.INT64, "going": TensorProto.BOOL, "again": TensorProto.BOOL}


def body(nodes, inputs, outputs, **weights):
    ports = [
        [
            helper.make_tensor_value_info(name, TYPES.get(name, TensorProto.FLOAT), [] if name in TYPES else None)
            for name in names.split()
        ]
        for names in (inputs, outputs)
    ]
    tensors = [helper.make_tensor(name, TensorProto.FLOAT, [], [value]) for name, value in weights.items()]
    return helper.make_graph(nodes, "body", *ports, tensors)


def check(device, model, calls):
    """The engine goes through its file format, which has to keep the subgraphs."""
    engine = burnish.Engine.deserialize(
        burnish.build(model, device=device, tune=False).serialize(), device=device, tune=False
    )
    for feeds in calls:
        assert_close(engine.run(feeds), reference(model, feeds))


def test_sizes_choose_a_branch(device):
    nodes = [
        node("Shape", "x", "rows", end=1),
        node("Greater", "rows five", "tall"),
        node(
            "If", "tall", "y",
            then_branch=body([node("Mul", "x k", "a"), node("Transpose", "a", "b")], "", "b", k=2),
            else_branch=body([node("Mul", "x k", "b")], "", "b", k=3),
        ),
    ]  # fmt: skip
    model = make_model(nodes, {"x": ["n", 2]}, ["y"], {"five": [5]})
    check(device, model, [{"x": normal(n, 2)} for n in (8, 5, 6, 1)])


def test_data_chooses_a_branch(device):
    inner = node(
        "If",
        "second",
        "c",
        then_branch=body([node("Exp", "a", "d")], "", "d"),
        else_branch=body([node("Abs", "x", "d")], "", "d"),
    )
    branches = {
        "then_branch": body([node("Neg", "x", "a"), inner], "", "c"),
        "else_branch": body([node("Sin", "x", "a")], "", "a"),
    }
    model = make_model(
        [node("If", "first", "y", **branches)], {"x": ["n"], "first": np.True_, "second": np.True_}, ["y"]
    )
    calls = [
        {"x": normal(3), "first": np.array(a), "second": np.array(b)} for a in (True, False) for b in (True, False)
    ]
    check(device, model, calls)


def test_data_chooses_between_shapes(device):
    branches = {
        "then_branch": body([node("Concat", "x x", "a", axis=0)], "", "a"),
        "else_branch": body([node("Transpose", "x", "a")], "", "a"),
    }
    model = make_model([node("If", "first", "y", **branches)], {"x": ["n", 3], "first": np.True_}, ["y"])
    check(device, model, [{"x": normal(n, 3), "first": np.array(first)} for n in (4, 0) for first in (True, False)])


def test_the_branch_that_is_not_taken_does_not_run(device):
    branches = {
        "then_branch": body([node("Gather", "x i", "a")], "", "a"),
        "else_branch": body([node("ReduceSum", "x", "a", keepdims=0)], "", "a"),
    }
    nodes = [node("Less", "i three", "inside"), node("If", "inside", "y", **branches)]
    model = make_model(nodes, {"x": [3], "i": np.int64(0)}, ["y"], {"three": 3})
    check(device, model, [{"x": normal(3), "i": np.array(i)} for i in (1, 99, 2)])


def test_a_carried_value_grows_until_data_stops_the_loop(device):
    turn = [
        node("ReduceSum", "v", "total"),
        node("Concat", "v total", "next", axis=0),
        node("ReduceMax", "next", "peak", keepdims=0),
        node("Less", "peak most", "again"),
    ]
    loop = node("Loop", ["", "yes", "x"], "y", body=body(turn, "turn going v", "again next", most=100))
    model = make_model([loop], {"x": ["n"]}, ["y"], {"yes": True})
    check(device, model, [{"x": np.array(x, np.float32)} for x in ([1, 2], [0.01], [500, 1, 1])])


def test_a_loop_builds_a_sequence(device):
    turn = body(
        [
            node("Gather", "x turn", "row"),
            node("SequenceInsert", "rows row", "more"),
            node("Identity", "going", "again"),
        ],
        "turn going",
        "again",
    )
    turn.input.append(helper.make_tensor_sequence_value_info("rows", TensorProto.FLOAT, None))
    turn.output.append(helper.make_tensor_sequence_value_info("more", TensorProto.FLOAT, None))
    nodes = [
        node("Shape", "x", "count", end=1),
        node("SequenceEmpty", [], "none"),
        node("Loop", ["count", "", "none"], "all", body=turn),
        node("ConcatFromSequence", "all", "y", axis=0),
    ]
    check(device, make_model(nodes, {"x": ["n", 2]}, ["y"]), [{"x": normal(n, 2)} for n in (3, 4, 1)])


def test_a_size_counts_the_turns_of_a_loop(device):
    turn = [
        node("Gather", "x turn", "row"),
        node("Add", "sum row", "next"),
        node("Tanh", "next", "out"),
        node("Identity", "going", "again"),
    ]
    nodes = [
        node("Shape", "x", "rows", end=1),
        node("Squeeze", "rows", "count"),
        node("Loop", ["count", "", "start"], "total steps", body=body(turn, "turn going sum", "again next out")),
    ]
    model = make_model(nodes, {"x": ["n", 3]}, ["total", "steps"], {"start": normal(3)})
    check(device, model, [{"x": normal(n, 3)} for n in (4, 3, 1)])


def test_data_stops_a_loop(device):
    turn = [node("Mul", "v half", "next"), node("Greater", "next one", "again"), node("Identity", "next", "out")]
    loop = node("Loop", "most yes x", "y steps", body=body(turn, "turn going v", "again next out", half=0.5, one=1))
    model = make_model([loop], {"x": []}, ["y", "steps"], {"most": 6, "yes": True})
    check(device, model, [{"x": np.array(x, np.float32)} for x in (1, 9, 900)])


def test_scan_along_other_axes_and_backwards(device):
    turn = body([node("Add", "sum row", "next"), node("Sin", "next", "out")], "sum row", "next out")
    directions = {
        "scan_input_axes": [1],
        "scan_input_directions": [1],
        "scan_output_axes": [-1],
        "scan_output_directions": [1],
    }
    model = make_model(
        [node("Scan", "start x", "total steps", body=turn, num_scan_inputs=1, **directions)],
        {"start": [2], "x": [2, "n"]},
        ["total", "steps"],
    )
    check(device, model, [{"start": normal(2), "x": normal(2, n)} for n in (5, 1)])


def test_sequences_inside_a_model(device):
    nodes = [
        node("SplitToSequence", "x two", "parts", axis=1),
        node("SequenceMap", "parts", "mapped", body=body([node("Tanh", "part", "out")], "part", "out")),
        node("SequenceErase", "mapped zero", "fewer"),
        node("SequenceAt", "parts last", "tail"),
        node("SequenceInsert", "fewer tail zero", "more"),
        node("ConcatFromSequence", "more", "y", axis=1),
        node("SequenceLength", "more", "length"),
    ]
    model = make_model(nodes, {"x": ["n", "w"]}, ["y", "length"], {"two": 2, "zero": 0, "last": -1})
    check(device, model, [{"x": normal(2, w)} for w in (7, 8, 2)])


def test_loops_within_loops_meet_a_limit():
    graph = body([node("Identity", "going", "again"), node("Sin", "v", "next")], "turn going v", "again next")
    for _ in range(3):
        graph = body(
            [node("Identity", "going", "again"), node("Loop", ["most", "", "v"], "next", body=graph)],
            "turn going v",
            "again next",
        )
    model = make_model([node("Loop", ["most", "", "x"], "y", body=graph)], {"x": [1]}, ["y"], {"most": 100})
    with pytest.raises(burnish.UnsupportedError, match="loops pass the limit"):
        burnish.build(model, device="cpu")


@pytest.mark.parametrize(
    "name", ["loop_stops_on_condition", "gather_negative_indices", "pooling_with_ceil_mode", "bias_on_the_right_axis"]
)
def test_case(device, name):
    pytest.importorskip("torch")
    import cases

    case = getattr(cases, name)()
    check(device, case["model"], case["feeds"])
