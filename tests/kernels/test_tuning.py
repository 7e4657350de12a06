"""`--tune`, its records, and that every tile which it may choose gives the same results."""

import json

import numpy as np
import pytest

import quantline
from compilers import compiled, needs_tvm
from kernel_cases import Cases
from quantline import QuantlineError
from quantline.runtime.compilers.cpus import host_arch

pytestmark = needs_tvm


def layer():
    cases = Cases()
    x = cases.rounded(cases.input(1, 7, 5, 6), np.uint8(90))
    cases.add("y", "Conv<pads = [1, 1, 1, 1]>", x, cases.weights(27, 7, 3, 3))
    return cases


def records(folder):
    return json.loads((folder / "out" / "tuning.json").read_text())


def test_records_are_kept_and_their_fastest_tile_is_built(tmp_path):
    cases, model, out = layer(), layer().model(), tmp_path / "out"
    compiled(tmp_path, model, "llvm", tune=0.3)
    (first,) = records(tmp_path)["layers"].values()
    compiled(tmp_path, model, "llvm", tune=0.2, force=True)
    saved = records(tmp_path)
    (trials,) = saved["layers"].values()
    assert trials[: len(first)] == first
    assert len({tuple(trial["tile"]) for trial in trials}) == len(trials) > len(first) > 0

    libraries = set()
    for tile, layers in (([1, 1, 1], 1), ([3, 1, 4], 1), ([99, 9, 1], 0)):
        trials[:] = [{"tile": tile, "speedup": 2.0}]
        (out / "tuning.json").write_text(json.dumps(saved))
        (note,) = compiled(tmp_path, model, "llvm", force=True).notes
        assert f"faster tiles for {layers} of 1 layers" in note
        assert cases.below(100, quantline.load(out).run(cases.feed)) == {}
        libraries.add((out / "model.so").read_bytes())
    assert len(libraries) == 3

    (out / "tuning.json").write_text(json.dumps(saved | {"instructions": "other"}))
    assert "were dropped" in compiled(tmp_path, model, "llvm", force=True).notes[0]
    assert not (out / "tuning.json").exists()


def test_kernels_that_do_not_run_here_cannot_be_tuned(tmp_path):
    other = "aarch64" if host_arch() == "x86_64" else "x86_64"
    with pytest.raises(QuantlineError, match="Tune on the machine that they are for"):
        compiled(tmp_path, layer().model(), "llvm", arch=other, tune=5)
