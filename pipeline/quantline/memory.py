"""Freed memory: reused within a stage, and handed back after it, so that peaks do not add up."""

import ctypes
import gc
import sys

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # as malloc.h numbers them


def release_memory() -> None:
    gc.collect()  # graphs are cyclic, and would hold on to their weights
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps freed blocks of a few megabytes


def reuse_freed_memory() -> None:
    """Keep glibc from unmapping each freed tensor, whose pages would all fault again.

    It holds for the whole process, so only the command line asks for it.
    """
    if sys.platform == "linux" and (configure := getattr(ctypes.CDLL(None), "mallopt", None)):
        configure(_MMAP_MAX, 0)
        configure(_TRIM_THRESHOLD, 2**30)
