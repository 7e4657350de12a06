"""Freed memory: reused within a stage, and handed back after it, so that peaks do not add up."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from quantline.errors import QuantlineError

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as malloc.h numbers them
_WORTH_FREEING_BYTES = 2**25


def free_graphs(weight_bytes: int) -> None:
    """Free discarded graphs of that size now. They are cyclic, and hold on to their weights."""
    if weight_bytes > _WORTH_FREEING_BYTES:
        gc.collect()


def release_memory() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps freed blocks of a few megabytes


def reuse_freed_memory() -> None:
    """Keep glibc from unmapping each freed tensor, whose pages would all fault again.

    It holds for the whole process, so only the command line asks for it.
    """
    if sys.platform == "linux" and (configure := getattr(ctypes.CDLL(None), "mallopt", None)):
        configure(_MMAP_THRESHOLD, 2**24)
        configure(_TRIM_THRESHOLD, 2**26)


@contextmanager
def within_memory() -> Iterator[None]:
    """Tell a job that this machine's memory cannot hold as bad input."""
    try:
        yield
    except MemoryError as error:
        raise QuantlineError(
            f"There is not enough memory. {str(error).rstrip('.') or 'An allocation failed'}. "
            "Use a smaller input shape or batch, or a machine with more memory."
        ) from error


@contextmanager
def importing_for_good() -> Iterator[None]:
    """Spare the collector all that the block imports, which it would go through again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
