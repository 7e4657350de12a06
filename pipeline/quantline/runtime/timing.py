"""Latency, measured so that a busy machine slows all candidates alike."""

import json
import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from quantline.runtime.onnxruntime import Runner, Session
from quantline.signature import Feed

_MIN_ROUNDS, _MAX_ROUNDS = 3, 200


def median_latencies(runs: Sequence[tuple[Runner, Feed]], seconds: float = 1.5) -> list[float]:
    """Milliseconds for each run, taking turns for about `seconds` after a warm-up."""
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


def kernel_times(model: bytes, feed: Feed, runs: int = 7) -> dict[str, float]:
    """Milliseconds on one thread for each type of kernel in a small model: the best of `runs`."""
    with tempfile.TemporaryDirectory() as folder:
        session = Session(model, "a layer", threads=1, profile_in=Path(folder))
        for _ in range(runs):
            session.run(feed)
        events = json.loads(session.end_profile().read_text("utf-8"))
    best: dict[tuple[str, str], float] = {}
    for event in events:
        if event["name"].endswith("_kernel_time"):
            kernel = (event["args"]["op_name"], event["name"])
            best[kernel] = min(best.get(kernel, math.inf), event["dur"] / 1000)
    totals: dict[str, float] = defaultdict(float)
    for (op_type, _), milliseconds in best.items():
        totals[op_type] += milliseconds
    return totals
