"""`manifest.json`: what a compiled folder holds, and how it was checked."""

import json
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import (
    BaseModel,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
)

from quantline.errors import QuantlineError
from quantline.files import file_digest, shown
from quantline.signature import Array
from quantline.targets.schema import BackendName

MANIFEST, FORMAT_VERSION = "manifest.json", 1
BENCH_FILE = "bench.npz"  # only `quantline bench` reads it
Device = Literal["cpu", "cuda"]
# No leading dot, and no folder but that of samples: these are joined to the folder, and deleted.
FileName = Annotated[str, Field(pattern=r"^(calibration_[0-9]+/)?[A-Za-z0-9_][A-Za-z0-9_.-]*$")]


class Tensor(BaseModel):
    name: str
    dtype: str
    shape: tuple[int | None, ...] | None  # None if even the rank is unknown
    # Of a .tflite file's ports: real = (integer − zero_point) × scale.
    layout: str | None = None
    scale: float | None = None
    zero_point: int | None = None

    @model_serializer(mode="wrap")
    def _given_fields(self, dump: SerializerFunctionWrapHandler) -> dict[str, object]:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}

    def real(self, array: Array) -> Array:
        if self.scale is None or self.zero_point is None:
            return array
        return np.asarray((array.astype(np.float32) - self.zero_point) * self.scale)


class MicroCheck(BaseModel):
    """What TFLite Micro's interpreter made of the file, on this machine."""

    ran: bool = False
    arena_bytes: int | None = None
    sqnr_db: float | None = None  # against LiteRT, on one input
    reason: str | None = None  # why it did not run


class CpuOperator(BaseModel):
    name: str
    op_type: str
    reason: str


class NpuReport(BaseModel):
    """vela's placement and estimates."""

    arch: str
    npu_operators: int
    cpu_operators: list[CpuOperator]
    share: float  # of the operators, on the NPU
    cycles: int
    megahertz: float
    milliseconds: float
    memory_bytes: dict[str, int]  # by kind: SRAM, flash or DRAM
    operators: list[str]  # that the compiled file needs registered


class TfliteFacts(BaseModel):
    operators: dict[str, int]  # the ones to register, each with its count
    float_nodes: list[str]
    micro: MicroCheck | None = None
    npu: NpuReport | None = None


class Step(BaseModel):
    """One file to run. The steps run in order, and pass tensors on by name."""

    runtime: BackendName
    device: Device
    file: FileName
    inputs: list[str]
    outputs: list[str]
    nodes: list[str] = []  # of a partitioned model
    cpu: str | None = None  # LLVM's name of the CPU whose instructions the file uses


class Comparison(BaseModel):
    """How near the folder came to onnxruntime's results for the whole model, and its speed."""

    ran: Literal["compiled", "parts"]  # parts: the ONNX graphs behind the steps, on the CPU
    input: Literal["sample", "random"]
    sqnr_db: dict[str, float]  # by output
    matches: bool
    samples: int = 1
    # By the wall clock, where the folder itself ran.
    latency_ms: float | None = None
    float_latency_ms: float | None = None  # of the float model, in onnxruntime on the CPU
    threads: int | None = None
    cpu: str | None = None
    is_target: bool | None = None  # whether the folder is for a machine like the one that timed it
    warning: str | None = None  # the one of `notes` that says it is slower, and what is faster


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    generator: Literal["quantline"]
    source: str | None  # the model file's name
    target: str
    backend: BackendName | Literal["none"]  # none: it is for the vendor's tool
    device: Device
    arch: str | None
    library: str
    library_version: str
    quantized: bool
    inputs: list[Tensor]
    outputs: list[Tensor]
    steps: list[Step]
    files: dict[FileName, str]  # to SHA-256
    comparison: Comparison | None = None
    tflite: TfliteFacts | None = None
    notes: list[str] = []


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise QuantlineError(
            f"Cannot read {shown(path)}: {error.strerror}. "
            "Give a folder that `quantline compile` wrote."
        ) from error
    except ValueError:
        fields = None
    is_ours = isinstance(fields, dict) and fields.get("generator") == "quantline"
    if is_ours and fields.get("format_version") != FORMAT_VERSION:
        raise QuantlineError(
            f"{shown(path)} has format version {fields.get('format_version')}, and this Quantline "
            f"reads version {FORMAT_VERSION}. Compile the model again, into a new folder."
        )
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise QuantlineError(
            f"{shown(path)} is damaged, or is not Quantline's. "
            "Compile the model again, into a new folder."
        ) from error


def own_manifest(folder: Path) -> Manifest | None:
    """Return the folder's manifest, or None if Quantline did not write it."""
    try:
        return read_manifest(folder)
    except QuantlineError:
        return None


def damaged_files(folder: Path, manifest: Manifest) -> list[str]:
    return [
        name
        for name, recorded in manifest.files.items()
        if not (folder / name).is_file() or file_digest(folder / name) != recorded
    ]
