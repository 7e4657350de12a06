"""Runs one case of the replay, through Quantline's public commands and functions alone."""

import io
import json
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

FLOAT, FOREIGN = "float.onnx", "foreign.onnx"
QUANTIZED, PLAN, REPORT = "model_quantized_model.onnx", "model_plan.json", "model_report.json"
FAILURE = "failure.txt"
MODELS = (
    "model_optimized_float_model.onnx",
    QUANTIZED,
    "model_input_steps.onnx",
    "model_output_steps.onnx",
)
_OUTPUT = Path("output")
_WROTE_A_POOR_MODEL = 3
# A replay hands the saved plan's steps on to the plan that it writes. A search would drop this one.
_MARK = "a step that shows a replay"

Keys = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    inputs: str  # a folder under inputs/, with the float model and input0/, input1/ …
    input_names: list[str]
    keys: Keys  # of the config
    door: str = "convert"

    @property
    def is_integer(self) -> bool:
        return self.keys.get("precision") in (None, "int8")

    @property
    def replays(self) -> bool:
        """Float formats take no plan, and the other doors write none."""
        return self.is_integer and self.door in ("convert", "quantize")

    def record(self, folder: Path) -> Path:
        return folder / "cases" / self.name

    def samples(self, inputs: Path) -> dict[str, Path]:
        return {name: inputs / f"input{index}" for index, name in enumerate(self.input_names)}

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1), "utf-8")

    @classmethod
    def load(cls, path: Path) -> "Case":
        return cls(**read_json(path))


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def import_from(tree: Path) -> None:
    """Makes this process use the tree's packages, whichever ones are installed."""
    roots = {"quantline": tree / "pipeline", "quantline_transformers": tree / "transformers"}
    sys.path[:0] = map(str, roots.values())
    for package, root in roots.items():
        found = import_module(package).__file__
        if not (found and Path(found).is_relative_to(root)):
            raise RuntimeError(f"{package} was imported from {found}, not from {root}.")
    warnings.simplefilter("ignore")


def convert(case: Case, folder: Path, scratch: Path, plan: Path | None, with_report: bool) -> Path:
    """Returns a folder of the files to compare, or with a FAILURE that says why there are none.

    `scratch` is empty, so no stage is cached. All paths that Quantline gets are relative to it.
    """
    results = scratch / "results"
    results.mkdir()
    (scratch / _OUTPUT).mkdir()
    (scratch / "inputs").symlink_to(folder / "inputs" / case.inputs)
    keys = dict(case.keys)
    if plan:
        content = read_json(plan)
        content["steps"].append({"name": _MARK, "kept": False, "reason": ""})
        (scratch / "saved_plan.json").write_text(json.dumps(content), "utf-8")
        keys["plan"] = "saved_plan.json"
    with chdir(scratch):
        try:
            _DOORS[case.door](case, keys, with_report)
            if plan and _MARK not in (_OUTPUT / PLAN).read_text("utf-8"):
                raise RuntimeError("The saved plan was not replayed: the new one lacks its steps.")
        except Exception:
            (results / FAILURE).write_text(traceback.format_exc(limit=-2), "utf-8")
    places = {str(folder / "inputs" / case.inputs): "inputs", f"{scratch}/": ""}
    for path in (scratch / _OUTPUT).iterdir():
        if path.name.removesuffix(".data") in MODELS:
            path.rename(results / path.name)
        elif path.name in (PLAN, REPORT):
            text = path.read_text("utf-8")
            for place, short in places.items():
                text = text.replace(place, short)
            (results / path.name).write_text(text, "utf-8")
    return results


def _convert(case: Case, keys: Keys, with_report: bool) -> None:
    import quantline

    samples = case.samples(Path("inputs"))
    given = {"onnx_model": f"inputs/{FLOAT}", "working_dir": str(_OUTPUT)}
    config = given | {"cal_data_dir": list(map(str, samples.values()))} | keys
    Path("config.yaml").write_text(json.dumps(config), "utf-8")
    quantline.convert("config.yaml", until="report" if with_report else "quantize")


def _quantize(case: Case, keys: Keys, _: bool) -> None:
    flags = [
        f"--{key}={value}" if key in ("target", "effort") else f"--set={key}={value}"
        for key, value in keys.items()
    ]
    _command("quantize", f"inputs/{FLOAT}", *_data_flags(case), "-o", "output/model.onnx", *flags)
    (_OUTPUT / "model.onnx").rename(_OUTPUT / QUANTIZED)


def _verify(case: Case, keys: Keys, _: bool) -> None:
    models = f"inputs/{FLOAT}", f"inputs/{FOREIGN}"
    _command(
        "verify", *models, *_data_flags(case), "-o", "output/model", "--target", keys["target"]
    )


def _api(case: Case, keys: Keys, _: bool) -> None:
    import quantline

    samples = case.samples(Path("inputs"))
    files = zip(*(sorted(folder.iterdir()) for folder in samples.values()), strict=True)
    model = quantline.from_onnx(f"inputs/{FLOAT}")
    model.calibrate([dict(zip(samples, map(np.load, row), strict=True)) for row in files])
    model.quantize(**keys)
    model.save(_OUTPUT / QUANTIZED)
    assert model.report is not None
    (_OUTPUT / REPORT).write_text(model.report.model_dump_json(indent=1), "utf-8")


def _data_flags(case: Case) -> list[str]:
    samples = case.samples(Path("inputs"))
    return [word for name, folder in samples.items() for word in ("-c", f"{name};{folder}")]


def _command(*arguments: str) -> None:
    """As `python -m quantline`, without a new process."""
    printed = io.StringIO()
    with (
        patch.object(sys, "argv", ["quantline", *arguments]),
        redirect_stdout(printed),
        redirect_stderr(printed),
    ):
        try:
            runpy.run_module("quantline", run_name="__main__")
        except SystemExit as end:
            if end.code not in (None, 0, _WROTE_A_POOR_MODEL):
                raise RuntimeError(f"Exit {end.code}: {printed.getvalue()[-400:]}") from None


_DOORS: dict[str, Callable[[Case, Keys, bool], None]] = {
    "convert": _convert,
    "quantize": _quantize,
    "verify": _verify,
    "api": _api,
}
