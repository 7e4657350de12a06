"""Reads what NVIDIA's tools make of the kernels: which instructions, and how many registers."""

import re
import shutil
import subprocess
from pathlib import Path

from benchmarks.errors import BenchmarkError

ARCHITECTURES = ("sm_80", "sm_90")
# What a kernel's source calls, and the machine instruction that this must become.
INSTRUCTIONS = {r"mma_u?int8\(": "IMMA", r"mma_float16\(": "HMMA", r"dp4a_u?int8\(": "IDP"}


def faults_in(source: Path, label: str, scratch: Path) -> list[str]:
    """Print a line for each architecture, and return what is wrong."""
    if not shutil.which("nvdisasm"):
        raise BenchmarkError("nvdisasm, of the CUDA Toolkit, is not on PATH.")
    bodies = dict(
        re.findall(r"(\w+_kernel)\([^\n]*\) \{\n(.*?)\n\}\n", source.read_text(), re.DOTALL)
    )
    faults, cubin = [], scratch / "kernels.cubin"
    for arch in ARCHITECTURES:
        usage = _output("nvcc", "--cubin", f"-arch={arch}", "-Xptxas=-v", "-w", "-o", cubin, source)
        sections = re.split(r"^\.text\.(\w+):$", _output("nvdisasm", cubin), flags=re.MULTILINE)
        code = dict(zip(sections[1::2], sections[2::2], strict=True))
        products, counts = [name for name in code if name.startswith("product")], []
        for call, instruction in INSTRUCTIONS.items():
            callers = [name for name in products if re.search(call, bodies[name])]
            lacking = [name for name in callers if f" {instruction}." not in code[name]]
            faults += [f"{label}, {arch}: {name} holds no {instruction}." for name in lacking]
            counts += [f"{len(callers) - len(lacking)} hold {instruction}"] * bool(callers)
        spilled = sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack)", usage)))
        faults += [f"{label}, {arch}: {spilled} bytes leave the registers."] * bool(spilled)
        registers = max(map(int, re.findall(r"Used (\d+) registers", usage)))
        facts = [f"{len(products)} kernels of products", *counts, f"at most {registers} registers"]
        print(f"{label}, {arch}: {', '.join(facts)}, {spilled} bytes spilled", flush=True)
    return faults


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr
