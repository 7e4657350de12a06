"""Builds the GPU kit. Exits 1 if the machine code lacks tensor-core instructions, or spills."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.gpu_kit.assembly import add_case, add_peers, start_kit
from benchmarks.gpu_kit.machine_code import faults_in
from benchmarks.machine import this_machine
from benchmarks.models.catalog import BENCHMARKS, prepare
from benchmarks.models.photos import find_photos
from benchmarks.tools.catalog import TOOLS
from benchmarks.tools.conversion import Limits, convert
from quantline.tools.convert_fp32_to_fp16 import convert_fp32_to_fp16

MOST_BYTES = 64 * 10**6
SMALL_MODEL_BYTES = 10**7  # such a model also tries the kernels of dp4a and float16


def build(options: argparse.Namespace, scratch: Path) -> list[str]:
    kit, faults = options.output, []
    photos = find_photos(options.photos) if options.photos else None
    start_kit(kit)
    for name in options.models.split(","):
        benchmark, tool = BENCHMARKS[name], TOOLS["target-cuda"]
        if benchmark.needs_photos and not photos:
            raise BenchmarkError(f"{name} needs photos. Pass --photos DIR, or other --models.")
        folder = prepare(benchmark, options.cache.resolve(), photos)
        limits = Limits(900, this_machine().memory_bytes)
        if failure := convert(tool, folder, benchmark, limits).failure:
            raise BenchmarkError(f"{name}: {failure}")
        feed, cases = folder.evaluation[0], {"int8": (tool.output(folder), "sm_80")}
        convert_fp32_to_fp16(folder.float_model, half := scratch / f"{name}.onnx")
        if folder.float_model.stat().st_size < SMALL_MODEL_BYTES:
            cases |= {"int8-dp4a": (tool.output(folder), "sm_75"), "float16": (half, "sm_80")}
        for precision, (model, arch) in cases.items():
            source = add_case(kit / name / precision, model, arch, feed)
            faults += faults_in(source, f"{name}, {precision}", scratch)
        add_peers(kit / name, folder.float_model, half, feed)
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    print(f"The kit has {size / 1e6:.1f} MB. Where there is a GPU, run: python {kit / 'run.py'}")
    return faults + [f"It is over {MOST_BYTES // 10**6} MB."] * (size >= MOST_BYTES)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_kit", description=__doc__)
    parser.add_argument("--models", default="resnet18,yolo", metavar="A,B")
    parser.add_argument("--photos", type=Path, metavar="DIR", help="as for the benchmark")
    parser.add_argument("--cache", type=Path, default=Path(".cache/bench"), metavar="DIR")
    parser.add_argument("--output", type=Path, default=Path(".cache/gpu-kit"), metavar="DIR")
    options = parser.parse_args()
    if unknown := {*options.models.split(",")} - BENCHMARKS.keys():
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(BENCHMARKS)}")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            faults = build(options, Path(scratch))
    except BenchmarkError as error:
        print(error, file=sys.stderr)
        return 2
    print(*faults, sep="\n", end="\n" * bool(faults), file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
