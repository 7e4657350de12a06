"""Configs as people save them are read as the clean one, and hostile ones are refused briefly."""

import random

import pytest

from graphs import build
from projects import cli
from quantline import QuantlineError
from quantline.config.load import load_config
from quantline.config.values import parse_numbers

WORDS = {
    "cp1252": ["Résultats", "año", "Größe", "avaliação", "Éléphant", "Ångström", "modèle"],
    "gbk": ["结果", "输出", "模型v2", "测试集", "int8量化"],
}
PADDING = "# A comment of the usual kind, which says what the next key is for.\n"


def loaded(folder, content):
    (folder / "c.yaml").unlink(missing_ok=True)  # some file systems flush an overwritten file
    (folder / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(folder / "c.yaml")


def test_any_way_of_saving_gives_the_same_config(tmp_path):
    for seed in range(80):
        draw = random.Random(seed)
        legacy = draw.choice(list(WORDS))
        word, encoding = (
            draw.choice(WORDS[legacy]),
            draw.choice([legacy, "utf-8-sig", "utf-16", "utf-8"]),
        )
        case = draw.choice([str.lower, str.upper, str.title])
        keys = {
            "onnx_model": "m.onnx",
            "cal_data_dir": draw.choice(["data/a", "data\\a", "'./data/a/'"]),
            "working_dir": word,
            "input_type_train": case("bgr"),
            "input_shape": draw.choice(["x", ",", " ", "X", ", "]).join(["1", "3", "8", "8"]),
            "mean_value": draw.choice([" ", ",", ", ", "  "]).join(["104", "117", "123"]),
            "scale_value": draw.choice(["0.017", "1.7e-2", "[.017]", '"0.017"']),
        }
        space = draw.choice([" ", "  ", *["\xa0"] * (encoding != "gbk")])
        lines = [f"{case(key)}:{space}{value}\n" for key, value in keys.items()]
        lines += ["\n", "  \n", PADDING * draw.choice([0, 1, 60])]
        text = "".join(draw.sample(lines, len(lines))).replace(
            "\n", draw.choice(["\n", "\r\n", "\r"])
        )
        config, warnings = loaded(tmp_path, text.encode(encoding))
        expected = {
            "cal_data_dir": (tmp_path / "data/a",),
            "working_dir": tmp_path / word,
            "input_type_train": ("bgr",),
            "input_shape": ((1, 3, 8, 8),),
            "mean_value": ((104, 117, 123),),
            "scale_value": ((0.017,),),
        }
        assert {key: config.value(key) for key in expected} == expected, text
        assert [legacy in warning.lower() for warning in warnings] == [True] * (encoding == legacy)


@pytest.mark.parametrize(
    ("line", "mended"),
    [
        ("scale_value: 0,017", "0.017"),
        ("scale_value: [0,017]", "0.017"),
        ("scale_value: 0,5", "0.5"),
        ("mean_value: 123,675 116,28 103,53", "123.675 116.28 103.53"),
        ("min_agreement: 99,5", "99.5"),
    ],
)
def test_a_decimal_comma_is_named(tmp_path, line, mended):
    start = "onnx_model: m.onnx\ncal_data_dir: data\n"
    with pytest.raises(QuantlineError, match=f"decimal comma. Write a point, as in {mended}"):
        loaded(tmp_path, start + line)
    loaded(tmp_path, f"{start}{line.split()[0]} {mended}")


def test_two_numbers_are_two_channels_only_where_the_model_has_two(project):
    def job(channels):
        shape = f"float[1, {channels}, 4, 4]"
        model = build(f"({shape} x) => ({shape} y) {{ y = Relu(x) }}")
        return project(model, count=2, mean_value="1,5")

    assert cli("check", job(2).config).exit_code == 0
    assert "as in 1.5" in " ".join(cli("check", job(3).config).output.split())


def test_commas_between_numbers_stay_separators():
    for text in ("0,0", "0,0,0", "1,0,2", "0.5,0.25", "0, 5", "(10,20,30)", "0.017,0.017,0.017"):
        assert parse_numbers(text) == tuple(map(float, text.strip("()").split(",")))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"a: &a {'x' * 50_000}\neffort: [{'*a,' * 50}]", "over 100,000 values or 2,000,000 char"),
        (f"effort: {'x ' * 20_000}", "is not supported. Use one of: fast"),
        (f"working_dir: {'x' * 20_000}", "is not a path"),
        ("".join(f"key{n}: 1\n" for n in range(1000)), "c.yaml: and 980 more problem"),
    ],
    ids=["aliases", "value", "path", "keys"],
)
def test_a_huge_config_gets_a_short_error(tmp_path, content, cause):
    with pytest.raises(QuantlineError, match=cause) as caught:
        loaded(tmp_path, f"onnx_model: m.onnx\ncal_data_dir: data\n{content}")
    assert len(str(caught.value)) < 3000


@pytest.mark.parametrize(
    ("key", "value"), [("std_value", "58,395"), ("std_value", [58, 395]), ("scale_value", "1,5")]
)
def test_a_decimal_comma_is_named_as_it_was_written(project, key, value):
    model = build("(float[1, 3, 4, 4] x) => (float[1, 3, 4, 4] y) { y = Relu(x) }")
    job, mended = project(model, count=2, **{key: value}), "58.395" if key == "std_value" else "1.5"
    printed = " ".join(cli("check", job.config).output.split())
    assert f"decimal comma. Write a point, as in {mended}." in printed
    job.configure(**{key: mended})
    assert cli("check", job.config).exit_code == 0
