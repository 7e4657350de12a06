"""The hardware and library versions that the figures depend on."""

import os
import platform
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

PACKAGES = ("quantline", "onnxruntime", "nncf", "onnx", "numpy")
VNNI_FLAGS = {"avx512_vnni", "avx_vnni"}


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    memory_bytes: int
    avx2: bool | None  # None where the system does not list the CPU's features
    vnni: bool | None
    versions: dict[str, str]

    @property
    def int8_kernels_saturate(self) -> bool:
        """Without VNNI, x86 adds pairs of u8 × s8 products in 16 bits, which can overflow."""
        return bool(self.avx2 and not self.vnni)

    def peer_conditions(self) -> str:
        """A peer's earlier results still hold while this is unchanged."""
        libraries = (f"{name} {self.versions[name]}" for name in PACKAGES if name != "quantline")
        return f"{self.cpu}, {self.cores} cores, VNNI {self.vnni}, {', '.join(libraries)}"

    def __str__(self) -> str:
        vnni = {True: "with VNNI", False: "no VNNI", None: "VNNI unknown"}[self.vnni]
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        memory = f"{self.memory_bytes / 1e9:.0f} GB"
        return f"{self.cpu} ({vnni}), {self.cores} cores, {memory}; {versions}"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def this_machine() -> Machine:
    flags = set(_cpu_field("flags").split())
    return Machine(
        cpu=_cpu_field("model name") or platform.processor() or platform.machine(),
        cores=usable_cores(),
        memory_bytes=psutil.virtual_memory().total,
        avx2="avx2" in flags if flags else None,
        vnni=bool(flags & VNNI_FLAGS) if flags else None,
        versions={"Python": platform.python_version()} | {n: _version(n) for n in PACKAGES},
    )


def _cpu_field(name: str) -> str:
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(rf"^{name}\s*: (.*)$", listing.read_text(), re.MULTILINE)
    return found[1] if found else ""


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
