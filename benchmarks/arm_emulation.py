"""Runs the target `arm`'s files under qemu-user, and compares their decisions with x86's.

It shows that a file is right on Arm, and nothing of its speed. It needs Debian on x86-64, the
packages qemu-user-static and g++-aarch64-linux-gnu, and the extra tvm. Exits 1 if they differ.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

import quantline
from quantline.api.compiling import compile_model
from quantline.config.load import load_config
from quantline.metrics.signal import Energy
from quantline.progress import Progress
from quantline.signature import Array, Feed, sizes_of
from quantline.workflow.runner import new_run

QEMU, LINKER = "qemu-aarch64-static", "aarch64-linux-gnu-g++"
WITH_SDOT, WITHOUT_SDOT = "cortex-a76", "cortex-a53"
WHEELS = ("numpy", "onnxruntime", "apache-tvm", "apache-tvm-ffi", "typing-extensions")
# onnxruntime picks its kernels by this file. These are a Cortex-A76's features.
CPUINFO = """processor\t: {number}
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0b
CPU revision\t: 1

"""
GUEST = """
import ctypes, glob, platform, sys, numpy
assert platform.machine() == "aarch64"
model, *paths = sys.argv[1:]
if model.endswith(".onnx"):
    import onnxruntime
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    run = lambda feed: session.run(None, dict(feed))[0]
else:
    import tvm_ffi
    runtime, = glob.glob(tvm_ffi.__path__[0] + "/../tvm/lib/libtvm_runtime.so")
    ctypes.CDLL(runtime, ctypes.RTLD_GLOBAL)
    machine = tvm_ffi.load_module(model)["vm_load_executable"]()
    machine["vm_initialization"](1, 0, 2)  # the first CPU, with a pooled allocator
    def run(feed):
        result = machine["main"](*(tvm_ffi.from_dlpack(feed[name]) for name in feed))
        return numpy.from_dlpack(result if hasattr(result, "__dlpack__") else result[0])
for path in paths:
    numpy.save(path + ".npy", run(numpy.load(path)))
"""


def make_root(root: Path) -> None:
    """Unpack Debian's Python for arm64, and the wheels, into a folder. Nothing is installed."""
    if (root / "proc" / "cpuinfo").exists():
        return
    state = root / "apt"
    for folder in ("lists", "archives"):
        (state / folder / "partial").mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures::": "arm64",
        "Dir::State::lists": state / "lists",
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "Debug::NoLocking": 1,
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    download = ["install", "--download-only", "--no-install-recommends", "python3", "libstdc++6"]
    subprocess.run([*apt, *download], check=True)
    for package in (state / "archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
    python = (root / "usr" / "bin" / "python3").resolve().name.removeprefix("python")
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in (17, 26, 27, 28)]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"]
    wheels = [f"{name}=={version(name)}" for name in WHEELS]
    options = [f"--python-version={python}", f"--target={root / 'wheels'}", *platforms]
    subprocess.run([*pip, *options, *wheels], check=True)
    (root / "proc").mkdir(exist_ok=True)
    cores = (CPUINFO.format(number=number) for number in range(os.cpu_count() or 1))
    (root / "proc" / "cpuinfo").write_text("".join(cores), encoding="ascii")


def run_on_arm(root: Path, cpu: str, model: Path, feeds: list[Feed], scratch: Path) -> list[Array]:
    """Return the first output for each feed."""
    paths = [scratch / f"{number}.npz" for number in range(len(feeds))]
    for path, feed in zip(paths, feeds, strict=True):
        np.savez(path, allow_pickle=False, **feed)
    guest = {"PYTHONHOME": str(root / "usr"), "PYTHONPATH": str(root / "wheels")}
    command = [QEMU, "-cpu", cpu, "-L", root, root / "usr" / "bin" / "python3"]
    environment = {"PATH": os.environ["PATH"], "ORT_DISABLE_TELEMETRY": "1", **guest}
    subprocess.run([*map(str, command), "-c", GUEST, model, *paths], env=environment, check=True)
    return [np.load(f"{path}.npy") for path in paths]


def linked(archive: Path) -> Path:
    """Link TVM's objects, as `quantline.load` does on the Arm machine itself."""
    with tarfile.open(archive) as objects:
        objects.extractall(folder := archive.with_suffix(""), filter="data")
    library = archive.with_suffix(".so")
    subprocess.run([LINKER, "-shared", "-fPIC", "-o", library, *folder.iterdir()], check=True)
    return library


def decisions(outputs: list[Array], feeds: list[Feed]) -> list[int]:
    """Return each sample's top class or, for vectors by token, its nearest neighbour."""
    if outputs[0].ndim == 2:
        return [int(output[0].argmax()) for output in outputs]
    masks = [
        f.get("attention_mask", np.ones(o.shape[:2])) for f, o in zip(feeds, outputs, strict=True)
    ]
    vectors = np.stack([mask[0] @ output[0] for mask, output in zip(masks, outputs, strict=True)])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return [int(row.argmax()) for row in vectors @ vectors.T - 2 * np.eye(len(vectors))]


def compare(config: Path, root: Path, count: int, tvm_count: int, scratch: Path) -> bool:
    keys = ["target=arm", f"working_dir={scratch / 'output'}"]
    with new_run(*load_config(config, keys), Progress()) as run:
        run.until("compile")
        feeds = [sample.feed() for sample in run.prepared.samples.all()[:count]]
    model, folder = run.files.quantized, scratch / "output" / "compiled"
    compile_model(model, "arm", scratch / "x86", arch="x86_64")
    cases = [
        ("the model", WITH_SDOT, model, scratch / "x86", feeds),
        ("its onnxruntime folder", WITH_SDOT, folder / "model.onnx", scratch / "x86", feeds),
    ]
    if tvm_count:
        sizes = sizes_of(feeds[0])
        for arch in ("x86_64", "aarch64"):
            compile_model(model, "arm", scratch / arch, backend="tvm", arch=arch, shapes=sizes)
        alike = [feed for feed in feeds if sizes_of(feed) == sizes][:tvm_count]
        library = linked(scratch / "aarch64" / "model.tar")
        for cpu in (WITH_SDOT, WITHOUT_SDOT):
            cases.append((f"its TVM folder on {cpu}", cpu, library, scratch / "x86_64", alike))
    is_same = True
    for label, cpu, file, here, given in cases:
        on_x86 = quantline.load(here)
        given = [{name: feed[name] for name in on_x86.input_names} for feed in given]
        expected, actual = (
            [on_x86.run(f)[0] for f in given],
            run_on_arm(root, cpu, file, given, scratch),
        )
        kept = np.equal(decisions(expected, given), decisions(actual, given))
        sqnr = sum(map(Energy.between, expected, actual), Energy()).sqnr_db
        print(f"{config.name}, {label}: {kept.sum()} of {kept.size} decisions, {sqnr:.1f} dB")
        is_same &= bool(kept.all())
    return is_same


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path, help="of classifiers or text encoders")
    parser.add_argument("--root", type=Path, default=Path(".cache/arm64"), help="for Arm's files")
    parser.add_argument("--count", type=int, default=20, help="samples for onnxruntime")
    parser.add_argument("--tvm-count", type=int, default=3, help="samples for TVM")
    arguments = parser.parse_args()
    if missing := [name for name in (QEMU, LINKER, "apt-get") if not shutil.which(name)]:
        parser.error(f"{missing[0]} is not on PATH. --help names the packages to install.")
    make_root(root := arguments.root.absolute())
    results = []
    for config in arguments.configs:
        with tempfile.TemporaryDirectory() as scratch:
            counts = arguments.count, arguments.tvm_count
            results.append(compare(config, root, *counts, Path(scratch)))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
