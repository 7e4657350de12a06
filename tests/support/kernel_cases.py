"""Models with many outputs, of which each needs one kernel or one path of the lowering."""

import numpy as np
import onnx
import onnx_ir as ir

from graphs import build, normal, run, sqnr, weight
from quantline.runtime.compilers.base import Recipe
from quantline.runtime.registry import get_runtime
from quantline.targets.schema import load_target
from quantline.workflow.building import build_folder


class Cases:
    """Collects lines of ONNX text. A line's result is an output, unless its name starts with _."""

    def __init__(self, opset=19):
        self.lines, self.constants, self.feed, self._opset = [], {}, {}, opset

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def input(self, *shape, dtype=np.float32):
        self.feed[name := f"x{len(self.feed)}"] = normal(*shape, seed=len(self.feed)).astype(dtype)
        return name

    def add(self, name, operator, *operands):
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self.lines.append((name, f"{name} = {operator}({', '.join(names)})"))
        return name.split(",")[0]

    def hidden(self, operator, *operands):
        return self.add(f"_{len(self.lines)}", operator, *operands)

    def rounded(self, x, zero_point, scale=0.03, name=None):
        grid = self.constant(np.float32(scale)), self.constant(zero_point)
        integers = self.hidden("QuantizeLinear", x, *grid)
        return self.add(name or f"_{len(self.lines)}", "DequantizeLinear", integers, *grid)

    def weights(self, *shape, axis=0, limit=127, zero_point=None):
        """Integers over the whole of ±limit, with a scale for each place along `axis`."""
        random, count = np.random.default_rng(shape), shape[axis]
        if zero_point is None:
            values, zeros = (
                random.integers(-limit, limit + 1, shape, np.int8),
                np.zeros(count, np.int8),
            )
        else:
            values = random.integers(0, 256, shape, np.uint8)
            zeros = (zero_point + np.arange(count) % 5).astype(np.uint8)
        scales = random.uniform(0.5, 1.5, count) / limit / np.sqrt(values.size / count)
        return self.hidden(f"DequantizeLinear<axis = {axis}>", values, scales.astype("f"), zeros)

    def model(self):
        kinds = {"float32": "float", "float16": "float16"}
        inputs = [f"{kinds[x.dtype.name]}{list(x.shape)} {name}" for name, x in self.feed.items()]
        body = "\n".join(line for _, line in self.lines)
        model = build(f"({', '.join(inputs)}) => () {{ {body} }}", self._opset, 9, **self.constants)
        typed = {v.name: v for v in onnx.shape_inference.infer_shapes(model).graph.value_info}
        names = [name.strip() for names, _ in self.lines for name in names.split(",")]
        model.graph.output.extend(typed[name] for name in names if name[0] != "_")
        return model

    def compiled(self, folder, arch):
        """Builds by the rules of `cpu` for any device, as they allow the most."""
        recipe = Recipe(load_target("cpu"), "tvm", "cuda" if "sm_" in str(arch) else "cpu", arch)
        return build_folder(ir.from_proto(self.model()), recipe, folder, get_runtime(), force=True)

    def agreement(self, outputs):
        """Returns each output's SQNR against onnxruntime, which runs the graph as it is written."""
        model = self.model()
        found = {}
        pairs = zip(run(model, self.feed, optimize=False), outputs, strict=True)
        for value, (expected, actual) in zip(model.graph.output, pairs, strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), value.name
            found[value.name] = sqnr(expected, actual)
        return found

    def below(self, least_db, outputs):
        return {name: db for name, db in self.agreement(outputs).items() if not db >= least_db}


def float_layers():
    c = Cases()
    image, row = c.input(2, 6, 9, 11), c.input(3, 5, 20)
    padded = c.hidden(
        "Conv<pads = [1, 0, 2, 1], strides = [2, 1]>", image, weight(19, 6, 3, 3), normal(19)
    )
    c.add("residual", "Add", c.hidden("Relu", padded), c.input(2, 19, 5, 10))
    c.add("grouped", "Conv<group = 2, dilations = [2, 3]>", image, weight(10, 3, 2, 2))
    c.add(
        "depthwise",
        'Conv<group = 6, auto_pad = "SAME_UPPER", strides = [2, 2]>',
        image,
        weight(6, 1, 4, 3),
    )
    c.add("one_axis", "Conv<pads = [2, 0]>", row, weight(7, 5, 3))
    c.add(
        "volume", "Conv<pads = [1, 0, 1, 1, 0, 1]>", c.input(1, 4, 3, 4, 5), weight(3, 4, 3, 2, 3)
    )
    transposed = "ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 0]>"
    c.add("transposed", transposed, image, weight(6, 5, 3, 4), normal(5))
    gemm = "Gemm<transA = 1, alpha = 0.5, beta = 2.0>"
    c.add("gemm", gemm, c.input(70, 3), weight(70, 33), normal(33))
    keys = c.hidden("Transpose<perm = [0, 2, 1]>", c.input(1, 9, 20))
    c.add("attention", "MatMul", row, keys)
    return c


def other_operators():
    c = Cases()
    image, rows = c.input(2, 6, 9, 11), c.input(3, 5, 37)
    wide = c.hidden("Mul", rows, 9.0)
    formulas = ("Sigmoid", "Tanh", "Erf", "HardSwish", "LeakyRelu<alpha = 0.3>", "Exp")
    c.add("formulas", "Concat<axis = -1>", *(c.hidden(name, wide) for name in formulas[:-1]))
    c.add("exp", "Exp", rows)
    c.add("max_pool", "MaxPool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>", image)
    c.add("mean_pool", "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>", image)
    c.add("global_pool", "GlobalAveragePool", image)
    c.add("softmax", "Softmax<axis = 1>", wide)
    c.add(
        "norm", "LayerNormalization", c.hidden("Add", rows, 100.0), normal(37), normal(37, seed=1)
    )
    c.add("peak", "ReduceMax<keepdims = 0>", image, [0, 2])
    backwards = c.hidden("Slice", image, [-1, 1], [0, 9], [3, 2], [-2, 3])
    c.add("enlarged", "Resize", backwards, '""', np.float32([1, 1, 2, 3]))
    c.add("shrunk", 'Resize<mode = "cubic">', image, '""', np.float32([1, 1, 0.5, 0.7]))
    corners = 'Resize<mode = "linear", coordinate_transformation_mode = "align_corners">'
    c.add(
        "bilinear", corners, c.hidden("Conv", image, weight(8, 6, 1, 1)), '""', '""', [2, 8, 20, 17]
    )
    c.add("chosen", "Gather<axis = -1>", rows, [[3, -1, 0], [36, 5, 5]])
    left = c.add("_left, right", "Split<axis = 1>", image, [2, 4])
    joined = c.hidden("Concat<axis = 1>", c.hidden("Conv", "right", weight(4, 4, 1, 1)), left)
    turned = c.hidden(
        "Transpose<perm = [0, 2, 1, 3, 4]>", c.hidden("Reshape", joined, [2, 2, 3, 9, 11])
    )
    c.add("shuffled", "Reshape", turned, [2, 6, 9, 11])
    c.add("bias_in_tvm", "ConvTranspose<group = 6>", image, weight(6, 1, 1, 1), normal(6))
    c.add("through_tvm", "Relu", c.hidden("Pad", c.hidden("Neg", rows), [0, 1, 0, 0, 0, 2]))
    return c


def integer_layers():
    """Only the last layers' results are rounded, so the others must be exact."""
    c = Cases()
    unsigned = c.rounded(c.input(1, 16, 9, 10), np.uint8(100), 0.01)  # it reaches both ends
    signed = c.rounded(c.input(2, 3, 11, 9), np.int8(-20))
    padded = "Conv<pads = [1, 1, 1, 1]>"
    c.add("full_range", padded, unsigned, c.weights(40, 16, 3, 3), normal(40))
    c.add("seven_bits", padded, unsigned, c.weights(21, 16, 3, 3, limit=64))
    c.add(
        "three_channels",
        "Conv<pads = [2, 0, 0, 1], strides = [2, 2]>",
        signed,
        c.weights(9, 3, 3, 3),
    )
    c.add(
        "asymmetric",
        "Conv<group = 2, pads = [1, 1, 1, 1]>",
        unsigned,
        c.weights(10, 8, 3, 3, zero_point=90),
    )
    c.add(
        "depthwise",
        "Conv<group = 16, pads = [1, 1, 1, 1]>",
        unsigned,
        c.weights(16, 1, 3, 3, zero_point=140),
    )
    c.add("transposed", "ConvTranspose<strides = [2, 2]>", signed, c.weights(3, 5, 2, 2, axis=1))
    c.add("weights_only", padded, c.input(1, 5, 6, 6), c.weights(12, 5, 3, 3), normal(12))
    c.add("one_row", "MatMul", c.input(1, 20), c.weights(20, 11, axis=1))
    rows = c.rounded(c.input(2, 300), np.int8(0))
    c.add("deep", "MatMul", rows, c.weights(300, 70, axis=1, limit=63))
    integers = c.add("_bytes, _scale, _zero", "DynamicQuantizeLinear", c.input(2, 9, 44))
    stored = np.random.default_rng(0).integers(0, 256, (44, 13), np.uint8)  # int8 saturates
    c.add("dynamic", "MatMulInteger", integers, stored, "_zero", np.uint8(128))
    inner = c.hidden(
        "Relu", c.hidden(padded, unsigned, c.weights(16, 16, 3, 3, limit=60), normal(16))
    )
    summed = c.hidden("Add", c.rounded(inner, np.uint8(0), 0.01), unsigned)
    pooled = c.hidden("MaxPool<kernel_shape = [2, 2]>", c.rounded(summed, np.uint8(50), 0.0213))
    c.rounded(pooled, np.uint8(50), 0.0213, name="block")
    return c


def half_layers():
    c, half = Cases(), np.float16
    for name, channels in (("aligned", 16), ("odd", 3)):
        weights = weight(20, channels, 3, 3).astype(half)
        inner = c.hidden(
            "Conv<pads = [1, 1, 1, 1]>", c.input(1, channels, 7, 6, dtype=half), weights
        )
        c.add(name, "Sigmoid", inner)
    c.add("attention", "MatMul", c.input(2, 5, 10, dtype=half), c.input(2, 10, 7, dtype=half))
    return c
