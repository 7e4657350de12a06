"""The instruction sets that CPU kernels are written for, and which of them this machine has."""

import platform
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Literal

from quantline.runtime.compilers.base import NotRunnableHere

FAMILIES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# The instruction that multiplies 8-bit values into 32-bit sums.
Dot = Literal["pmaddwd", "vpdpbusd", "sdot", "smull"]


@dataclass(frozen=True)
class InstructionSet:
    name: str
    family: str
    llvm_cpu: str
    llvm_features: tuple[str, ...]  # a CPU with all of these has the set
    host_features: tuple[str, ...]  # the same, as `_host_features` names them
    lanes: int  # 32-bit values in a vector register
    registers: int
    dots: tuple[Dot, ...]  # with two, the library asks the CPU for the first when it runs


_AVX2, _AVX512 = ("avx2", "fma"), ("avx512f", "avx512bw", "avx512dq", "avx512vl")
# Within a family, the fastest comes first.
INSTRUCTION_SETS = {
    entry.name: entry
    for entry in (
        InstructionSet(
            *("avx512-vnni", "x86_64", "x86-64-v4", (*_AVX512, "avx512vnni")),
            *(("AVX512_SKX", "AVX512VNNI"), 16, 32, ("vpdpbusd",)),
        ),
        InstructionSet(
            "avx512", "x86_64", "x86-64-v4", _AVX512, ("AVX512_SKX",), 16, 32, ("pmaddwd",)
        ),
        InstructionSet(
            *("avx-vnni", "x86_64", "x86-64-v3", (*_AVX2, "avxvnni")),
            *(("AVX2", "FMA3", "avx_vnni"), 8, 16, ("vpdpbusd",)),
        ),
        InstructionSet("avx2", "x86_64", "x86-64-v3", _AVX2, ("AVX2", "FMA3"), 8, 16, ("pmaddwd",)),
        InstructionSet("x86_64", "x86_64", "x86-64-v2", ("sse4.2",), (), 4, 16, ("pmaddwd",)),
        InstructionSet(
            "neon-dotprod", "aarch64", "generic", ("dotprod",), ("ASIMDDP",), 4, 32, ("sdot",)
        ),
        InstructionSet("neon", "aarch64", "generic", (), (), 4, 32, ("smull",)),
        InstructionSet("aarch64", "aarch64", "generic", ("dotprod",), (), 4, 32, ("sdot", "smull")),
    )
}


def host_arch() -> str:
    machine = platform.machine().lower()
    return FAMILIES.get(machine, machine)


@cache
def _host_features() -> frozenset[str]:
    """Return the features that NumPy found and, as it does not look for AVX-VNNI, Linux's."""
    found = import_module("numpy._core._multiarray_umath").__cpu_features__
    info = Path("/proc/cpuinfo")
    words = info.read_text().split() if info.exists() else []
    return frozenset([*filter(found.get, found), *words])


def runs_here(instructions: InstructionSet) -> bool:
    return instructions.family == host_arch() and _host_features() >= {*instructions.host_features}


def host_instructions() -> InstructionSet | None:
    return next(filter(runs_here, INSTRUCTION_SETS.values()), None)


def require_runnable(arch: str | None, cpu: str | None) -> None:
    """Raise unless this machine is of the family `arch`, and has the instruction set `cpu`."""
    if arch != (here := host_arch()):
        raise NotRunnableHere(
            f"This model is for {arch}, and this machine is {here}. Load it on an {arch} machine."
        )
    if cpu and not (cpu in INSTRUCTION_SETS and runs_here(INSTRUCTION_SETS[cpu])):
        raise NotRunnableHere(
            f"This model needs a CPU with {cpu}, which this one lacks. Compile it on this machine, "
            f"or with the arch {arch}, which runs on any of them."
        )
