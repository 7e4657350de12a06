"""Latency, measured so that a busy machine slows all candidates alike."""

import statistics
import time
from collections.abc import Sequence

from quantline.runtime.session import Session
from quantline.signature import Feed

_MIN_ROUNDS, _MAX_ROUNDS = 3, 200


def median_latencies(sessions: Sequence[Session], feed: Feed, seconds: float = 1.5) -> list[float]:
    """Milliseconds a run for each session, taking turns for about `seconds` after a warm-up."""
    for session in sessions:
        session.run(feed)
    timings: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + seconds
    for done in range(_MAX_ROUNDS):
        if done >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for session, times in zip(sessions, timings, strict=True):
            start = time.perf_counter()
            session.run(feed)
            times.append(time.perf_counter() - start)
    return [1000 * statistics.median(times) for times in timings]
