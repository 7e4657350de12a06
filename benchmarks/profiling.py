"""Where a conversion's time goes, what it cannot go below, and what a rerun saves.

Run `python -m benchmarks.profiling --cache DIR MODEL...` on models that `make bench` has prepared.
"""

import argparse
import json
import os
import pstats
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.cache import ModelFolder

OTHER_BUDGET = "quantization_parameters.min_sqnr_db=22"
SHOWN_FUNCTIONS = 40


def convert(config: Path, *keys: str, profile: Path | None = None) -> float:
    """Return the seconds of the whole process."""
    command = [sys.executable, *(["-m", "cProfile", "-o", str(profile)] if profile else [])]
    command += ["-m", "quantline", "convert", str(config), *(f"--set={key}" for key in keys)]
    start = time.perf_counter()
    status = subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode
    if status not in (0, 3):
        raise SystemExit(f"The conversion ended with status {status}.")
    return time.perf_counter() - start


def write_config(model: ModelFolder, folder: Path, effort: str) -> Path:
    inputs = [path.absolute() for path in model.calibration.input_folders()]
    files = {"working_dir": str(folder), "output_model_file_prefix": "m"}
    config = {
        "model_parameters": {"onnx_model": str(model.float_model.absolute()), **files},
        "input_parameters": {"input_name": [path.name for path in inputs]},
        "calibration_parameters": {"cal_data_dir": list(map(str, inputs))},
        "quantization_parameters": {"effort": effort},
    }
    folder.mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    return folder / "config.yaml"


def stages_and_floor(report_path: Path) -> str:
    """The floor is one float run of each sample, spread over all cores."""
    report = json.loads(report_path.read_text(encoding="utf-8"))
    runs = sum(report["samples"][role] for role in ("fit", "choose", "report"))
    floor = runs * report["latency"]["float_ms"] / 1000 / (os.cpu_count() or 1)
    stages = ", ".join(f"{stage['name']} {stage['seconds']:.1f}" for stage in report["stages"])
    return f"{stages}; floor {floor:.1f} s for {runs} float runs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--effort", default="default")
    parser.add_argument("--functions", action="store_true", help="list the main thread's slowest")
    parser.add_argument("--rerun", action="store_true", help=f"then convert with {OTHER_BUDGET}")
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            model, folder = ModelFolder(arguments.cache / name), Path(scratch, "first")
            config = write_config(model, folder, arguments.effort)
            profile = Path(scratch, "profile") if arguments.functions else None
            first = convert(config, profile=profile)
            print(
                f"{name}: {first:.1f} s; {stages_and_floor(folder / 'm_report.json')}", flush=True
            )
            if profile:
                table = pstats.Stats(str(profile)).sort_stats("cumulative")
                table.print_stats("quantline", SHOWN_FUNCTIONS)
            if arguments.rerun:
                again, fresh = convert(config, OTHER_BUDGET), Path(scratch, "fresh")
                convert(write_config(model, fresh, arguments.effort), OTHER_BUDGET)
                files = {(one / "m_quantized_model.onnx").read_bytes() for one in (folder, fresh)}
                model_is = "the same as" if len(files) == 1 else "NOT the same as"
                print(f"  rerun: {again:.1f} s, {again / first:.2f} of the first; {model_is} anew")


if __name__ == "__main__":
    main()
