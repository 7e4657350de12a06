"""Telling samples from what lies beside them: documents, labels, and the litter of file systems."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from quantline.files import STAGES_FOLDER, unreadable, without_outputs

NUMPY_SUFFIXES = (".npy", ".npz")
STRAY_NAMES = frozenset({"thumbs.db", "readme", "license", "licence", "labels"})
_STRAY_SUFFIXES = frozenset(
    (
        *(".txt", ".md", ".rst", ".html", ".htm", ".log", ".pdf", ".rtf", ".doc", ".docx", ".odt"),
        *(".json", ".jsonl", ".csv", ".tsv", ".xml", ".list", ".lst", ".names", ".xls", ".xlsx"),
        *(".yaml", ".yml", ".ini", ".toml", ".cfg", ".cache", ".ods", ".md5", ".sha1", ".sha256"),
        *(".onnx", ".tflite", ".py", ".pyc", ".ipynb", ".sh", ".bat", ".ps1", ".lnk", ".url"),
        *(".zip", ".tar", ".gz", ".tgz", ".7z", ".rar", ".bak", ".orig", ".tmp", ".part"),
        # Samples, perhaps, but read as raw tensors they would be noise.
        *(".pt", ".pth", ".pkl", ".pickle", ".safetensors", ".h5", ".hdf5", ".mat", ".parquet"),
        *(".gif", ".heic", ".heif", ".avif", ".svg", ".dcm", ".mp4", ".avi", ".mov", ".mkv"),
    )
)
_TENSOR_SUFFIXES = (*NUMPY_SUFFIXES, ".bin", ".raw", ".dat", ".rgb", ".bgr", ".yuv", ".gray")
_LABELS = re.compile(r"(.+[_.-])?(labels?|targets|classes)|labels?[_.-]\D.*|y(_?(train|test|val))?")
# What a NAS, Windows, macOS or Python leaves behind. WSL shows an NTFS stream as `a.npy:Zone…`.
_LITTER = re.compile(
    r"[.].*|~\$.*|.*~|.*zone\.identifier.*|.*[:\uf03a](com\.|user\.|encryptable|afp_).*"
    r"|@(eadir|recycle|recently-snapshot|tmp)|#(recycle|snapshot)|\$recycle\.bin|icon\r"
    r"|__macosx|__pycache__|lost\+found|system volume information",
    re.IGNORECASE | re.DOTALL,
)


def is_litter(name: str) -> bool:
    return bool(_LITTER.fullmatch(name))


def files_under(folder: Path, visited: set[Path] | None = None) -> Iterator[Path]:
    """Yield all files but litter and our working folders'. Follow links to a folder once."""
    visited = set() if visited is None else visited
    visited.add(folder.resolve())
    try:
        paths = sorted(path for path in folder.iterdir() if not is_litter(path.name))
    except OSError as error:
        raise unreadable(folder, error, "Check its permissions.") from error
    for path in without_outputs(folder, paths):
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited and not (path / STAGES_FOLDER).is_dir():
            yield from files_under(path, visited)


def is_stray(path: Path, folder: Path) -> bool:
    parts = [part.lower() for part in path.relative_to(folder).parts]
    has_suffix = path.suffix.lower() in _STRAY_SUFFIXES or path.name.endswith(".onnx.data")
    return has_suffix or not STRAY_NAMES.isdisjoint(parts)


def likely_tensors(files: Sequence[Path]) -> list[Path]:
    """Drop arrays of labels. Where most files have a tensor's suffix, drop the others.

    Raw files have no suffix of their own, so among many of those any file may be one.
    """
    kept = [path for path in files if not _LABELS.fullmatch(path.stem.lower())] or list(files)
    usual = [path for path in kept if path.suffix.lower() in _TENSOR_SUFFIXES]
    return usual if 2 * len(usual) >= len(kept) else kept
