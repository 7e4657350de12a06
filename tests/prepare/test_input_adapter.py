"""The converted float model, fed the runtime format, against the original fed by other code."""

import itertools

import cv2
import numpy as np
import onnx
import pytest

from graphs import build, normal, residual_net, run, sqnr, weight
from projects import photo
from quantline import QuantlineError

HEIGHT, WIDTH = 12, 16
MEAN, SCALE = np.array([100.0, 120, 140]), np.array([0.02, 0.03, 0.01])
COLOURS = ("rgb", "bgr", "yuv444", "nv12")
PAIRS = [
    *itertools.product(("rgb", "bgr"), COLOURS),
    ("yuv444", "yuv444"),
    ("yuv444", "nv12"),
    ("gray", "gray"),
]
CASES = [
    (train, runtime, *layouts, space)
    for train, runtime in PAIRS
    for layouts in itertools.product(("NCHW", "NHWC"), repeat=2)
    for space in ("regular", "bt601_video")[: 1 + (runtime in ("yuv444", "nv12"))]
    if runtime != "nv12" or layouts[1] == "NCHW"
]


def padded_net(layout, channels=3, size=f"{HEIGHT}, {WIDTH}"):
    """A padded Conv, so that a mean folded into it would show at the borders."""
    shape = f"N, {channels}, {size}" if layout == "NCHW" else f"N, {size}, {channels}"
    front = "Identity" if layout == "NCHW" else "Transpose<perm = [0, 3, 1, 2]>"
    return build(
        f"""(float[{shape}] x) => (float[N, 8, {size}] y) {{
            planes = {front}(x)
            y = Conv<pads = [1, 1, 1, 1]>(planes, w, b)
        }}""",
        w=weight(8, channels, 3, 3),
        b=normal(8),
    )


def batch(image, layout):
    return np.ascontiguousarray((image.transpose(2, 0, 1) if layout == "NCHW" else image)[None])


def decode(frame, train, runtime, space):
    """With the coefficients of BT.601 written out; the frame is HWC, or NV12."""
    frame = frame.astype(np.float64)
    if runtime in ("rgb", "bgr", "gray"):
        return frame if runtime == train else frame[:, :, ::-1]
    if runtime == "nv12":
        height = len(frame) * 2 // 3
        u, v = (np.kron(frame[height:, first::2], np.ones((2, 2))) for first in (0, 1))
        y = frame[:height]
    else:
        y, u, v = np.moveaxis(frame, 2, 0)
    u, v = u - 128, v - 128
    if space == "bt601_video":
        y, u, v = (y - 16) * 255 / 219, u * 255 / 224, v * 255 / 224
    red, green, blue = y + 1.402 * v, y - 0.344136 * u - 0.714136 * v, y + 1.772 * u
    planes = {"rgb": (red, green, blue), "bgr": (blue, green, red), "yuv444": (y, u + 128, v + 128)}
    return np.clip(np.dstack(planes[train]), 0, 255)


def image_project(project, train, layout, model=None, **keys):
    channels = 1 if train == "gray" else 3
    return project(
        model or padded_net(layout, channels),
        lambda seed: {"x": batch(photo(seed, HEIGHT, WIDTH)[:, :, :channels], layout)},
        count=3,
        input_type_train=train,
        mean_value=MEAN[:channels].tolist(),
        scale_value=SCALE[:channels].tolist(),
        **keys,
    )


@pytest.mark.parametrize(("train", "runtime", "train_layout", "runtime_layout", "space"), CASES)
def test_every_permitted_pair(project, train, runtime, train_layout, runtime_layout, space):
    keys = {"input_layout_rt": runtime_layout, "input_space_and_range": space}
    job = image_project(project, train, train_layout, input_type_rt=runtime, **keys)
    result = job.convert(until="prepare")
    assert not any("skipped" in warning for warning in result.warnings)

    channels = 1 if train == "gray" else 3
    shape = (HEIGHT * 3 // 2, WIDTH) if runtime == "nv12" else (HEIGHT, WIDTH, channels)
    frame = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    pixels = (decode(frame, train, runtime, space) - MEAN[:channels]) * SCALE[:channels]
    (expected,) = run(job.model, {"x": batch(pixels, train_layout).astype(np.float32)})
    fed = frame[None] if runtime == "nv12" else batch(frame, runtime_layout)
    for path in (job.optimized, job.output / "model_original_float_model.onnx"):
        np.testing.assert_allclose(run(path, {"x": fed})[0], expected, atol=2e-4)


def test_video_range_nv12_is_what_opencv_decodes_at_any_size(project):
    keys = {"input_type_rt": "nv12", "input_space_and_range": "bt601_video"}
    job = image_project(project, "bgr", "NCHW", padded_net("NCHW", size="H, W"), **keys)
    job.configure(exclude="Conv")
    job.convert()
    planar = cv2.cvtColor(photo(5, 20, 28), cv2.COLOR_BGR2YUV_I420)
    frame = np.vstack([planar[:20], planar[20:].reshape(2, -1).T.reshape(10, 28)])
    pixels = (cv2.cvtColor(frame, cv2.COLOR_YUV2BGR_NV12) - MEAN) * SCALE
    (expected,) = run(job.model, {"x": batch(pixels, "NCHW").astype(np.float32)})
    assert sqnr(expected, run(job.quantized, {"x": frame[None]})[0]) > 40


@pytest.mark.parametrize("space", ["regular", "bt601_video"])
def test_calibration_feeds_the_samples_as_nv12(project, space):
    keys = {"input_space_and_range": space, "debug_mode": "dump_calibration_data"}
    job = image_project(project, "rgb", "NCHW", input_type_rt="nv12", **keys)
    assert job.convert().verdict == "good"
    (path,) = (job.output / "model_calibration_data" / "x").glob("1_*.npy")
    (frame,) = np.load(path)
    error = decode(frame, "rgb", "nv12", space) - photo(1, HEIGHT, WIDTH)
    assert np.abs(error.reshape(6, 2, 8, 2, 3).mean(axis=(1, 3))).max() < 3  # chroma is 2×2


def test_nv12_needs_even_sides(project):
    job = project(residual_net("N, 3, 15, 16"), input_type_train="rgb", input_type_rt="nv12")
    with pytest.raises(QuantlineError, match="even height and width"):
        job.convert()


def test_featuremaps_of_any_rank_and_type_keep_their_interface(project):
    model = build(
        """(float[1, 2, 3, 4, 8] cube, int32[T] ids, bool flag, double[1] gain)
        => (float[1, 2, 3, 4, 8] y) {
            rows = Gather(table, ids)
            mean = ReduceMean<axes = [0]>(rows)
            factor = Cast<to = 1>(gain)
            product = MatMul(cube, w)
            scaled = Mul(product, factor)
            shifted = Add(scaled, mean)
            y = Where(flag, shifted, scaled)
        }""",
        table=normal(32, 8),
        w=weight(8, 8),
    )

    def feed(seed):
        ids = np.random.default_rng(seed).integers(0, 32, 3 + seed % 4, np.int32)
        return {
            "cube": normal(1, 2, 3, 4, 8, seed=seed),
            "ids": ids,
            "flag": np.array(seed % 2 == 0),
            "gain": np.array([1.5]),
        }

    job = project(model, feed)
    job.convert()
    assert list(onnx.load(job.quantized).graph.input) == list(model.graph.input)
    assert job.sqnr() > 30


def test_input_shape_fixes_only_the_axes_that_it_gives(project):
    feed = lambda seed: {"x": normal(1, 3, 8, 8, seed=seed)}  # noqa: E731
    job = project(padded_net("NCHW", size="H, W"), feed, input_shape="?x3x8x?")
    job.convert()
    dims = onnx.load(job.quantized).graph.input[0].type.tensor_type.shape.dim
    assert [d.dim_param or d.dim_value for d in dims] == ["N", 3, 8, "W"]


BAKED_IN = """(float[1, 3, 8, 8] x) => (float[1, 10] y) {
    patches = Conv<strides = [4, 4]>(x, w)
    larger = Resize(patches, , , sizes)
    rows = Reshape(larger, shape)
    tokens = Concat<axis = 1>(token, rows)
    flat = Reshape(tokens, flat_shape)
    y = Gemm<transB = 1>(flat, head)
}"""


def test_input_batch_rewrites_a_model_exported_for_one_sample(project):
    sizes = {"sizes": [1, 8, 4, 4], "shape": [1, 8, 16], "flat_shape": [1, -1]}
    model = build(
        BAKED_IN, w=weight(8, 3, 4, 4), token=normal(1, 1, 16), head=weight(10, 144), **sizes
    )
    job = project(model, input_batch=4)
    report = job.convert().report
    assert (report.verdict, report.samples.total, report.samples.held_out) == ("good", 36, True)
    items = normal(4, 3, 8, 8)
    expected = np.concatenate([run(model, {"x": item[None]})[0] for item in items])
    assert sqnr(expected, run(job.quantized, {"x": items})[0]) > 25
    assert onnx.load(job.quantized).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 4


def test_input_batch_is_refused_where_it_would_mix_samples(project):
    model = build(
        """(float[1, 8] x) => (float[1, 4] y) {
            mean = ReduceMean(x)
            centred = Sub(x, mean)
            y = MatMul(centred, w)
        }""",
        w=weight(8, 4),
    )
    job = project(model, input_batch=2)
    with pytest.raises(QuantlineError, match=r"input_batch: .*Export it with this batch"):
        job.convert()
    job = project(residual_net("2, 3, 16, 16"), input_batch=4)
    with pytest.raises(QuantlineError, match="first axis is 1"):
        job.convert()


@pytest.mark.parametrize("mean", ["128 128 128", "128;"])
def test_a_lone_mean_leaves_the_featuremap_beside_an_image_alone(project, mean):
    model = build(
        "(float[1, 3, 4, 4] x, float[1, 3, 4, 4] f) => (float[1, 3, 4, 4] y) { y = Add(x, f) }"
    )
    feed = lambda seed: {"x": batch(photo(seed, 4, 4), "NCHW"), "f": normal(1, 3, 4, 4, seed=seed)}  # noqa: E731
    job = project(model, feed, input_type_train="bgr;featuremap", mean_value=mean)
    job.convert(until="prepare")
    np.testing.assert_allclose(
        run(job.optimized, feed(0))[0], feed(0)["x"] - 128.0 + feed(0)["f"], atol=1e-4
    )
