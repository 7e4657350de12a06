"""The example configs and the editor schema."""

import json
import re
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
import yaml

from graphs import build, normal, residual_net, run, weight
from projects import cli, write_photos
from quantline import convert
from quantline.config.load import load_config
from quantline.config.schema import SECTION_OF

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "configs").glob("*.yaml"))
WORDS = r"\b(bgr|rgb|nv12|NCHW|NHWC|cpu|opencv|skimage|uint8|true|false|bayes-e|bt601_video)$"


def without_comments(text):
    return re.sub(r" *#.*", "", text)


SAVED_AS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "GBK comments": lambda text: text.replace("# ", "# 校准数据 ").encode("gbk"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "backslashes": lambda text: text.replace("/", "\\").encode(),
    "other letter case": lambda text: re.sub(
        rf"(?m){WORDS}|(?<=\d)x(?=\d)|^ *\w+:", lambda m: m[0].swapcase(), without_comments(text)
    ).encode(),
    "quoted numbers": lambda text: re.sub(
        r"(?m)(?<=: )\d[\d. x]*(?=$|[,}])", lambda m: f"'{m[0]}'", without_comments(text)
    ).encode(),
    "dumped again": lambda text: yaml.safe_dump(yaml.safe_load(text), default_style='"').encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_examples_survive_being_saved_otherwise(example, form, tmp_path):
    original, saved = shutil.copy(example, tmp_path), tmp_path / "saved.yaml"
    saved.write_bytes(SAVED_AS[form](example.read_text()))
    (expected, warnings), (actual, _) = load_config(Path(original)), load_config(saved)
    assert warnings == []
    assert actual.model_dump() == expected.model_dump()


def test_the_linked_schema_is_current_and_tells_right_from_wrong():
    schema = json.loads(cli("schema").output)
    assert schema == json.loads((ROOT / "configs" / "schema.json").read_text())
    validator = jsonschema.Draft7Validator(schema)
    validator.check_schema(schema)
    for example in EXAMPLES:
        assert example.read_text().startswith("# yaml-language-server: $schema=schema.json\n")
        validator.validate(yaml.safe_load(example.read_text()))
    assert validator.is_valid({"layout": "nchw", "compiler_parameters": {"jobs": 8}})
    for wrong in (
        {"onx_model": "m"},
        {"model_parameters": {"cal_data_dir": "d"}},
        {"transformers": 3},
    ):
        assert not validator.is_valid(wrong)
    assert all(schema["definitions"][key]["description"] for key in SECTION_OF)


VENDOR_FILE = """
model_parameters:
  onnx_model: './model.onnx'
  caffe_model: ''
  prototxt: ''
  march: "bayes-e"
  layer_out_dump: False
  log_level: 'debug'
  working_dir: 'model_output'
  output_model_file_prefix: 'model'
  output_nodes: ''
  remove_node_type: ""
  node_info: {
    "last": {
      ON: BPU, 'InputType': 'int16', 'OutputType': 'int16'
    }
  }
input_parameters:
  input_name: ""
  input_type_rt: 'nv12'
  input_layout_rt: ''
  input_type_train: 'rgb'
  input_layout_train: 'NCHW'
  input_shape: ''
  input_batch: 1
  input_space_and_range: 'regular'
  norm_type: 'data_scale'
  mean_value: ''
  scale_value: 3.921568627451e-3
  separate_batch: False
calibration_parameters:
  cal_data_dir: './calibration_data_rgb_f32'
  cal_data_type: 'float32'
  preprocess_on: False
  calibration_type: 'max'
  max_percentile: 0.9999
  per_channel: False
  run_on_cpu: ''
  optimization: {}
compiler_parameters:
  compile_mode: 'latency'
  debug: False
  core_num: 1
  optimize_level: 'O3'
  input_source: {"x": "pyramid"}
custom_op:
  custom_op_method: register
  op_register_files: ''
"""


def test_a_file_in_the_vendors_style_converts_unchanged(tmp_path):
    onnx.save(residual_net("1, 3, 16, 16"), tmp_path / "model.onnx")
    (folder := tmp_path / "calibration_data_rgb_f32").mkdir()
    for seed in range(30):
        (np.float32(128) + 30 * normal(3, 16, 16, seed=seed)).tofile(folder / f"{seed}.rgb")
    (tmp_path / "c.yaml").write_text(VENDOR_FILE)
    result = convert(tmp_path / "c.yaml")
    assert (result.verdict, result.report.target) == ("good", "bpu")
    (warning,) = result.warnings
    assert "compile_mode, debug, core_num, optimize_level, input_source" in warning
    assert run(result.model_path, {"x": np.zeros((1, 24, 16), np.uint8)})[0].shape == (1, 10)
    (tmp_path / "again.yaml").write_text(json.dumps(result.report.config))
    assert load_config(tmp_path / "again.yaml")[0].model_dump(mode="json") == result.report.config


def test_the_detector_example_letterboxes(tmp_path):
    model = build(
        """(float[1, 3, H, W] images) => (float[1, 8, h, w] y) {
            y = Conv<strides = [32, 32]>(images, w)
        }""",
        w=weight(8, 3, 3, 3),
    )
    onnx.save(model, tmp_path / "detector.onnx")
    write_photos(tmp_path / "photos", 3)
    config = shutil.copy(ROOT / "configs" / "detector.yaml", tmp_path)
    overrides = ["effort=fast", "debug_mode=dump_calibration_data", "min_agreement="]
    assert convert(config, overrides=overrides).ok
    fed = np.load(next(tmp_path.glob("model_output/detector_calibration_data/images/0_*.npy")))
    assert fed.shape == (1, 640, 640, 3)
    assert (fed[0, :80] == 114).all() and (fed[0, 560:] == 114).all()  # 24x32 becomes 480x640
    assert fed[0, 80:560, :, 0].max() < 120 < fed[0, 80:560, :, 2].max()  # blue comes first
