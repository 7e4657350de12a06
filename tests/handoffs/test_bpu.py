"""The folder for Horizon's compiler, which takes a float model, samples and a config."""

import numpy as np
import onnx
import pytest
import yaml

import quantline
from graphs import build, normal, operators, residual_net, run, sqnr, weight
from projects import cli, photo

MEAN, SCALE = np.float32([120, 110, 100]), np.float32([0.02, 0.03, 0.01])
IMAGES = {"input_type_train": "rgb", "input_type_rt": "nv12", "mean_value": "120 110 100"}
IMAGES |= {"scale_value": "0.02 0.03 0.01", "cal_data_normalized": False}


def pixels(seed):
    return {"x": np.float32(photo(seed, 16, 16).transpose(2, 0, 1)[None])}


def handed_over(job):
    folder = job.output / "compiled"
    sections = yaml.safe_load((folder / "config.yaml").read_text())
    return folder, {key: value for keys in sections.values() for key, value in keys.items()}


@pytest.mark.parametrize(
    ("march", "opset", "ir_version"), [("bernoulli2", 11, 6), ("bayes-e", 11, 6), ("nash-e", 17, 8)]
)
def test_the_folder_has_the_float_model_its_samples_and_a_config(bpu, march, opset, ir_version):
    job = bpu(feed=pixels, count=5, march=march, optimize_level="O1", **IMAGES)
    assert "forecast" in job.convert().report.target_note
    folder, keys = handed_over(job)
    model = onnx.load(folder / keys["onnx_model"])
    assert (model.opset_import[0].version, model.ir_version) == (opset, ir_version)
    assert not {"QuantizeLinear", "BatchNormalization", "Cast"} & set(operators(model))
    trained = [(pixels(n)["x"] - MEAN[:, None, None]) * SCALE[:, None, None] for n in range(5)]
    assert sqnr(run(job.model, {"x": trained[0]}), run(model, {"x": trained[0]})) > 100

    files = list((folder / keys["cal_data_dir"]).iterdir())
    if march == "nash-e":
        found, expected = list(map(np.load, files)), trained
    else:
        found = [np.fromfile(path, keys["cal_data_type"]) for path in files]
        expected = [pixels(seed)["x"] for seed in range(5)]
    assert sorted(a.tobytes() for a in found) == sorted(a.tobytes() for a in expected)
    wanted = {"march": march, "input_shape": "1x3x16x16", "norm_type": "data_mean_and_scale"}
    wanted |= {"input_type_rt": "nv12", "mean_value": "120 110 100", "optimize_level": "O1"}
    assert {key: keys[key] for key in wanted} == wanted
    assert quantline.convert(folder / "config.yaml", overrides=["effort=fast"]).verdict == "good"


def test_the_config_carries_the_range_method_and_each_nodes_place_and_type(bpu):
    job = bpu(calibration_type="percentile", max_percentile=0.9999, run_on_cpu="last")
    job.configure(node_info={"inner": {"InputType0": "int16"}})
    job.convert()
    _, keys = handed_over(job)
    assert (keys["calibration_type"], keys["max_percentile"]) == ("max", 0.9999)
    assert keys["node_info"]["last"] == {"ON": "CPU"}
    assert keys["node_info"]["inner"] == {"ON": "BPU", "InputType0": "int16"}
    job.convert(overrides=["march=nash-m"])
    by_node = handed_over(job)[1]["quant_config"]["node_config"]
    assert (by_node["last"], by_node["inner"]) == ({"qtype": "float32"}, {"input0": "int16"})
    job.convert(overrides=["march=bernoulli2", "node_info=null"])
    assert handed_over(job)[1]["run_on_cpu"] == "last"


def test_the_16_bits_that_the_search_chose_reach_the_config(bpu):
    job = bpu(effort="default", min_sqnr_db=45)
    job.convert()
    wide = {name for name, precision in job.precisions().items() if precision == "int16"}
    info = handed_over(job)[1]["node_info"]
    told = {name for name in info if any(key.startswith("InputType") for key in info[name])}
    assert told and told == wide - {"act", "act2"}  # those are fused


def test_each_part_of_a_node_that_opset_11_lacks_goes_to_the_cpu(bpu):
    model = build(
        """(float[1, 4, 8] x) => (float[1, 4, 8] y) {
            first = MatMul(x, w) norm = LayerNormalization(first, gamma) y = MatMul(norm, w)
        }""",
        w=weight(8, 8),
        gamma=normal(8),
    )
    job = bpu(model, run_on_cpu="norm")
    job.convert()
    folder, keys = handed_over(job)
    parts = {n.name for n in onnx.load(folder / "model.onnx").graph.node if n.op_type != "MatMul"}
    assert len(parts) > 5 and set(keys["node_info"]) == parts


def test_a_model_that_the_chips_opset_cannot_hold_is_told(bpu):
    model = build(
        "(float[8, 8] x) => (float[8, 8] y) { kept = Trilu(x) y = MatMul(kept, w) }", w=weight(8, 8)
    )
    report = bpu(model).convert().report
    assert report.verdict == "degraded" and "kept (Trilu)" in report.violations[0]


def test_a_rerun_replaces_our_samples_and_keeps_the_users_files(bpu):
    job = bpu(count=6)
    job.convert()
    samples = job.output / "compiled" / "calibration_0"
    (samples / "mine.txt").write_text("kept")
    (job.folder / "x" / "5.npy").unlink()
    job.convert()
    assert sorted(p.suffix for p in samples.iterdir()) == [".bin"] * 5 + [".txt"]


@pytest.mark.parametrize(
    "value", ["inner:int16", {"inner": "int16"}, {"inner": {"OutputType": "int16"}}]
)
def test_set_node_data_type_gives_a_result_16_bits(bpu, value):
    job = bpu(residual_net(), set_node_data_type=value)
    assert cli("convert", job.config).exit_code == 0
    assert job.read("plan")["tensors"]["inner"]["dtype"] == "int16"
