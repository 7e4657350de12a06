"""Lets one run at a time write a set of outputs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from quantline.files import remove_leftovers, unwritable
from quantline.progress import Progress
from quantline.workflow.files import OutputFiles


@contextmanager
def holding(files: OutputFiles, progress: Progress) -> Iterator[None]:
    """Hold the lock. The system frees it if its holder dies, so a killed run blocks no other."""
    lock = FileLock(files.lock)
    try:
        files.lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            start = time.perf_counter()
            progress.stage_started("waiting for another run that writes the same files")
            lock.acquire()
            progress.stage_finished("wait", time.perf_counter() - start, "for another run", False)
    except OSError as error:
        raise unwritable(
            files.quantized.parent if files.in_working_dir else files.lock, error
        ) from error
    try:
        files.records.mkdir(parents=True, exist_ok=True)  # it tells a listing which files are ours
        for path in files.all():
            remove_leftovers(path)
        yield
    finally:
        lock.release()
