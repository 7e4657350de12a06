"""vela, Arm's compiler for Ethos-U NPUs: the .tflite file, and the one that the NPU runs."""

import csv
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from quantline.errors import QuantlineError
from quantline.export.tflite.flatbuffer import read_subgraph
from quantline.export.tflite.subgraph import Operator
from quantline.runtime.compilers import litert
from quantline.runtime.compilers.base import Built, Recipe, cause_of, require_extra
from quantline.runtime.compilers.manifest import CpuOperator, NpuReport

FILE = "model_vela.tflite"
_ON_NPU = "ethos-u"  # the custom operator that holds a run of the NPU's commands
_REFUSAL = re.compile(r"operator: .*?ofm: '(.*)'\nReason: (.*)")
_MEMORIES = {"sram": "SRAM", "dram": "DRAM", "on_chip_flash": "flash", "off_chip_flash": "flash"}
_PORT_KEYS = {"QUANTIZE": "input_dtype", "DEQUANTIZE": "output_dtype"}

open_step = litert.open_step


def require(recipe: Recipe) -> None:
    for module in ("ai_edge_litert", "ethosu"):
        require_extra("ethos-u", module)


def build(model: ir.Model, recipe: Recipe, folder: Path) -> Built:
    built = litert.write_tflite(model, recipe, folder)
    assert built.tflite is not None
    assert recipe.arch is not None
    printed, summary = _run_vela(folder, recipe.arch)
    built.tflite.npu = npu = _report(folder, recipe.arch, printed, summary)
    if npu.cpu_operators:
        built.notes.append(
            f"vela leaves {len(npu.cpu_operators)} operator(s) on the CPU, first "
            f"{npu.cpu_operators[0].name}. Their time is not in its estimate."
        )
    if recipe.c_array:
        litert.write_c_array(folder / FILE)
    return replace(built, arch=recipe.arch)


def _run_vela(folder: Path, arch: str) -> tuple[str, dict[str, str]]:
    """Compile in a child process. Return what vela printed, and its summary."""
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--accelerator-config", arch, "--output-dir", scratch]
        source = (folder / litert.FILE).absolute()
        done = subprocess.run(
            [sys.executable, "-P", "-X", "utf8", "-m", "ethosu.vela", source, *options],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        if done.returncode or not Path(scratch, FILE).exists():
            raise QuantlineError(
                f"vela cannot compile the model: {cause_of(done.stdout + done.stderr)} "
                "For the .tflite file alone, use the back end litert."
            )
        shutil.move(Path(scratch, FILE), folder / FILE)
        (table,) = Path(scratch).glob("*_summary_*.csv")
        return done.stdout, next(csv.DictReader(table.read_text("utf-8").splitlines()))


def _report(folder: Path, arch: str, printed: str, summary: dict[str, str]) -> NpuReport:
    """Take the placement from the compiled file: vela exits with 0 whatever it leaves behind."""
    total, compiled = (
        len(read_subgraph(folder / litert.FILE).operators),
        read_subgraph(folder / FILE),
    )
    reasons, memory = dict(_REFUSAL.findall(printed)), dict[str, int]()
    left = [operator for operator in compiled.operators if operator.code != _ON_NPU]
    for area, kind in _MEMORIES.items():
        if kibibytes := float(summary[f"{area}_memory_used"]):
            memory[kind] = memory.get(kind, 0) + round(1024 * kibibytes)
    ports = {*compiled.inputs, *compiled.outputs}

    def explained(operator: Operator) -> CpuOperator:
        reason = reasons.get(operator.node, "vela gives no reason").rstrip(". ") + "."
        floats = {t for t in (*operator.inputs, *operator.outputs) if t.dtype == "float32"}
        if operator.code in _PORT_KEYS and floats & ports:
            reason = f"The NPU has no floats. Set {_PORT_KEYS[operator.code]}: int8."
        return CpuOperator(name=operator.node, op_type=operator.code, reason=reason)

    on_npu = max(0, total - len(left))
    return NpuReport(
        arch=arch,
        npu_operators=on_npu,
        cpu_operators=list(map(explained, left)),
        share=on_npu / (total or 1),
        cycles=round(float(summary["cycles_total"])),
        megahertz=float(summary["core_clock"]) / 1e6,
        milliseconds=1000 * float(summary["inference_time"]),
        memory_bytes=memory,
        operators=list(compiled.operator_counts),
    )
