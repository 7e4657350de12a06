"""What every compiler back end is given, and what it gives back."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Protocol, cast

import onnx_ir as ir

from quantline.errors import QuantlineError
from quantline.graph.editing import name_of
from quantline.runtime.compilers.manifest import Device, Step, Tensor, TfliteFacts
from quantline.runtime.protocol import Runner
from quantline.targets.schema import BackendName, Target

_LONGEST_CAUSE = 400


class NotRunnableHere(QuantlineError):
    """The folder may be sound, but it is for other hardware or another runtime."""


@dataclass(frozen=True)
class Recipe:
    target: Target
    backend: BackendName
    device: Device
    arch: str | None = None
    opt_level: int | None = None
    ort_format: bool = False
    c_array: bool = False
    signed_pixels: tuple[str, ...] = ()  # uint8 inputs that a .tflite file takes as int8
    tune: float | None = None  # seconds
    earlier_build: Path | None = None  # the folder that this build will replace


@dataclass(frozen=True)
class Built:
    library: ModuleType
    steps: list[Step]
    arch: str | None = None
    notes: list[str] = field(default_factory=list)
    parts: list[ir.Model] = field(default_factory=list)  # to check where the steps cannot run
    inputs: list[Tensor] | None = None  # if the files say more of them than the model does
    outputs: list[Tensor] | None = None
    tflite: TfliteFacts | None = None


class Backend(Protocol):
    """The functions that each back end's module has."""

    def require(self, recipe: Recipe) -> None:
        """Raise if something that `build` needs is missing. It is quick."""

    def build(self, model: ir.Model, recipe: Recipe, folder: Path) -> Built: ...

    def open_step(
        self, path: Path, step: Step, library: str, arch: str | None, threads: int
    ) -> Runner: ...


def backend_named(name: BackendName) -> Backend:
    return cast(Backend, import_module(f"quantline.runtime.compilers.{name}"))


def whole_model_step(model: ir.Model, runtime: BackendName, device: Device, file: str) -> Step:
    return Step(
        runtime=runtime,
        device=device,
        file=file,
        inputs=list(map(name_of, model.graph.inputs)),
        outputs=list(map(name_of, model.graph.outputs)),
    )


def require_extra(extra: str, *modules: str) -> None:
    if not any(map(find_spec, modules)):
        raise QuantlineError(f"The {extra} back end is not installed. {_install(extra)}")


def import_extra(extra: str, module: str) -> ModuleType:
    require_extra(extra, module)
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        raise QuantlineError(
            f"{module} is installed but does not load: {cause_of(error)} {_install(extra)}"
        ) from error


def _install(extra: str) -> str:
    return f'In a clone of Quantline, run: pip install ".[{extra}]"'


def cause_of(error: object) -> str:
    """Put the end of an error on one line: compilers give the cause after their call stack."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return f"…{text[-_LONGEST_CAUSE:]}." if len(text) > _LONGEST_CAUSE else f"{text}."


@contextmanager
def failing_as(
    what: str, remedy: str, kind: type[QuantlineError] = QuantlineError
) -> Iterator[None]:
    """Turn any exception into a `QuantlineError`, as a compiler's share no base class."""
    try:
        yield
    except QuantlineError:
        raise
    except Exception as error:
        raise kind(f"{what}: {cause_of(error)} {remedy}") from error
