"""Handing freed memory back, so that one stage's peak does not add to the next one's."""

import ctypes
import gc
import sys


def release_memory() -> None:
    gc.collect()  # graphs are cyclic, and would hold on to their weights
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps freed blocks of a few megabytes
