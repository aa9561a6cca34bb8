"""LSTM, GRU and plain recurrent layers, whole."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..network import Declined, Network, Value
from .registry import aten

# For each of ONNX's gates, its place among PyTorch's.
_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}


def _stack(net: Network, by_direction: list[Value], gates: list[int]) -> Value:
    reordered = []
    for weight in by_direction:
        parts = net.ops("Split", len(gates), weight, num_outputs=len(gates))
        reordered.append(net.op("Unsqueeze", net.op("Concat", *(parts[gate] for gate in gates), axis=0), [0]))
    return net.op("Concat", *reordered, axis=0)


def _recur(
    net: Network,
    x: Value,
    initial: Any,
    weights: list[Value],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    type: str,
    activation: str | None = None,
) -> list[Value]:
    sides, count = 1 + bidirectional, 4 if biased else 2
    if len(weights) != layers * sides * count or (training and dropout):
        raise Declined("it has a projection or dropout")
    states = initial if isinstance(initial, list) else [initial]
    attributes: dict[str, Any] = {
        "hidden_size": states[0].shape[-1],
        "direction": "bidirectional" if bidirectional else "forward",
        "activations": activation and [activation] * sides,
        "linear_before_reset": 1 if type == "GRU" else None,
    }
    swap, finals = [1, 0, 2] if batch_first else None, []
    x = net.permute(x, swap)
    for layer in range(layers):
        own = weights[layer * sides * count : (layer + 1) * sides * count]
        w, r, *biases = (_stack(net, own[i::count], _GATES[type]) for i in range(count))
        bias = net.op("Concat", *biases, axis=1) if biased else None
        starts = [net.op("Slice", state, [layer * sides], [(layer + 1) * sides]) for state in states]
        y, *final = net.ops(type, 1 + len(states), x, w, r, bias, None, *starts, **attributes)
        x = net.op("Reshape", net.permute(y, [0, 2, 1, 3]), [0, 0, -1])
        finals.append(final)
    return [net.permute(x, swap), *(net.op("Concat", *each, axis=0) for each in zip(*finals, strict=True))]


aten("lstm.input")(partial(_recur, type="LSTM"))
aten("gru.input")(partial(_recur, type="GRU"))
aten("rnn_tanh.input")(partial(_recur, type="RNN", activation="Tanh"))
aten("rnn_relu.input")(partial(_recur, type="RNN", activation="Relu"))
