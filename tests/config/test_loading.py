from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantline import QuantlineError
from quantline.config.load import load_config
from quantline.config.values import parse_numbers, parse_shape

EXAMPLE = Path(__file__).parents[2] / "configs" / "resnet.yaml"
LEAST = "onnx_model: m.onnx\ncal_data_dir: data\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, *overrides):
        path = tmp_path / "job" / "c.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path, overrides)

    return load


def problems(load, *arguments):
    with pytest.raises(QuantlineError) as caught:
        load(*arguments)
    return str(caught.value).splitlines()


def test_the_sectioned_example():
    config, warnings = load_config(EXAMPLE)
    assert warnings == []
    assert config.model_parameters.onnx_model == EXAMPLE.parents[1] / "samples/resnet/resnet18.onnx"
    assert config.input_parameters.input_shape == ((1, 3, 224, 224),)
    assert config.input_parameters.mean_value == ((103.53, 116.28, 123.675),)
    steps = config.preprocess_parameters.transformers
    assert (steps[0].name, steps[0].parameters) == ("ShortSideResize", {"short_size": 256})
    assert [step.name for step in steps[2:]] == ["HWC2CHW", "RGB2BGR", "Scale"]


def test_flat_keys_mean_the_same_as_sectioned_ones(load):
    flat, _ = load(LEAST + "layout: nhwc")
    sectioned, _ = load(
        "model_parameters: {onnx_model: m.onnx}\n"
        "input_parameters: {input_layout_train: NHWC}\n"
        "calibration_parameters: {cal_data_dir: data}"
    )
    assert flat.model_dump() == sectioned.model_dump()


def test_the_resolved_config_loads_again(load):
    config, _ = load_config(EXAMPLE)
    assert load(config.model_dump_json())[0].model_dump() == config.model_dump()


def test_all_problems_come_at_once_with_file_line_key_and_remedy(load):
    found = problems(
        load,
        """model_parameters:
  onnx_model: m.onnx
  workin_dir: out
input_parameters:
  input_shape: 1x3xbig
  input_type_train: rbg
  norm_type: data_mean
  preprocess_on: maybe
transformers:
  - CenterCorp: {crop_size: 4}
  - Scale
""",
    )
    expected = [
        ("job/c.yaml:3: workin_dir:", "Did you mean working_dir?"),
        ("job/c.yaml:5: input_shape:", "as in 1x3x224x224"),
        ("job/c.yaml:6: input_type_train:", "Use one of: rgb, bgr"),
        ("job/c.yaml:7: norm_type:", "needs mean_value"),
        ("job/c.yaml:8: preprocess_on:", "belongs in calibration_parameters"),
        ("job/c.yaml:8: preprocess_on:", "true or false"),
        ("job/c.yaml:9: transformers: item 1", "Did you mean CenterCrop?"),
        ("job/c.yaml:9: transformers: item 2", "scale_value is missing"),
        ("job/c.yaml: cal_data_dir:", "Add the folder"),
    ]
    assert len(found) == len(expected)
    for line, (place, remedy) in zip(found, expected, strict=True):
        assert line.startswith(place)
        assert remedy in line


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("scale_value: 1e-3", "scale_value", ((0.001,),)),
        ("mean_value: [1, '2', 3]", "mean_value", ((1, 2, 3),)),
        ("mean_value: 1, 2, 3; ; 4;", "mean_value", ((1, 2, 3), None, (4,))),
        ("input_shape: 1X8; 1x2x3;", "input_shape", ((1, 8), (1, 2, 3))),
        ("input_shape: [[1, 8], 1x2]", "input_shape", ((1, 8), (1, 2))),
        ("input_shape: ''", "input_shape", ()),
        ("input_name: 007; ON", "input_name", ("007", "ON")),
    ],
)
def test_values_as_people_type_them(load, line, key, value):
    assert getattr(load(LEAST + line)[0].input_parameters, key) == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "gbk", "utf-16"])
def test_files_as_windows_saves_them(load, tmp_path, encoding):
    text = "# 模型\r\nonnx_model: ..\\nets\\m.onnx\r\ncal_data_dir: data\r\n"
    config, _ = load(text.encode(encoding))
    assert config.model_parameters.onnx_model == tmp_path / "nets" / "m.onnx"


def test_a_repeated_key_must_agree(load):
    assert load(LEAST + "onnx_model: m.onnx")[1] == []
    (problem,) = problems(load, LEAST + "onnx_model: other.onnx")
    assert "c.yaml:3" in problem
    assert "c.yaml:1" in problem


def test_overrides_replace_and_unset(load):
    config, _ = load(
        LEAST + "input_shape: 1x4\nmean_value: 3",
        "input_parameters.input_shape=2x4",
        "mean_value=",
        "exclude=[a, b]",
    )
    assert config.input_parameters.input_shape == ((2, 4),)
    assert config.input_parameters.mean_value == ()
    assert config.quantization_parameters.exclude == ("a", "b")
    assert problems(load, LEAST, "layout=round")[0].startswith("--set: input_layout_train")


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("norm_type: no_preprocess\nscale_value: 2", "c.yaml:4: scale_value: no effect"),
        ("max_percentile: 0.99", "max_percentile: no effect"),
        ("transformers: [RGB2BGR]\npreprocess_on: true\ninput_type_train: rgb", "make bgr samples"),
        ("transformers: [HWC2CHW]", "transformers: no effect"),
        ("compiler_parameters: {compile_mode: latency, jobs: 8}", "compiler: compile_mode, jobs"),
    ],
)
def test_keys_without_effect_say_so(load, lines, reason):
    (warning,) = load(LEAST + lines)[1]
    assert reason in warning


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LEAST + "exclude: [a\ntarget: cpu", "c.yaml:4: not valid YAML"),
        ("", "holds no `key: value`"),
        (b"\x08\x00\xff\xff", "not text"),
        (BOMB, "nested aliases"),
        ("a: &a [*a]", "nested without end"),
        ("#" * 2**21, "over 1 MB"),
        (LEAST + "caffe_model: net.caffemodel", "Export the model to ONNX"),
        (LEAST + "scale_value: 2\nstd_value: 2", "Keep one"),
        (LEAST + "preprocess_on: true", "transformers or input_type_train"),
        (LEAST + "input_type_train: gray\ninput_type_rt: rgb", "cannot run on rgb"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_refusals_name_the_cause(load, text, cause):
    assert cause in problems(load, text)[0]


@given(st.lists(st.integers(1, 9999), min_size=1, max_size=6), st.sampled_from(["x", " X ", ","]))
def test_shapes_round_trip(sizes, separator):
    assert parse_shape(separator.join(map(str, sizes))) == tuple(sizes)


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4),
    st.sampled_from([" ", ",", " ,  "]),
)
def test_numbers_round_trip(numbers, separator):
    assert parse_numbers(separator.join(map(repr, numbers))) == tuple(numbers)
