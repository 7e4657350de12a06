"""LSTM, GRU and RNN."""

from typing import Any

import numpy as np

from generated.draft import Draft, Tensor, require

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def _time_first(d: Draft, x: Tensor) -> Tensor:
    """As steps, batch and features. A matrix is one step."""
    if x.rank == 2:
        require(1 not in x.dynamic)
        name = d.with_axes("Unsqueeze", x.name, [0], 13)
        return Tensor(name, (1, *x.shape), frozenset(a + 1 for a in x.dynamic), x.rms)
    require(x.rank == 3)
    order = d.pick([1, 0, 2], [1, 0, 2], [2, 0, 1], [0, 1, 2])
    require(order[2] not in x.dynamic)
    name = d.op("Transpose", x.name, perm=order) if order[0] else x.name
    dynamic = frozenset(map(order.index, x.dynamic))
    return Tensor(name, tuple(x.shape[a] for a in order), dynamic, x.rms)


def _state(d: Draft, x: Tensor, directions: int, hidden: int) -> str:
    shape, is_dynamic = (directions, x.shape[1], hidden), 1 in x.dynamic
    if d.chance(0.5):
        return d.input(shape, frozenset([1] * is_dynamic))
    if not is_dynamic:
        return d.constant(d.normal(*shape, scale=d.pick(0.0, 0.5)))
    batch = d.op("Gather", d.op("Shape", x.name), d.integers(1))
    sizes = d.op("Concat", d.integers(directions), batch, d.integers(hidden), axis=0)
    return d.op("Expand", d.constant(d.normal(directions, 1, hidden, scale=0.5)), sizes)


def _cell(d: Draft, op_type: str, x: Tensor, hidden: int, direction: str, read: int) -> str:
    """The output at the index `read`. The others are unused, or left out."""
    steps, batch, depth = x.shape
    directions, rows = 1 + (direction == "bidirectional"), _GATES[op_type] * hidden
    states, has_state = 1 + (op_type == "LSTM"), d.chance(0.5)
    inputs = [
        x.name,
        d.weight(directions, rows, depth, scale=depth**-0.5 / x.rms),
        d.weight(directions, rows, hidden, scale=0.7 * hidden**-0.5),
        d.weight(directions, 2 * rows, scale=0.2) if d.chance(0.75) else "",
        d.input((batch,), frozenset([0] * (1 in x.dynamic)), range(1, steps + 1), np.int32)
        if d.chance(0.25)
        else "",
        *(_state(d, x, directions, hidden) if has_state else "" for _ in range(states)),
    ]
    if op_type == "LSTM" and d.chance(0.2):
        inputs.append(d.weight(directions, 3 * hidden, scale=0.3))
    while not inputs[-1]:
        inputs.pop()
    attributes: dict[str, Any] = {"hidden_size": hidden, "direction": direction}
    if op_type == "GRU":
        attributes["linear_before_reset"] = d.between(0, 1)
    if op_type == "RNN" and d.chance(0.3):
        attributes["activations"] = ["Relu"] * directions
    if d.chance(0.15):
        attributes["clip"] = d.pick(0.5, 3.0)
    outputs = d.node(op_type, inputs, d.between(read + 1, states + 1), **attributes)
    if d.chance(0.4):
        d.nodes[-1].output[:read] = [""] * read
    return outputs[read]


def _recurrent(d: Draft, x: Tensor, op_type: str) -> str:
    direction = d.pick("forward", "forward", "reverse", "bidirectional")
    read = d.pick(0, 0, 0, 1, 1 + (op_type == "LSTM"))
    y = _cell(d, op_type, _time_first(d, x), d.pick(3, 8, 16, 32), direction, read)
    if read:
        return d.op("Flatten", d.op("Transpose", y, perm=[1, 0, 2]))
    if direction != "bidirectional" and d.chance(0.7):
        return d.with_axes("Squeeze", y, [1], 13)
    return d.op("Reshape", d.op("Transpose", y, perm=[2, 0, 1, 3]), d.integers(0, 0, -1))


def recurrent_alike(d: Draft, x: Tensor) -> str:
    """A recurrent layer that keeps the shape."""
    y = _cell(d, d.pick(*_GATES), x, x.shape[2], d.pick("forward", "reverse"), 0)
    return d.with_axes("Squeeze", y, [1], 13)


def lstm(d: Draft, x: Tensor) -> str:
    return _recurrent(d, x, "LSTM")


def gru(d: Draft, x: Tensor) -> str:
    return _recurrent(d, x, "GRU")


def rnn(d: Draft, x: Tensor) -> str:
    return _recurrent(d, x, "RNN")


RECURRENT = (lstm, lstm, gru, gru, rnn)
