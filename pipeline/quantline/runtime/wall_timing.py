"""Latency by the wall clock and in turns, for runs whose work is done by threads or a GPU."""

import statistics
import time
from collections.abc import Callable, Sequence

Run = Callable[[], object]
# Below this, a difference in latency may be only the cost of the call.
NOTICEABLE_MS = 0.2
_MIN_TURNS = 3
_GLANCE_SECONDS, _TURN_SECONDS = 0.001, 0.05
_NAP_SECONDS, _MOST_NAPS = 0.01, 50  # the system adds up other threads' time this seldom
clock = time.perf_counter


def wall_times(runs: Sequence[Run], seconds: float, threads: int) -> list[list[float]]:
    """Return each run's median milliseconds in each turn, after about `seconds` in all."""
    glances = [[_turn(run, _GLANCE_SECONDS, least=2)] for run in runs]
    is_tiny = max(map(max, glances)) < NOTICEABLE_MS
    timings: list[list[float]] = [[] for _ in runs]
    begin = clock()
    while len(timings[0]) < _MIN_TURNS or (not is_tiny and clock() - begin < seconds):
        for run, times in zip(runs, timings, strict=True):
            if threads > 1 and not is_tiny:
                wait_until_idle()
            times.append(_turn(run, _GLANCE_SECONDS if is_tiny else _TURN_SECONDS))
    return timings


def wait_until_idle() -> None:
    """Wait for a runtime's workers to stop spinning, as they would take the next one's cores."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 10:
            return


def _turn(run: Run, seconds: float, least: int = 1) -> float:
    times, begin = list[float](), clock()
    start = begin
    while len(times) < least or start - begin < seconds:
        run()
        end = clock()
        times.append(1000 * max(end - start, 1e-9))
        start = end
    return statistics.median(times[1:] or times)  # the first run wakes threads and fills caches
