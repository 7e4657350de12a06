"""Models that run step by step, and a plain loop that feeds their state back."""

import numpy as np
import onnxruntime

from graphs import build, normal, weight

STATE = {"state_out": "state_in"}


def session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else str(model)
    return onnxruntime.InferenceSession(source, options)


def leaky_cell(width=32):
    """Its state sums its inputs with little loss, so both the state and its error build up."""
    return build(
        f"""(float[1, {width}] x, float[1, 32] state_in)
            => (float[1, 8] y, float[1, 32] state_out) {{
            heard = MatMul(x, w_in)
            kept = MatMul(state_in, w_state)
            state_out = Add(heard, kept)
            y = MatMul(state_out, w_out)
        }}""",
        w_in=weight(width, 32),
        w_state=np.float32(0.97 * np.eye(32) + normal(32, 32, scale=0.002)),
        w_out=weight(32, 8),
    )


def stream(model, sequences, states=None):
    """Return y as [sequences, steps, 1, 8], and the state that each step took.

    With `states`, the steps take those instead of the model's own.
    """
    opened, results, taken = session(model), [], []
    for number, sequence in enumerate(sequences):
        state = np.zeros((1, 32), np.float32)
        for step, x in enumerate(sequence):
            taken.append(state if states is None else states[number, step])
            y, state = opened.run(None, {"x": x.reshape(1, -1), "state_in": taken[-1]})
            results.append(y)
    return tuple(np.reshape(one, (len(sequences), -1, *one[0].shape)) for one in (results, taken))


def recurrent_layer(op_type, attributes="", has_state=False, opset=17):
    """One layer, named `layer`, with a bias and all its outputs."""
    rows, sides = 32 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type], 1 + ("bidirect" in attributes)
    states = ["h", "c"][: 1 + (op_type == "LSTM")]
    initial = [f"{name}0" for name in states] * has_state
    inputs, outputs = (
        "".join(f", float[{sides}, 2, 32] {name}" for name in names) for names in (initial, states)
    )
    operands = ", ".join(["x, w, r, b", *["", *initial] * has_state])
    return build(
        f"""(float[5, 2, 16] x {inputs}) => (float[5, {sides}, 2, 32] y {outputs}) {{
            [layer] y, {", ".join(states)} = {op_type}<hidden_size = 32 {attributes}>({operands})
        }}""",
        opset,
        w=normal(sides, rows, 16, scale=0.25),
        r=normal(sides, rows, 32, scale=0.15),
        b=normal(sides, 2 * rows, scale=0.5),
    )
