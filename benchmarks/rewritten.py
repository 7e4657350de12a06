"""Converts models that onnxruntime's optimizers have rewritten, and compares with the originals."""

import argparse
import math
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import onnx
import onnxruntime

from benchmarks.cache import ModelFolder
from benchmarks.errors import BenchmarkError
from benchmarks.latency import measure_milliseconds
from benchmarks.models.catalog import BENCHMARKS
from benchmarks.runtime import FATAL_ONLY, Model
from benchmarks.scoring import Scorer
from benchmarks.tools.catalog import TOOLS
from benchmarks.tools.conversion import Limits, convert

LEVELS = onnxruntime.GraphOptimizationLevel
LIMITS = Limits(seconds=3600, memory_bytes=8 * 2**30)
# How much worse than the original's a rewritten model's result may be.
MOST_DB, MOST_SLOWDOWN, MOST_RATIO = 1.0, 1.1, 0.03


def save_optimized(
    source: Path, destination: Path, level: object = LEVELS.ORT_ENABLE_EXTENDED
) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, FATAL_ONLY
    options.optimized_model_filepath = str(destination)
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def save_with_fused_attention(source: Path, destination: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert").save_model_to_file(str(destination))


REWRITES: dict[str, dict[str, Callable[[Path, Path], None]]] = {
    "resnet18": {"extended": save_optimized},
    "minilm": {"extended": save_optimized, "transformer": save_with_fused_attention},
}


def kernels(path: Path) -> Counter[str]:
    """Count the operators that onnxruntime really runs."""
    with tempfile.TemporaryDirectory() as folder:
        save_optimized(path, optimized := Path(folder, "model.onnx"), LEVELS.ORT_ENABLE_ALL)
        return Counter(node.op_type for node in onnx.load(optimized).graph.node)


def variant(
    original: ModelFolder, root: Path, rewrite: Callable[[Path, Path], None]
) -> ModelFolder:
    folder = ModelFolder(root)
    root.mkdir(parents=True, exist_ok=True)
    rewrite(original.float_model, folder.float_model)
    folder.calibration.root.unlink(missing_ok=True)
    folder.calibration.root.symlink_to(original.calibration.root)
    return folder


def compare(name: str, arguments: argparse.Namespace) -> bool:
    """Print a row for each form of the model, and tell whether all are near the original's."""
    original, benchmark = ModelFolder(arguments.cache.resolve() / name), BENCHMARKS[name]
    if not original.float_model.exists():
        raise BenchmarkError(f"{original.float_model} is missing. Run the benchmark on it first.")
    output, tool = (arguments.output or arguments.cache / "rewritten").resolve(), TOOLS["quantline"]
    folders = {
        form: variant(original, output / f"{name}-{form}", rewrite)
        for form, rewrite in ({"original": shutil.copyfile} | REWRITES[name]).items()
    }
    for form, folder in folders.items():
        if failure := convert(tool, folder, benchmark, LIMITS).failure:
            raise BenchmarkError(f"{name}, {form}: {failure}")
    paths = {form: tool.output(folder) for form, folder in folders.items()}
    models = {form: Model(path) for form, path in paths.items()}
    scorer = Scorer(folders["original"], original.evaluation, benchmark.decision, arguments.samples)
    scores = {form: scorer.score(model) for form, model in models.items()}
    db = {form: s.unpadded_sqnr_db or s.sqnr_db or math.inf for form, s in scores.items()}
    ratio = {
        f: path.stat().st_size / folders[f].float_model.stat().st_size for f, path in paths.items()
    }
    ms = measure_milliseconds(models, original.evaluation[0])
    usual, all_near = kernels(paths["original"]), True
    for form, path in paths.items():
        is_near = (
            db[form] >= db["original"] - MOST_DB
            and ms[form] <= ms["original"] * MOST_SLOWDOWN
            and ratio[form] <= ratio["original"] + MOST_RATIO
        )
        (counts := kernels(path)).subtract(usual)
        others = ", ".join(f"{count:+} {op}" for op, count in sorted(counts.items()) if count)
        cells = f"{db[form]:.1f} | {ms[form]:.2f} | {ratio[form]:.3f} | {others or 'none'}"
        print(f"| {name} | {form} | {cells} | {'yes' if is_near else 'no'} |", flush=True)
        all_near = all_near and is_near
    return all_near


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path(".cache/bench"))
    parser.add_argument("--output", type=Path, help="by default, rewritten/ in the cache")
    parser.add_argument("--models", nargs="+", choices=REWRITES, default=list(REWRITES))
    parser.add_argument("--samples", type=int, help="score on no more than these")
    arguments = parser.parse_args()
    print("| Model | Form | SQNR, dB | ms | Size ratio | Other kernels | Near the original |")
    print("|---" * 7 + "|", flush=True)
    try:
        verdicts = [compare(name, arguments) for name in arguments.models]
    except BenchmarkError as error:
        sys.exit(str(error))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
