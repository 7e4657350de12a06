"""After an edit of the config, a run redoes little, and gives what a run from nothing gives."""

import random
from collections import Counter

import pytest

from planted import chain
from projects import cli
from quantline.quantize import rounding
from quantline.runtime.onnxruntime import OnnxRuntime, OnnxSession
from quantline.search.changes import SegmentRunner
from quantline.workflow import calibrate
from stages import cached_stages

KEYS = {"effort": "default", "target": "arm"}


@pytest.fixture
def work(monkeypatch):
    """Counts the calls of what is slow."""
    counts = Counter()
    for owner, name in (
        (calibrate, "collect"),
        (rounding, "round_gptq"),
        (SegmentRunner, "_noise"),
        (OnnxSession, "run"),
    ):

        def counting(*given, name=name, real=getattr(owner, name), **named):  # noqa: B008
            counts[name] += 1
            return real(*given, **named)

        monkeypatch.setattr(owner, name, counting)
    return counts


@pytest.mark.parametrize("edit", [{"min_sqnr_db": 36}, {"exclude": "conv4"}])
def test_a_new_budget_or_exclusion_reuses_what_was_measured(project, work, edit):
    job = project(chain("result"), **KEYS, min_sqnr_db=35)
    job.convert(until="quantize")
    first = work.copy()
    work.clear()
    job.configure(**edit)
    job.convert(until="quantize")
    assert first["collect"] == 1 <= min(first["round_gptq"], first["_noise"])
    assert (work["collect"], work["round_gptq"]) == (0, 0)
    assert work["_noise"] < first["_noise"] / 2
    assert work["run"] < first["run"] / (3 if "min_sqnr_db" in edit else 1)
    job.configure(working_dir="anew")
    assert job.convert().model_path.read_bytes() == job.quantized.read_bytes()


@pytest.mark.parametrize("name", ["model_memo.sqlite", "model_hessians.npz"])
@pytest.mark.parametrize("damage", [lambda content: content[:200], lambda _: b"?" * 5000, None])
def test_a_damaged_or_missing_file_only_costs_time(project, name, damage):
    job = project(chain("result"), **KEYS)
    job.convert()
    path = job.output / ".stages" / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    job.configure(weight_granularity="tensor")
    assert "calibrate" in cached_stages(job.convert().report)
    job.configure(working_dir="anew")
    assert job.convert().model_path.read_bytes() == job.quantized.read_bytes()


def test_other_samples_reuse_nothing(project):
    job = project(chain("result"), **KEYS)
    job.convert()
    for path in sorted((job.folder / job.keys["cal_data_dir"][0]).iterdir())[:3]:
        path.unlink()
    job.convert()
    job.configure(working_dir="anew")
    assert job.convert().model_path.read_bytes() == job.quantized.read_bytes()


def test_timings_that_vary_do_not_change_the_model(project, monkeypatch):
    job, models = project(chain("result"), effort="default"), set()
    for seed in range(4):
        draw = random.Random(seed).uniform
        monkeypatch.setattr(
            OnnxRuntime, "latencies", lambda _, runs, draw=draw: [[draw(1, 1.09)] for _ in runs]
        )
        job.configure(working_dir=f"run{seed}")
        models.add(job.convert(until="quantize").model_path.read_bytes())
    assert len(models) == 1


def test_a_log_says_what_is_left(project, monkeypatch):
    job = project(chain("result"), **KEYS)
    assert "step 1 of 3" not in cli("convert", job.config, "--until", "calibrate").output
    monkeypatch.setattr("quantline.report.console._SECONDS_BETWEEN_LINES", 0)
    printed = cli("convert", job.config, "--force").output
    assert "calibrate: measuring ranges, 5 of 24" in printed
    assert "quantize, step 1 of 3 (ranges, equalization and rounding): trial 1, 1 of" in printed
