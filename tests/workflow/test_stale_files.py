"""After any edits and commands, the working folder holds what a run from nothing makes."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphs import build, normal, weight
from projects import cli, snapshot, write_photos, zipped
from quantline.config.plugins import forget_modules, load_object, source_digest
from quantline.data.archive import Archives
from quantline.files import without_outputs
from quantline.runtime.compilers import onnxruntime
from quantline.workflow.builds import remove_builds
from quantline.workflow.files import OutputFiles

# For a longer run: QUANTLINE_STALE_SEEDS=40 pytest tests/workflow/test_stale_files.py -k any_seq
SEEDS = range(int(os.environ.get("QUANTLINE_STALE_SEEDS", 1)))
TIMINGS = ("latency", "stages", "speedup", "latency_ms", "float_latency_ms", "is_target")


def tiny(seed=0):
    body = "c = Conv(x, k) f = Flatten(c) y = MatMul(f, w)"
    text = f"(float[1, 3, 4, 4] x) => (float[1, 6] y) {{ {body} }}"
    return build(text, k=weight(4, 3, 3, 3, seed=seed), w=weight(16, 6))


@pytest.fixture
def job(project, monkeypatch):
    job = project(tiny(), count=4, target="arm", input_type_train="featuremap")
    monkeypatch.chdir(job.folder)
    return job


def run(job, *arguments):
    result = cli(arguments[0], job.config, *arguments[1:])
    assert result.exit_code in (0, 3), result.output
    return result.output


def untimed(value):
    if isinstance(value, dict):
        return {key: untimed(item) for key, item in value.items() if key not in TIMINGS}
    return list(map(untimed, value)) if isinstance(value, list) else value


def contents(folder):
    """Every output. A page holds timings, so it counts through the JSON file beside it."""
    found = {}
    for path, content in snapshot(folder).items():
        if ".stages" not in path.parts:
            if path.suffix in (".json", ".html"):
                content = untimed(json.loads(path.with_suffix(".json").read_bytes()))
            elif path.suffix == ".npz":  # a zip holds dates
                content = {name: array.tobytes() for name, array in np.load(path).items()}
            found[path.relative_to(folder).as_posix()] = content
    return found


def from_nothing(job, *commands):
    """What each command in turn leaves in a new working folder of the same name."""
    kept = job.output.rename(job.folder / "kept") if job.output.exists() else None
    found = [run(job, *command) and contents(job.output) for command in commands]
    shutil.rmtree(job.output, ignore_errors=True)
    if kept:
        kept.rename(job.output)
    return found


def new_weights(job, draw):
    onnx.save(tiny(draw.randrange(1, 99)), job.model_path)


def new_sample(job, draw):
    path = draw.choice(sorted((job.folder / "x").iterdir()))
    np.save(path, normal(1, 3, 4, 4, seed=draw.randrange(100, 999)))


def new_names(job, draw):
    for path in list((job.folder / "x").iterdir()):
        path.rename(path.with_stem(f"{draw.randrange(10**6)}"))


def new_labels(job, draw):
    lines = [f"{n}.npy {draw.randrange(6)}\n" for n in range(4)]
    (job.folder / "labels.txt").write_text("".join(lines))


def toggled(key, value):
    return lambda job, _: job.configure(**{key: None if job.keys.get(key) else value})


EDITS = [
    *(new_weights, new_sample, new_names, new_labels),
    toggled("debug_mode", "dump_calibration_data"),
    toggled("exclude", "c"),
    toggled("scale_value", 0.5),
    toggled("output_dtype", "int8"),
    toggled("min_cosine", 0.5),
]
COMMANDS = [
    *(["convert", "--until", stage] for stage in ("preprocess", "prepare", "calibrate", "verify")),
    *(["convert"], ["convert"], ["evaluate"], ["evaluate", "--float"], ["infer", "held/0.npy"]),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_sequence_of_edits_and_commands_leaves_what_a_run_from_nothing_makes(job, seed):
    draw = random.Random(seed)
    (job.folder / "held").mkdir()
    for number in range(4):
        np.save(job.folder / "held" / f"{number}.npy", normal(1, 3, 4, 4, seed=number + 50))
    new_labels(job, draw)
    job.configure(data_dir="held", labels="labels.txt", metric="top1")
    run(job, "convert")
    for _ in range(5):
        for edit in draw.sample(EDITS, draw.choice([0, 1, 1, 1, 2])):
            edit(job, draw)
        run(job, *(command := draw.choice(COMMANDS)))
        found = contents(job.output)
        others = [["convert"], ["evaluate"], ["evaluate", "--float"]]
        needed, *allowed = from_nothing(
            job, command, *others[: 3 if "model_evaluation.json" in found else 1]
        )
        assert {name: found.get(name) for name in needed} == needed, command
        for name, content in found.items():
            assert content in [made.get(name) for made in allowed], (command, name)


def test_evaluate_keeps_what_is_current_and_removes_only_our_own_stale_files(job):
    job.configure(data_dir="x")
    run(job, "convert")
    for name in ("compiled/notes.txt", "model_notes.json"):
        (job.output / name).write_text("{}")
    before = contents(job.output)
    run(job, "evaluate")
    run(job, "infer", "x/0.npy")
    assert contents(job.output).items() > before.items()
    new_weights(job, random.Random(0))
    assert "as made from other inputs or settings: compiled." in run(job, "evaluate")
    assert [path.name for path in (job.output / "compiled").iterdir()] == ["notes.txt"]
    assert (job.output / "model_notes.json").exists()


def test_a_failure_removes_what_the_old_model_made_but_a_mistyped_key_costs_nothing(
    job, monkeypatch
):
    run(job, "convert")
    before = contents(job.output)
    monkeypatch.setattr("quantline.workflow.runner.calibrate", lambda *_: open("absent"))  # noqa: PTH123, SIM115
    assert "Cannot use absent" in cli("convert", job.config, "--set", "exclude=c").stderr
    assert contents(job.output) == before
    new_weights(job, random.Random(0))
    assert cli("convert", job.config).exit_code == 2
    assert {name.partition("_float")[0] for name in contents(job.output)} == {
        "model_original",
        "model_optimized",
    }


def test_a_dump_holds_the_present_samples_and_the_users_files(job):
    job.configure(debug_mode="dump_calibration_data")
    run(job, "convert", "--until", "calibrate")
    folder = job.output / "model_calibration_data" / "x"
    np.save(folder / "photo_20240101.npy", normal(1, 3, 4, 4, seed=9))
    for number in range(4):
        np.save(job.folder / "x" / f"{number}.npy", normal(1, 3, 4, 4, seed=number + 20))
    run(job, "convert", "--until", "calibrate")
    wanted = {normal(1, 3, 4, 4, seed=seed).tobytes() for seed in (9, 20, 21, 22, 23)}
    assert sorted(np.load(path).tobytes() for path in folder.iterdir()) == sorted(wanted)
    replay = ("convert", job.config, "--until", "calibrate", "--set", f"cal_data_dir={folder}")
    assert "An output would replace" in cli(*replay).stderr
    assert cli(*replay, "--set", "debug_mode=").exit_code == 0
    assert len(list(folder.iterdir())) == 5


def test_the_report_has_the_samples_new_names(job):
    job.keys.pop("input_type_train")
    job.configure(
        input_type_train="rgb", preprocess_on=True, cal_data_dir="photos", scale_value=0.01
    )
    write_photos(job.folder / "photos", 3)
    run(job, "convert")
    for path in list((job.folder / "photos").iterdir()):
        path.rename(path.with_stem(f"new{path.stem}"))
    run(job, "convert")
    names = {picture["sample"] for picture in job.read("report")["thumbnails"]}
    assert names == {"new0.png", "new1.png", "new2.png"}


def test_tuning_records_outlive_their_build(job, monkeypatch):
    run(job, "convert")
    manifest = json.loads((job.output / "compiled" / "manifest.json").read_text())
    manifest["files"]["tuning.json"] = ""
    (job.output / "compiled" / "manifest.json").write_text(json.dumps(manifest))
    (job.output / "compiled" / "tuning.json").write_text("records")
    remove_builds(OutputFiles.under(job.output, "model"))
    assert not (job.output / "compiled").exists()
    seen, real = [], onnxruntime.build

    def build_and_look(model, recipe, folder):
        seen.append((recipe.earlier_build / "tuning.json").read_text())
        return real(model, recipe, folder)

    monkeypatch.setattr(onnxruntime, "build", build_and_look)
    run(job, "convert")
    assert seen == ["records"]


def test_a_replayed_plan_is_never_replaced(job):
    command = ("quantize", "model.onnx", "-c", "x", "-o", "q.onnx", "--target", "arm")
    assert cli(*command, "--effort", "fast").exit_code == 0
    plan = job.folder / "q_plan.json"
    plan.write_text(mine := json.dumps(json.loads(plan.read_text())))
    assert cli(*command, "--set", "plan=q_plan.json").exit_code == 0
    assert plan.read_text() == mine


@pytest.mark.parametrize("key", ["labels", "vocabulary", "tokenizer", "plan"])
def test_an_input_with_an_outputs_name_is_refused(job, key):
    job.output.mkdir()
    (job.output / "model_report.json").write_text("{}")
    job.configure(
        data_dir="x", metric="tokens", effort=None, **{key: "model_output/model_report.json"}
    )
    assert "An output would replace model_output" in cli("convert", job.config).stderr


@pytest.mark.parametrize("helper", ["FACTOR = {}", "FACTOR = int(open('factor.txt').read())"])
def test_an_edit_of_what_a_transformer_imports_or_reads_gives_new_samples(job, helper):
    (job.folder / "steps.py").write_text(
        "from quantline.transformers import Transformer\nfrom parts.numbers import FACTOR\n"
        "class Own(Transformer):\n"
        "    def run_transform(self, data): return data[:4, :4].transpose(2, 0, 1) * FACTOR\n"
    )
    write_photos(job.folder / "photos", 2)
    job.configure(src_dir="photos", cal_data_dir="made", transformers=["steps:Own"])
    (job.folder / "parts").mkdir()
    peaks = []
    for factor in (1, 2):
        (job.folder / "parts" / "numbers.py").write_text(helper.format(factor))
        (job.folder / "factor.txt").write_text(str(factor))
        run(job, "preprocess")
        peaks.append(np.fromfile(job.folder / "made" / "0000_0.bin", np.float32).max())
    assert peaks[1] == 2 * peaks[0] > 0
    assert ("cached" in run(job, "preprocess")) == ("open" not in helper)


@pytest.mark.parametrize(
    ("line", "is_hashed"),
    [
        ("import numpy as np, math", True),
        ("from pkg import inner", True),
        ("def later():\n    import pkg.inner", True),
        ("import importlib", False),
        ("import yaml", False),
        ("import numpy\ndef later():\n    return numpy.load('table.npy')", False),
        ("def later(path):\n    return path.with_suffix('.txt').read_text()", False),
    ],
)
def test_own_code_is_cached_only_if_all_of_it_is_hashed(tmp_path, line, is_hashed):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg" / "__init__.py").touch()
    (tmp_path / "pkg" / "inner.py").write_text("from .deep import VALUE")
    (tmp_path / "pkg" / "deep.py").write_text("VALUE = 1")
    (tmp_path / "own.py").write_text(f"{line}\ndef score(): pass")
    load_object("own:score", tmp_path)
    first = source_digest("own:score", tmp_path)
    assert (source_digest("own:score", tmp_path) == first) == is_hashed
    (tmp_path / "pkg" / "deep.py").write_text("VALUE = 2")
    assert (source_digest("own:score", tmp_path) == first) == (is_hashed and "pkg" not in line)
    forget_modules()
    assert "pkg" not in sys.modules


def test_a_working_folder_that_holds_the_samples_gives_the_same_result_each_time(job):
    job.configure(working_dir="x", data_dir="x", debug_mode="dump_calibration_data")
    results = [run(job, "convert") and contents(job.folder / "x") for _ in range(2)]
    assert results[0] == results[1]
    files = OutputFiles.under(job.folder / "x", "model")
    outputs = [path for path in files.all() if path.parent == job.folder / "x"]
    assert without_outputs(job.folder / "x", [*outputs, Path("model_0.npy")]) == [
        Path("model_0.npy")
    ]


KILLED = """
import os, sys, pathlib
from quantline.data.archive import Archives
with Archives() as archives:
    archives.folder(pathlib.Path(sys.argv[1]))
    os._exit(9)
"""


def test_the_next_run_removes_a_killed_runs_zip_but_not_a_live_ones(job, monkeypatch):
    zipped(job, "x")
    (temporary := job.folder / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with Archives() as live:
        folder = live.folder(job.folder / "data.zip")
        subprocess.run([sys.executable, "-c", KILLED, "data.zip"], check=False)
        assert len(list(temporary.rglob("0.npy"))) == 2
        run(job, "check")
        assert list(temporary.rglob("0.npy")) == [folder / "x" / "0.npy"]
    assert not list(temporary.iterdir())
