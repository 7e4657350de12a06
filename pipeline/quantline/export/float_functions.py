"""The vendor's operators as model-local functions, so that stock onnxruntime runs them."""

import numpy as np
import onnx
import onnx_ir as ir

VITIS, QUARK = "com.vai.quantize", "com.amd.quark"
PAIR_NAMES = {
    VITIS: ("VitisQuantizeLinear", "VitisDequantizeLinear"),
    QUARK: ("ExtendedQuantizeLinear", "ExtendedDequantizeLinear"),
}
BFP_NAME = "BFPFixNeuron"
# The function reads axis and block_size. It is written for these values of the others.
BFP_ATTRIBUTES = {
    "bfp_method": "to_bfp",
    "bit_width": 16,
    "block_size": 8,
    "rounding_mode": 2,
    "sub_block_size": 2,
    "sub_block_shift_bits": 1,
    "convert_to_bfloat_before_bfp": 0,
}
BFP_OPSET = 14

_QUANTIZE = "(x, scale, zero_point) => (y) { steps = Div(x, scale) y = Cast<to = 16>(steps) }"
_DEQUANTIZE = "(x, scale, zero_point) => (y) { steps = Cast<to = 1>(x) y = Mul(steps, scale) }"

# The tensor is seen as [before, blocks, block, after]. Log can land on either side of a power of
# two, so its exponent is only a guess, which comparing with a table of exact powers corrects.
_BFP = """(x) => (y) {
    zero = Constant<value_ints = [0]>()
    one = Constant<value_ints = [1]>()
    two = Constant<value_ints = [2]>()
    given_axis = Constant<value_int: int = @axis>()
    given_block = Constant<value_int: int = @block_size>()
    block = Reshape(given_block, one)
    shape = Shape(x)
    framed = Concat<axis = 0>(one, shape, one)
    rank = Size(shape)
    ranks = Max(rank, one)
    wrapped = Mod(given_axis, ranks)
    at = Add(wrapped, one)
    past = Add(at, one)
    end = Shape(framed)
    head = Slice(framed, zero, at)
    length = Gather(framed, at)
    longer = Concat<axis = 0>(framed, one)
    beyond = Add(end, one)
    tail = Slice(longer, past, beyond)
    before = ReduceProd(head)
    after = ReduceProd(tail)
    minus = Neg(length)
    gap = Mod(minus, block)
    full = Add(length, gap)
    blocks = Div(full, block)
    three_axes = Concat<axis = 0>(before, length, after)
    four_axes = Concat<axis = 0>(before, blocks, block, after)
    padded_axes = Concat<axis = 0>(before, full, after)
    pads = Concat<axis = 0>(zero, zero, zero, zero, gap, zero)
    rows = Reshape<allowzero = 1>(x, three_axes)
    padded = Pad(rows, pads)
    cut = Reshape<allowzero = 1>(padded, four_axes)

    nought = Constant<value_float = 0.0>()
    infinity = Constant<value_float = inf>()
    sizes = Abs(cut)
    finite = Less(sizes, infinity)
    counted = Where(finite, sizes, nought)
    largest = REDUCE_MAX
    logarithm = Log(largest)
    per_bit = Constant<value_float = 1.442695>()
    bits = Mul(logarithm, per_bit)
    bias = Constant<value_float = 127.0>()
    biased = Add(bits, bias)
    highest = Constant<value_float = 254.0>()
    bounded = Clip(biased, nought, highest)
    guess = Cast<to = 7>(bounded)
    following = Add(guess, one)
    powers = Constant<value_floats = [0.0]>()
    floor = Gather(powers, guess)
    ceiling = Gather(powers, following)
    too_high = Less(largest, floor)
    too_low = GreaterOrEqual(largest, ceiling)
    down = Cast<to = 7>(too_high)
    up = Cast<to = 7>(too_low)
    raised = Add(guess, up)
    exponent = Sub(raised, down)

    steps = Constant<value_floats = [0.0]>()
    step = Gather(steps, exponent)
    counts = Div(cut, step)
    nearest = Round(counts)
    least = Neg(bias)
    clamped = Clip(nearest, least, bias)
    real = Mul(clamped, step)
    merged = Where(finite, real, cut)
    flat = Reshape<allowzero = 1>(merged, padded_axes)
    trimmed = Slice(flat, zero, length, one)
    rounded = Reshape<allowzero = 1>(trimmed, shape)
    count = Size(x)
    single = Constant<value_int = 1>()
    alone = Equal(count, single)
    y = Where(alone, x, rounded)
}"""


def add_pair_functions(model: ir.Model, domain: str) -> None:
    for name, body in zip(PAIR_NAMES[domain], (_QUANTIZE, _DEQUANTIZE), strict=True):
        _add(model, _parsed(model, domain, name + body))


def add_bfp_function(model: ir.Model) -> None:
    has_axes_input = model.opset_imports[""] >= 18
    reduce = "ReduceMax(counted, two)" if has_axes_input else "ReduceMax<axes = [2]>(counted)"
    header = f"{BFP_NAME}<axis, {', '.join(BFP_ATTRIBUTES)}>"
    function = _parsed(model, VITIS, header + _BFP.replace("REDUCE_MAX", reduce))
    powers = 2.0 ** np.arange(-127, 128)  # by biased exponent; subnormals count as −127
    tables = {"powers": [0, *powers[1:], np.inf], "steps": list(powers / 64)}
    for node in function.node:
        if node.output[0] in tables:
            node.attribute[0].floats[:] = tables[node.output[0]]
    _add(model, function)


def _parsed(model: ir.Model, domain: str, text: str) -> onnx.FunctionProto:
    header = f'<domain: "{domain}", opset_import: ["" : {model.opset_imports[""]}]>'
    return onnx.parser.parse_function(header + text)


def _add(model: ir.Model, proto: onnx.FunctionProto) -> None:
    function = ir.from_proto(proto)
    model.functions[function.identifier()] = function
    model.opset_imports[function.domain] = 1
    model.ir_version = max(model.ir_version, 8)  # the first with functions
