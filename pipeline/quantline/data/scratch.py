"""Temporary folders, which the next run removes if their own run was killed."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX, _LOCK, _FILES = "quantline-scratch-", "lock", "files"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield an empty folder. Its lock says that it is in use, and dies with the process."""
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name, FileLock(Path(name, _LOCK)):
        (folder := Path(name, _FILES)).mkdir()
        yield folder


def remove_abandoned() -> None:
    """Delete the scratch folders of killed runs. Other users' cannot be entered, and stay."""
    for root in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError, Timeout):
            # One without that subfolder may be about to take its lock.
            if not root.is_symlink() and (root / _FILES).is_dir():
                with FileLock(root / _LOCK, timeout=0):
                    pass
                shutil.rmtree(root)
