"""Latency, measured so that a busy machine slows all candidates alike."""

import statistics
import time
from collections.abc import Sequence

from quantline.runtime.protocol import Runner
from quantline.signature import Feed

_MIN_ROUNDS, _MAX_ROUNDS = 3, 200


def median_latencies(runs: Sequence[tuple[Runner, Feed]], seconds: float = 1.5) -> list[float]:
    """Time the runs in turns for about `seconds`, after a warm-up. Return milliseconds."""
    for session, feed in runs:
        session.run(feed)
    timings: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + seconds
    for done in range(_MAX_ROUNDS):
        if done >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for (session, feed), times in zip(runs, timings, strict=True):
            start = time.perf_counter()
            session.run(feed)
            times.append(time.perf_counter() - start)
    return [1000 * statistics.median(times) for times in timings]
