"""If, Loop and Scan, with layers in their bodies. A body keeps the shape of what it reads."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from generated.draft import Draft, Step, Tensor, require
from generated.integers import embedding, flag
from generated.recurrent import recurrent_alike

_MAX_DEPTH = 2


def _body(d: Draft, side: str = "") -> Draft:
    """Bodies of one node and one `side` use the same names. Some keep their own constants."""
    body = replace(d, nodes=[], scope=f"{d.scope}{len(d.nodes)}{side}/")
    return replace(body, constants={}, weights=[]) if d.chance(0.35) else body


def _graph(
    d: Draft, body: Draft, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
) -> onnx.GraphProto:
    own = {} if body.constants is d.constants else body.constants
    stored = [numpy_helper.from_array(value, name) for name, value in own.items()]
    if d.chance(0.3):
        constants = [helper.make_node("Constant", [], [t.name], value=t) for t in stored]
        return helper.make_graph([*constants, *body.nodes], "body", inputs, outputs)
    return helper.make_graph(body.nodes, "body", inputs, outputs, stored)


def _scalar(name: str, kind: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, [])


def _conv(d: Draft, x: Tensor) -> str:
    channels, kernel = x.shape[1], [d.pick(1, 3)] * (x.rank - 2)
    scale = (channels * np.prod(kernel)) ** -0.5 / x.rms
    weight, bias = d.weight(channels, channels, *kernel, scale=scale), d.weight(channels, scale=0.3)
    return d.op("Conv", x.name, weight, bias, pads=[k // 2 for k in kernel] * 2)


def _dense(d: Draft, x: Tensor) -> str:
    width = x.shape[-1]
    weight = d.weight(width, width, scale=width**-0.5 / x.rms)
    if x.rank == 2 and d.chance(0.5):
        return d.op("Gemm", x.name, weight, d.weight(width, scale=0.3), transB=d.between(0, 1))
    if d.opset >= 12 and d.chance(0.15):
        return d.op("Einsum", x.name, weight, equation="...i,oi->...o")
    product = d.op("MatMul", x.name, weight)
    return d.op("Add", product, d.weight(width, scale=0.3)) if d.chance(0.6) else product


def _layers(d: Draft, x: Tensor) -> Tensor:
    steps: list[Step] = [_conv] * 4 * (3 <= x.rank <= 5 and 1 not in x.dynamic)
    if x.rank - 1 not in x.dynamic:
        steps += [_dense] * 4 + [recurrent_alike] * 2 * (x.rank == 3) + [embedding] * (x.rank > 1)
    require(steps)
    if d.scope.count("/") < _MAX_DEPTH and d.chance(0.2):
        x = replace(x, name=d.pick(if_, if_, _repeated)(d, x))
    for _ in range(d.pick(1, 1, 2)):
        x = replace(x, name=d.pick(*steps)(d, x), rms=1.0)
        if d.chance(0.6):
            x = replace(x, name=d.op(d.pick("Relu", "Tanh", "Sigmoid"), x.name))
    if d.chance(0.3):
        x = replace(x, name=d.op("Add", x.name, _captured(d, x).name))
    return x


def _captured(d: Draft, x: Tensor) -> Tensor:
    """A tensor of the main graph in the same shape, or else `x`."""
    alike = [t for t in d.tensors if (t.shape, t.dynamic) == (x.shape, x.dynamic)]
    return d.pick(*alike) if alike else x


def _passed_on(d: Draft, x: Tensor) -> Tensor:
    return replace(x, name=d.op("Identity", x.name))


def _condition(d: Draft, x: Tensor) -> str:
    """It holds for about half of the samples, or for all or none."""
    kind = d.pick("flag", "flag", "input", "inner", "settled")
    if kind == "settled":
        peak = d.op("ReduceMax", d.op("Abs", x.name), keepdims=0)
        return d.op(d.pick("Less", "Greater"), peak, d.constant(-1))
    if kind == "input" and d.inputs[0].values is None:
        return d.op("Greater", d.op("ReduceMean", d.inputs[0].name, keepdims=0), d.constant(0))
    if kind == "inner" and not d.scope:
        mean = d.op("ReduceMean", x.name, keepdims=0)
        means = d.results(mean)
        require(np.ptp(means) > 0.01 * x.rms)
        return d.op("Greater", mean, d.constant(np.median(means)))
    return flag(d)


def if_(d: Draft, x: Tensor) -> str:
    condition, count, has_shapes = _condition(d, x), d.pick(1, 1, 2), d.chance(0.7)
    idle = d.pick(0, 1, None, None, None, None)
    branches = []
    for index, side in enumerate(d.pick(("a", "b"), ("", ""))):
        body = _body(d, side)
        results = [_passed_on(body, x) if index == idle else _layers(body, x)]
        results += [_passed_on(body, d.pick(results[0], _captured(d, x))) for _ in range(count - 1)]
        outputs = [result.declared() for result in results]
        for output in [] if has_shapes else outputs:
            output.type.tensor_type.ClearField("shape")
        branches.append(_graph(d, body, [], outputs))
    names = d.node("If", [condition], count, then_branch=branches[0], else_branch=branches[1])
    return d.op("Add", *names) if count > 1 and d.chance(0.7) else names[0]


def _trips(d: Draft, x: Tensor) -> str:
    """A count that is zero for some samples."""
    if d.chance(0.5):
        return d.input((), values=range(4))
    chosen = d.op("Cast", _condition(d, x), to=TensorProto.INT64)
    return d.op("Squeeze", d.op("Mul", chosen, d.integers(2)))


def _loop(d: Draft, x: Tensor, trips: str, collects: bool) -> list[str]:
    """The last value, perhaps a second one that is only carried along, and all values if asked."""
    is_while, count = d.chance(0.3), d.pick(1, 1, 2)
    start = d.pick("", d.constant(True, np.bool_))
    if is_while:
        start = d.op("Less", d.constant(0, np.int64), trips)
    body = _body(d)
    index, going = f"{body.scope}index", f"{body.scope}going"
    carried = [replace(x, name=f"{body.scope}carried{n}") for n in range(count)]
    if is_while:
        again = body.op("Less", body.op("Add", index, body.constant(1, np.int64)), trips)
    else:
        again = body.op("Identity", going)
    bounded = body.op("Tanh", _layers(body, carried[0]).name)
    new = replace(x, name=body.op("Mul", bounded, body.constant(x.rms)) if x.rms != 1 else bounded)
    results = [new, *(_passed_on(body, t) for t in [*carried[1:], *[new] * collects])]
    inputs = [_scalar(index, TensorProto.INT64), _scalar(going, TensorProto.BOOL)]
    inputs += [t.declared() for t in carried]
    outputs = [_scalar(again, TensorProto.BOOL), *(t.declared() for t in results)]
    operands = ["" if is_while else trips, start, *[x.name] * count]
    return d.node("Loop", operands, len(results), body=_graph(d, body, inputs, outputs))


def _repeated(d: Draft, x: Tensor) -> str:
    trips = _trips(d, x) if d.chance(0.6) else d.constant(d.between(1, 4), np.int64)
    names = _loop(d, x, trips, collects=False)
    return d.op("Add", *names) if len(names) > 1 and d.chance(0.7) else names[0]


def loop(d: Draft, x: Tensor) -> str:
    if d.chance(0.6):
        return _repeated(d, x)
    if x.dynamic or d.chance(0.5):
        require(x.rank < 5)
        return _loop(d, x, d.constant(d.between(1, 4), np.int64), collects=True)[-1]
    last, *_, stack = _loop(d, x, _trips(d, x), collects=True)
    return d.op("Add", last, d.with_axes("ReduceSum", stack, [0], 13, keepdims=0))


def scan(d: Draft, x: Tensor) -> str:
    require(x.rank > 1)
    axis = d.between(0, x.rank - 1)
    first = d.with_axes("ReduceMean", x.name, [axis], 18, keepdims=0)
    body = _body(d)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    dynamic = frozenset(a - (a > axis) for a in x.dynamic - {axis})
    state, item = (Tensor(body.scope + name, shape, dynamic, x.rms) for name in ("state", "item"))
    remembered = _layers(body, state) if d.chance(0.6) else state
    total = body.op("Add", _layers(body, item).name, remembered.name)
    new = replace(state, name=body.op("Tanh", total), rms=1.0)
    emitted = _layers(body, new) if d.chance(0.3) else _passed_on(body, d.pick(new, new, item))
    last, stack = d.node(
        "Scan",
        [first, x.name],
        2,
        body=_graph(
            d, body, [state.declared(), item.declared()], [new.declared(), emitted.declared()]
        ),
        num_scan_inputs=1,
        scan_input_axes=[d.signed(axis, x.rank)],
        scan_input_directions=[d.between(0, 1)],
        scan_output_axes=[d.pick(axis, axis, 0)],
        scan_output_directions=[d.between(0, 1)],
    )
    if item.name in body.nodes[-1].input:  # the stack only repeats the input
        return d.op("Add", stack, d.with_axes("Unsqueeze", last, [axis], 13))
    return d.pick(stack, stack, last)


CONTROL = (if_, if_, loop, scan)
