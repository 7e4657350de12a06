"""Runs TVM's CPU kernels on a given number of threads.

TVM keeps a pool for each calling thread, whose size is fixed at its first use. Left alone, it takes
half of an x86 machine's cores, and pins the workers and the caller to them.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib import import_module
from typing import Any

from quantline.parallel import CORES

_SHARE_ALL_CORES = -3  # TVM's kSpecifyThreadShareAllCore
# An idle worker yields this often before it sleeps: a few milliseconds, which bridge the gaps
# between kernels. TVM's 300,000 would hold each core for long after a run.
_SPINS = 10_000
_caller = threading.local()


class Workers:
    def __init__(self, threads: int) -> None:
        os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", str(_SPINS))
        function = import_module("tvm").get_global_func
        self._threads, self._in_use = threads, function("runtime.NumThreads")
        self._configure = function("runtime.config_threadpool")

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        if self._claim_pool():
            return function(*arguments)
        # Other code has made this thread's pool, and too small. A new thread gets a new one.
        return self._aside.submit(function, *arguments).result()

    @cached_property
    def _aside(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, initializer=self._claim_pool)

    def _claim_pool(self) -> bool:
        """Set the calling thread's pool to our count. Tell whether it is large enough."""
        # Asking for the count makes the pool, so the first call must come after configuring.
        if hasattr(_caller, "has_pool") and self._in_use() == self._threads:
            return True
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
        # The list's length sizes a new pool, and every thread may then run on any core in it.
        size = max(self._threads, CORES, len(cores))
        self._configure(_SHARE_ALL_CORES, self._threads, [str(c) for c in (cores * size)[:size]])
        _caller.has_pool = True
        return bool(self._in_use() == self._threads)
