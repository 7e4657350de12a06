"""The step-by-step Python API."""

import gc
import sys
import warnings

import numpy as np
import onnx
import pytest

import quantline
from graphs import build, normal, operators, read_types, residual_net, run, sqnr, stored, weight
from quantline import QuantlineError
from quantline.config.compat.forge import parse_target
from quantline.runtime.host import has_cuda

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IMAGES = [normal(3, 16, 16, seed=seed) for seed in range(32)]
NEW = normal(4, 3, 16, 16, seed=99)


class Tensor:
    """As much of a PyTorch tensor as the API may rely on."""

    def __init__(self, array, tracked=True):
        self.array, self.tracked = array, tracked

    def detach(self):
        return Tensor(self.array, tracked=False)

    def __array__(self, dtype=None, copy=None):
        if self.tracked:
            raise RuntimeError("call detach first")
        return self.array


class Dataset:
    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return Tensor(IMAGES[index % len(IMAGES)]), index % 10  # it never raises IndexError


def quantized(tmp_path, dataset=IMAGES, **options):
    model = quantline.from_onnx(residual_net())
    model.calibrate(dataset)
    model.quantize(**{"target": "arm", "effort": "fast"} | options)
    model.save(tmp_path / "int8.onnx")
    return model, tmp_path / "int8.onnx"


def accuracy(path):
    return sqnr(run(residual_net(), {"x": NEW})[0], run(path, {"x": NEW})[0])


def test_the_flow_from_a_model_to_a_loaded_folder(tmp_path):
    model = quantline.from_onnx(residual_net())
    assert (model.operators["Conv"], "BatchNormalization" in model.operators) == (3, False)
    untouched = model.copy()
    model.calibrate(Dataset())
    model.quantize(activation_dtype="uint8", quant_type="static", effort="fast")
    assert model.report.verdict == "good"
    assert ("QuantizeLinear" in model.operators, "QuantizeLinear" in untouched.operators) == (
        True,
        False,
    )
    survivor = model.copy()
    del model
    gc.collect()
    folder = survivor.compile(target="cpu", output_path=tmp_path / "out")
    (y,) = quantline.load(folder).run(NEW)
    assert sqnr(run(residual_net(), {"x": NEW})[0], y) > 25
    with pytest.raises(QuantlineError, match="force"):
        untouched.compile(target="cpu", output_path=folder)
    untouched.compile(target="cpu", output_path=folder, force_overwrite=True)
    assert sqnr(run(residual_net(), {"x": NEW})[0], quantline.load(folder).run(NEW)[0]) > 80
    assert "torch" not in sys.modules


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.stack(IMAGES),
        lambda: (image[None].astype(np.float64) for image in IMAGES),
        lambda: [{"x": image, "label": "cat"} for image in IMAGES],
        lambda: [((image,), 3) for image in IMAGES],
        lambda: [image.tolist() for image in IMAGES],
        lambda: iter(
            [[Tensor(np.stack(IMAGES[n : n + 8])), Tensor(np.arange(8))] for n in (0, 8, 16, 24)]
        ),
        Dataset,
    ],
)
def test_every_kind_of_data_set_gives_the_same_model(tmp_path, make):
    expected = quantized(tmp_path)[1].read_bytes()
    assert quantized(tmp_path, make())[1].read_bytes() == expected


def test_several_inputs_come_as_tuples_or_dicts(tmp_path):
    graph = build(
        """(float[N, 8] a, float[N, 8] b) => (float[N, 4] y) {
            difference = Sub(a, b)
            y = MatMul(difference, w)
        }""",
        w=weight(8, 4),
    )
    pairs = [(normal(8, seed=s), 3 + normal(8, seed=s + 50)) for s in range(20)]
    written = []
    for items in (pairs, [{"b": b, "a": a} for a, b in pairs], [([a, b], 1) for a, b in pairs]):
        model = quantline.from_onnx(graph)
        model.calibrate(items)
        model.quantize(target="arm", effort="fast")
        model.save(tmp_path / "m.onnx")
        written.append((tmp_path / "m.onnx").read_bytes())
    assert len(set(written)) == 1
    feed = {"a": pairs[0][0][None], "b": pairs[0][1][None]}
    assert sqnr(run(graph, feed)[0], run(tmp_path / "m.onnx", feed)[0]) > 30


def test_calibration_can_add_up_and_is_limited(tmp_path):
    model = quantline.from_onnx(residual_net())
    model.calibrate(IMAGES[:10])
    model.calibrate(IMAGES[10:], reset=False, max_samples=5)
    model.quantize(effort="fast")
    assert model.report.samples.total == 15


@pytest.mark.parametrize(
    ("activations", "kernels"), [("int8", None), ("uint8", "uint8"), ("int16", "int8")]
)
def test_types_and_granularity(tmp_path, activations, kernels):
    options = {"activation_dtype": activations, "kernel_dtype": kernels, "per_channel": False}
    model, path = quantized(tmp_path, calib_method="average", **options)
    assert read_types(path)["inner"] == [activations, kernels or "int8", "int32"]
    assert stored(onnx.load(path))["inner_weight_scale"].shape == ()
    assert model.report.config["calibration_parameters"]["calibration_type"] == "average"
    assert accuracy(path) > 25


@pytest.mark.parametrize("quant_type", ["dynamic", "any"])
def test_dynamic_needs_no_calibration_and_says_that_it_is_unverified(tmp_path, quant_type):
    model = quantline.from_onnx(residual_net())
    with pytest.warns(UserWarning, match="is unverified"):
        model.quantize(quant_type=quant_type)
    model.save(tmp_path / "m.onnx")
    assert operators(tmp_path / "m.onnx")["DynamicQuantizeLinear"] == 1
    assert accuracy(tmp_path / "m.onnx") > 25


def test_calls_in_the_wrong_order_say_what_is_missing(tmp_path):
    model = quantline.from_onnx(residual_net())
    for options in ({"quant_type": "static"}, {"target": "tensorrt"}):
        with pytest.raises(QuantlineError, match=r"Call calibrate\(dataset\) first"):
            model.quantize(**options)
    model.calibrate(IMAGES)
    with pytest.warns(UserWarning, match="calibrated but not quantized"):
        model.compile("cpu", output_path=tmp_path / "float")
    model.quantize(effort="fast")
    for step in (model.quantize, lambda: model.calibrate(IMAGES)):
        with pytest.raises(QuantlineError, match="quantized already"):
            step()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda m: m.calibrate([]), "is empty"),
        (lambda m: m.calibrate("samples"), "use quantline.convert"),
        (lambda m: m.calibrate(3), "neither iterable nor indexable"),
        (
            lambda m: m.calibrate([IMAGES[0], np.zeros((16, 16, 3))]),
            "Item 1 is 16x16x3, but 'x' takes",
        ),
        (lambda m: m.calibrate([{"image": IMAGES[0]}]), "Item 0 has no 'x'"),
        (lambda m: m.calibrate([IMAGES[0] * np.nan]), "NaN"),
        (lambda m: m.quantize(quant_type="both"), "Use static, dynamic or any"),
        (lambda m: m.quantize(activation_dtype="int7"), "activation_dtype"),
        (lambda m: m.quantize(efort="fast"), "Did you mean effort"),
        (lambda m: m.compile("cpu", encrypt_password="secret"), "cannot be encrypted"),
        (lambda m: quantline.from_onnx(b"bytes"), "ModelProto or a path"),
    ],
)
def test_bad_input_names_the_cause_and_changes_nothing(action, message):
    model = quantline.from_onnx(residual_net())
    before = model.operators
    with pytest.raises(QuantlineError, match=message):
        action(model)
    assert model.operators == before


def test_the_source_file_is_never_replaced(tmp_path):
    onnx.save(residual_net(), tmp_path / "m.onnx")
    with pytest.raises(QuantlineError, match="the model's source"):
        quantline.from_onnx(tmp_path / "m.onnx").save(tmp_path / "m.onnx")


def test_forge_options_without_effect_say_so(tmp_path):
    with pytest.warns(UserWarning, match="set_float16: no effect"):
        quantline.from_onnx(residual_net()).compile(
            "cpu", output_path=tmp_path / "o", set_float16=True
        )


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("cuda -arch=sm_86", ("cuda", "sm_86", [])),
        ('{"kind": "llvm", "mtriple": "aarch64-linux-gnu"}', ("llvm", "aarch64", [])),
        ({"kind": "cuda", "libs": ["cudnn"]}, ("cuda", None, ["No effect in the target: libs."])),
    ],
)
def test_forge_targets(target, expected):
    assert parse_target(target) == expected


def test_calibrating_on_cuda_runs_there_or_says_that_it_fell_back():
    model = quantline.from_onnx(residual_net())
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.calibrate(IMAGES, use_cuda=True)
    assert any("fell back to the CPU" in str(w.message) for w in caught) is not has_cuda()
    model.quantize(effort="fast")
    assert model.report.verdict == "good"


@pytest.mark.parametrize(
    "key", ["input_name", "Input_Name", "cal_data_dir", "onnx_model", "src_dir"]
)
def test_keys_cannot_replace_the_model_or_reorder_its_samples(tmp_path, key):
    with pytest.raises(QuantlineError, match=f"does not take {key}"):
        quantized(tmp_path, **{key: "x"})


def test_keys_that_need_a_working_folder_say_that_they_have_no_effect(tmp_path):
    keys = {"debug_mode": "dump_calibration_data", "log_level": "debug", "working_dir": tmp_path}
    with pytest.warns(UserWarning) as caught:
        quantized(tmp_path, **keys)
    ignored = [str(w.message).split(": ")[1] for w in caught if "no effect" in str(w.message)]
    assert sorted(ignored) == sorted(keys)


def test_compiling_never_replaces_the_source(tmp_path):
    folder = quantline.from_onnx(residual_net()).compile("cpu", None, tmp_path / "out")
    before = (folder / "model.onnx").read_bytes()
    model = quantline.from_onnx(folder / "model.onnx")
    with pytest.raises(QuantlineError, match="would replace"):
        model.compile("cpu", output_path=folder, force_overwrite=True)
    assert (folder / "model.onnx").read_bytes() == before
