"""The search's estimates of onnxruntime's kernels, beside their timings on this CPU.

Run it with `python -m benchmarks.kernels`. Times are in microseconds, on one thread.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from quantline.graph.layers import find_layers
from quantline.search.costs import kernel_nanoseconds

# Input channels, output channels, groups, the kernel's side, and the image's.
SHAPES = (
    *((3, 24, 1, 3, 160), (4, 24, 1, 3, 160), (16, 32, 1, 1, 80), (58, 58, 1, 1, 28)),
    *((96, 96, 1, 1, 40), (1024, 256, 1, 1, 14), (32, 32, 1, 3, 40), (256, 256, 1, 3, 14)),
    *((16, 16, 16, 3, 80), (58, 58, 58, 3, 28), (72, 72, 72, 5, 40), (240, 240, 240, 5, 24)),
    (128, 128, 32, 3, 28),
)
RUNS = 20


def convolution(shape: tuple[int, ...], in_integers: bool) -> onnx.ModelProto:
    inputs, outputs, groups, kernel, side = shape
    settings = f"<group = {groups}, pads = {[kernel // 2] * 4}>"
    kind, node = "float", f"Conv{settings}(x, w)"
    if in_integers:
        kind, node = "uint8", f"QLinearConv{settings}(x, s, z, w, s, wz, s, z)"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g ({kind}[1, {inputs}, {side}, {side}] x) '
        f"=> ({kind}[1, ?, ?, ?] y) <float s = {{0.1}}, uint8 z = {{128}}, int8 wz = {{0}}> "
        f"{{ y = {node} }}"
    )
    weight = np.ones((outputs, inputs // groups, kernel, kernel), "int8" if in_integers else "f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def microseconds(shape: tuple[int, ...], in_integers: bool) -> float:
    """Return the kernel's best time, without the layout changes around it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    feed = {"x": np.ones((1, shape[0], shape[4], shape[4]), "uint8" if in_integers else "f")}
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        content = convolution(shape, in_integers).SerializeToString()
        session = onnxruntime.InferenceSession(content, options)
        for _ in range(RUNS):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    kernels = (event for event in events if event["name"].endswith("_kernel_time"))
    return float(min(event["dur"] for event in kernels if "Conv" in event["args"]["op_name"]))


def main() -> None:
    print(f"{'in, out, groups, kernel, side':32}integers, estimate     float, estimate")
    for shape in SHAPES:
        model = ir.from_proto(convolution(shape, in_integers=False))
        (layer,) = find_layers(model).values()
        estimates = kernel_nanoseconds(layer, shape[4] ** 2, is_padded=False)
        pairs = zip((microseconds(shape, kind) for kind in (True, False)), estimates, strict=True)
        print(
            f"{shape!s:30}" + "".join(f"{time:10.0f}{guess / 1000:10.0f}" for time, guess in pairs)
        )


if __name__ == "__main__":
    main()
