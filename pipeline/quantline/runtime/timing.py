"""Latency in CPU time and in turns, so that a busy machine hardly changes it."""

import math
import sys
import time
from collections.abc import Callable, Sequence

from quantline.runtime.protocol import Runner
from quantline.signature import Feed

_MIN_ROUNDS, _MAX_ROUNDS = 3, 100
_SECONDS = 0.35
_TURN_MS, _MOST_REPEATS = 0.5, 8
# Windows counts a thread's time in steps of 16 ms.
cpu_seconds = time.perf_counter if sys.platform == "win32" else time.thread_time


def time_in_turns(
    runs: Sequence[tuple[Runner, Feed]], clock: Callable[[], float] | None = None
) -> list[list[float]]:
    """Return the milliseconds of each run in each round. The sessions must use one thread."""
    clock = clock if clock and sys.platform != "win32" else cpu_seconds
    timings: list[list[float]] = [[] for _ in runs]
    begin, repeats = clock(), 1
    for done in range(_MAX_ROUNDS):
        if done >= _MIN_ROUNDS and clock() - begin > _SECONDS:
            break
        for (session, feed), times in zip(runs, timings, strict=True):
            start = clock()
            for _ in range(repeats):
                session.run(feed)
            times.append(1000 * max(clock() - start, 1e-9) / repeats)
        if done == 1:  # a quick model runs again and again, and finds its weights in the caches
            repeats = min(math.ceil(_TURN_MS / max(times[-1] for times in timings)), _MOST_REPEATS)
    # The first round warms up. Of three, the median leaves it out.
    return [times[len(times) > _MIN_ROUNDS :] for times in timings]
