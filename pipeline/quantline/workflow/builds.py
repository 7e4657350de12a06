"""A conversion's compiled folders: which ones are its own, and their removal."""

from contextlib import suppress
from pathlib import Path

from quantline.runtime.compilers.manifest import MANIFEST, own_manifest
from quantline.workflow.files import OutputFiles

TUNING = "tuning.json"  # it does not depend on the weights, so it outlives its build


def built_files(files: OutputFiles) -> list[Path]:
    """List the files of this prefix's builds, each manifest after the files that it lists."""
    found = []
    for folder in filter(None, (files.compiled, files.compiled_apart)):
        if (manifest := own_manifest(folder)) and manifest.source == files.quantized.name:
            paths = [folder / name for name in (*manifest.files, MANIFEST)]
            found += [path for path in paths if path.parent == folder or _is_real(path.parent)]
    return found


def remove_builds(files: OutputFiles) -> None:
    """Delete those files, and the folders that this leaves empty. Tuning records are set aside."""
    paths = built_files(files)
    for path in paths:
        if path.name == TUNING and path.is_file():
            (files.records / TUNING).write_bytes(path.read_bytes())
        path.unlink(missing_ok=True)
    for folder in sorted({path.parent for path in paths}, reverse=True):
        with suppress(OSError):  # it holds the user's files too
            folder.rmdir()


def _is_real(folder: Path) -> bool:
    return folder.is_dir() and not folder.is_symlink()
