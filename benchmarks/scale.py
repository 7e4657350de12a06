"""Time and peak memory of large jobs: many samples, many nodes, a large input, a large model.

The models are synthetic, so nothing is downloaded. Run it with `python -m benchmarks.scale`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

METHODS = ("minmax", "percentile", "kl", "mse", "average")
RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Run:
    seconds: float  # of the CPU, over all threads
    peak_bytes: int
    verdict: str

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s of CPU, {self.peak_bytes / 1e9:5.2f} GB, {self.verdict}"


def convert(folder: Path, *keys: str) -> Run:
    output = folder / "out" / "m.onnx"
    command = [sys.executable, "-m", "quantline", "quantize", folder / "model.onnx", "-o", output]
    command += ["-c", folder / "samples", *(f"--set={key}" for key in keys)]
    output.with_name("m_plan.json").unlink(missing_ok=True)  # it would spare the search
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 3):
        raise SystemExit(f"The conversion ended with status {process.returncode}.")
    verdict = json.loads(output.with_name("m_report.json").read_text())["verdict"]
    kilobyte = 1 if sys.platform == "darwin" else 1024
    return Run(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * kilobyte, verdict)


def write_samples(folder: Path, shape: tuple[int, ...], count: int) -> None:
    (folder / "samples").mkdir(exist_ok=True)
    for number in range(count):
        np.save(folder / "samples" / f"{number}.npy", RANDOM.standard_normal(shape, np.float32))


def weight(*shape: int, gain: float = 1) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32) * np.float32(gain / np.prod(shape[1:]) ** 0.5)


def save(
    folder: Path,
    nodes: list[onnx.NodeProto],
    weights: list[onnx.TensorProto],
    shape: tuple[int, ...],
) -> None:
    source = helper.make_tensor_value_info("t0", onnx.TensorProto.FLOAT, shape)
    result = helper.make_tensor_value_info(
        nodes[-1].output[0], onnx.TensorProto.FLOAT, [None] * len(shape)
    )
    graph = helper.make_graph(nodes, "scale", [source], [result], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
        folder / "model.onnx",
    )


def residual_blocks(folder: Path, blocks: int, shape: tuple[int, ...], width: int) -> None:
    """A stem, and then three nodes a block."""
    nodes = [helper.make_node("Conv", ["t0", "w0"], ["t1"], strides=[2, 2])]
    weights = [numpy_helper.from_array(weight(width, shape[1], 3, 3), "w0")]
    for n in range(1, blocks + 1):
        weights.append(
            numpy_helper.from_array(weight(width, width, 3, 3, gain=1 / blocks), f"w{n}")
        )
        nodes += [
            helper.make_node("Conv", [f"t{n}", f"w{n}"], [f"c{n}"], pads=[1] * 4),
            helper.make_node("Relu", [f"c{n}"], [f"r{n}"]),
            helper.make_node("Add", [f"t{n}", f"r{n}"], [f"t{n + 1}"]),
        ]
    save(folder, nodes, weights, shape)


def many_samples(folder: Path) -> Iterator[str]:
    shape, runs = (1, 3, 128, 128), {}
    residual_blocks(folder, 4, shape, 32)
    for count in (100, 1000):
        write_samples(folder, shape, count)
        for method in METHODS:
            runs[method, count] = convert(folder, "effort=fast", f"calibration_type={method}")
    for method in METHODS:
        few, many = runs[method, 100], runs[method, 1000]
        yield f"{method} 100: {few}; 1000: {many}; memory ×{many.peak_bytes / few.peak_bytes:.2f}"


def many_nodes(folder: Path) -> Iterator[str]:
    shape = (1, 3, 16, 16)
    write_samples(folder, shape, 36)
    for effort in ("fast", "default"):
        for nodes in (1000, 5000):
            residual_blocks(folder, nodes // 3, shape, 8)
            yield f"{nodes:,} nodes, {effort:<8}{convert(folder, f'effort={effort}', 'target=arm')}"


def large_input(folder: Path) -> Iterator[str]:
    shape = (1, 3, 1760, 1760)
    residual_blocks(folder, 2, shape, 16)
    write_samples(folder, shape, 20)
    yield f"1760×1760, fast {convert(folder, 'effort=fast')}"


def large_model(folder: Path) -> Iterator[str]:
    width, nodes, weights = 4096, [], []
    with (folder / "weights.bin").open("wb") as stream:
        for n in range(34):
            tensor = onnx.TensorProto(
                name=f"w{n}", data_type=onnx.TensorProto.FLOAT, dims=[width, width]
            )
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (
                ("location", "weights.bin"),
                ("offset", stream.tell()),
                ("length", 4 * width**2),
            ):
                tensor.external_data.add(key=key, value=str(value))
            weight(width, width, gain=0.3).tofile(stream)
            weights.append(tensor)
            nodes += [
                helper.make_node("MatMul", [f"t{n}", f"w{n}"], [f"p{n}"]),
                helper.make_node("Tanh", [f"p{n}"], [f"a{n}"]),
                helper.make_node("Add", [f"t{n}", f"a{n}"], [f"t{n + 1}"]),
            ]
    save(folder, nodes, weights, (4, width))
    write_samples(folder, (4, width), 20)
    size, run = (folder / "weights.bin").stat().st_size, convert(folder, "effort=fast")
    yield f"{size / 1e9:.2f} GB of weights, fast {run}; {run.peak_bytes / size:.2f} of its size"


CASES: dict[str, Callable[[Path], Iterator[str]]] = {
    "samples": many_samples,
    "nodes": many_nodes,
    "input": large_input,
    "model": large_model,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as folder:
            for line in CASES[name](Path(folder)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
