"""Plans for models with bodies and recurrent layers replay, also those of the first release."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphs import large_tensors, normal
from projects import Project

# Written by a release that did not calibrate bodies, and left recurrent layers in float.
STORED = Path(__file__).parents[1] / "data" / "stored" / "v1_stepwise"
LAYERS = ("MatMul", "LSTM")


def feed(seed):
    return {"x": normal(4, 1, 16, seed=seed), "flag": np.array(seed % 2 == 0)}


def project_of(folder, name, **keys):
    return Project(folder, onnx.load(STORED / f"{name}.onnx"), feed, 8, target="arm", **keys)


@pytest.mark.parametrize(
    ("name", "weights"), [("bodies", {"int8": 4}), ("lstm", {"int8": 2, "float32": 2})]
)
def test_an_old_plan_keeps_its_choices(tmp_path, name, weights):
    path = STORED / f"{name}_plan.json"
    job, old = project_of(tmp_path, name, plan=str(path)), json.loads(path.read_text("utf-8"))
    assert job.convert().verdict == "good"
    was, now = (
        {
            name: node["precision"]
            for name, node in plan["nodes"].items()
            if node["op_type"] in LAYERS
        }
        for plan in (old, job.read("plan"))
    )
    assert now == was
    assert job.read("plan")["tensors"].keys() == old["tensors"].keys()
    assert large_tensors(job.quantized, 256) == weights
    assert job.sqnr() > 25


@pytest.mark.parametrize(("name", "keys"), [("bodies", {}), ("lstm", {"run_on_bpu": "layer"})])
def test_a_new_plan_replays_to_the_same_model(tmp_path, name, keys):
    first = project_of(tmp_path / "first", name, effort="default", **keys)
    first.convert(until="quantize")
    second = project_of(tmp_path / "second", name, plan=str(first.output / "model_plan.json"))
    second.convert(until="quantize")
    nodes = second.read("plan")["nodes"]
    assert nodes == first.read("plan")["nodes"]
    assert {n["precision"] for n in nodes.values() if n["op_type"] in LAYERS} <= {"int8", "dynamic"}
    assert second.quantized.read_bytes() == first.quantized.read_bytes()
