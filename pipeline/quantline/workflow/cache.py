"""The stage cache, which skips a stage whose inputs and outputs are unchanged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

import quantline_transformers
from quantline.files import digest, file_digest, write_atomically
from quantline.graph.io import data_file, output_digest, weight_files

_LIBRARIES = ("quantline", "onnx", "onnxruntime", "onnx-ir", "onnxscript", "numpy")


class Outcome(BaseModel):
    """What a stage tells the user. Subclasses add what a cached run must remember."""

    summary: str
    warnings: list[str] = []
    cached: bool = False


_Outcome = TypeVar("_Outcome", bound=Outcome)


class _Record(BaseModel):
    key: str
    files: list[str]
    outcome: dict[str, Any]


def versions() -> dict[str, str]:
    found = {}
    for library in _LIBRARIES:
        try:
            found[library] = version(library)
        except PackageNotFoundError:  # a build under another name, such as onnxruntime-gpu
            found[library] = getattr(
                __import__(library.replace("-", "_")), "__version__", "unknown"
            )
    return found


@cache
def code_digest() -> str:
    """Hash our sources, since all installs from git share one version number."""
    roots = (Path(__file__).parents[1], Path(quantline_transformers.__file__).parent)
    sources = [file_digest(path) for root in roots for path in sorted(root.rglob("*.py"))]
    return digest(sources, versions())


@dataclass(frozen=True)
class StageCache:
    folder: Path
    force: bool
    libraries: Sequence[Path] = ()
    also_reads: object = None  # what every key holds, besides a stage's own `reads`

    def environment(self) -> str:
        """Hash all the code that runs: ours, and the user's operator libraries."""
        return digest(code_digest(), list(map(file_digest, self.libraries)))

    def record(self, stage: str) -> Path:
        return self.folder / f"{stage}.json"

    def run(
        self,
        stage: str,
        reads: object,
        writes: Sequence[Path],
        kind: type[_Outcome],
        compute: Callable[[], _Outcome],
        still_holds: Callable[[_Outcome], bool] = lambda _: True,
    ) -> _Outcome:
        """Return the recorded outcome if `reads` and `writes` still match it. Else `compute`."""
        key, path = digest(self.environment(), reads, self.also_reads), self.record(stage)
        if not self.force and path.is_file() and all(file.is_file() for file in writes):
            try:
                record = _Record.model_validate_json(path.read_bytes())
                if record.key == key and record.files == [output_digest(file) for file in writes]:
                    outcome = kind.model_validate(record.outcome | {"cached": True})
                    if still_holds(outcome):
                        return outcome
            except ValidationError:
                pass  # a damaged record only costs a rerun
        outcome = compute()
        for file in writes if path.is_file() else ():
            if data_file(file).is_file() and not weight_files(file):  # of an earlier, larger model
                data_file(file).unlink()
        files = [output_digest(file) for file in writes]
        record = _Record(key=key, files=files, outcome=outcome.model_dump(mode="json"))
        write_atomically(path, record.model_dump_json())
        return outcome
