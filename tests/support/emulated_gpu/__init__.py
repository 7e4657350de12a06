"""Runs CUDA folders with no GPU: TVM's own runtime, over a stand-in for NVIDIA's driver.

The kernels' source is compiled for the CPU. That shows what they compute, and catches a misaligned
load or a missing barrier. It says nothing about nvcc's machine code, or about speed.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
_INSTRUCTIONS = {
    "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32": "mma<int8_t, int8_t, int>",
    "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32": "mma<uint8_t, int8_t, int>",
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": "mma<half, half, float>",
    "dp4a.s32.s32": "dp4a<int8_t>",
    "dp4a.u32.s32": "dp4a<uint8_t>",
}
_CXX = ["g++", "-std=c++20", "-shared", "-fPIC", "-w"]
_CHECKED = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]


def driver_environment(folder, arch):
    """Builds the driver in `folder`, and returns the environment of a process that finds it."""
    (folder / "versions").write_text("libcudart.so.13 { global: cu*; };")
    driver = folder / "libcuda.so.1"
    if not driver.exists():
        versions = f"-Wl,--version-script={folder / 'versions'}"
        subprocess.run([*_CXX, versions, HERE / "driver.cc", "-o", driver], check=True)
        (folder / "libcudart.so.13").symlink_to(driver)
    own = {"LD_LIBRARY_PATH": folder, "PYTHONPATH": HERE.parent, "EMULATED_SM": arch[3:]}
    return os.environ | {name: str(value) for name, value in own.items()}


def _as_call(assembly):
    """Turns inline PTX into a call with the operands in the order that the instruction has them."""
    text, bindings = assembly[1].split(":", 1)
    operands = re.findall(r'"[+=]?[rf]"\(([^)]*)\)', bindings)
    given = [operands[int(number)] for number in re.findall(r"%(\d+)", text)]
    return f"emulation::{_INSTRUCTIONS[text.split()[0].strip(chr(34))]}({', '.join(given)});"


def emulated_module(source, folder, optimization="-O0"):
    """Compiles a library's CUDA source, and returns what the driver takes as a module."""
    kernels = source.partition("#define ushort unsigned short\n#endif")[2]  # behind TVM's header
    kernels = re.sub(r"asm\((.*?\))\);", _as_call, kernels, flags=re.DOTALL)
    kernels = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 static", kernels)
    for name in set(re.findall(r"__launch_bounds__\([\d, ]+\) (\w+)\(", kernels)):
        kernels += (
            f'extern "C" void launch_{name}(const unsigned* grid, const unsigned* block, void** x)'
            f"{{ emulation::launch({name}, grid, block, x); }}\n"
        )
    library = Path(tempfile.mkdtemp(dir=folder)) / "kernels.so"
    options = [optimization, "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", *_CHECKED]
    command = [*_CXX, *options, "-include", HERE / "device.h", "-xc++", "-", "-o", library]
    subprocess.run(command, input=kernels, text=True, check=True)
    return bytes(library) + b"\0"


def run_emulated(folder, feed, arch):
    """Returns what `quantline.load(folder).run(feed)` gives on an emulated GPU."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        np.savez(scratch / "inputs.npz", **feed)
        command = [sys.executable, "-m", __name__, folder, scratch]
        subprocess.run(command, env=driver_environment(scratch, arch), check=True)
        return list(np.load(scratch / "outputs.npz").values())
