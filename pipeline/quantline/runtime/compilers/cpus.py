"""The instruction sets that CPU kernels are written for, and which of them this machine has."""

import platform
from collections.abc import Set
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Literal

from quantline.runtime.compilers.base import NotRunnableHere

FAMILIES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# What multiplies 8-bit values into 32-bit sums. `pmaddubsw` is used only on weights with which it
# cannot saturate. With `sdot-if-present`, the library asks the CPU when it runs.
Dot = Literal["pmaddwd", "pmaddubsw", "vpdpbusd", "sdot", "smull", "sdot-if-present"]


@dataclass(frozen=True)
class InstructionSet:
    name: str
    family: str
    llvm_cpu: str
    llvm_features: tuple[str, ...]  # a CPU with all of these has the set
    host_features: tuple[str, ...]  # the same, as `_host_features` names them
    lanes: int  # 32-bit values in a vector register
    registers: int
    dot: Dot


def _x86(name: str, level: int, dot: Dot, llvm: str = "", host: str = "") -> InstructionSet:
    """`level` is that of x86-64-v2 to v4, and `llvm` and `host` name one further feature."""
    in_llvm, on_host, lanes, registers = {
        2: (["sse4.2"], [], 4, 16),
        3: (["avx2", "fma"], ["AVX2", "FMA3"], 8, 16),
        4: (["avx512f", "avx512bw", "avx512dq", "avx512vl"], ["AVX512_SKX"], 16, 32),
    }[level]
    features = (*in_llvm, *llvm.split()), (*on_host, *host.split())
    return InstructionSet(name, "x86_64", f"x86-64-v{level}", *features, lanes, registers, dot)


# Within a family, the fastest comes first.
INSTRUCTION_SETS = {
    entry.name: entry
    for entry in (
        _x86("avx512-vnni", 4, "vpdpbusd", "avx512vnni", "AVX512VNNI"),
        _x86("avx512", 4, "pmaddubsw"),
        _x86("avx-vnni", 3, "vpdpbusd", "avxvnni", "avx_vnni"),
        _x86("avx2", 3, "pmaddubsw"),
        _x86("avx2-zen2", 3, "pmaddwd"),
        _x86("x86_64", 2, "pmaddubsw"),
        InstructionSet(
            "neon-dotprod", "aarch64", "generic", ("dotprod",), ("ASIMDDP",), 4, 32, "sdot"
        ),
        InstructionSet("neon", "aarch64", "generic", (), (), 4, 32, "smull"),
        InstructionSet("aarch64", "aarch64", "generic", ("dotprod",), (), 4, 32, "sdot-if-present"),
    )
}


def suited(instructions: InstructionSet, features: Set[str]) -> InstructionSet:
    """AMD's CPUs before Zen 3, which brought VAES, have one unit to multiply integer vectors."""
    is_early_amd = "sse4a" in features and "vaes" not in features
    name = instructions.name
    return INSTRUCTION_SETS["avx2-zen2" if name == "avx2" and is_early_amd else name]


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
    best = next(filter(runs_here, INSTRUCTION_SETS.values()), None)
    return best and suited(best, _host_features())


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
