"""Times several models side by side, so that all meet the same noise."""

import random
import time

import numpy as np

from benchmarks.cache import Feed
from benchmarks.runtime import Model

LEAST_ROUNDS = 8
SECONDS_PER_MODEL = 1.5
TURN_SECONDS = 0.05


def measure_milliseconds(models: dict[str, Model], feed: Feed) -> dict[str, float]:
    """Noise only ever adds time, so each figure is the lower quartile of the model's turns."""
    for model in models.values():
        model.run(feed)  # the first run allocates
    turns: dict[str, list[float]] = {name: [] for name in models}
    order, shuffler = list(models), random.Random(0)
    deadline = time.perf_counter() + SECONDS_PER_MODEL * len(models)
    while len(turns[order[0]]) < LEAST_ROUNDS or time.perf_counter() < deadline:
        shuffler.shuffle(order)
        for name in order:
            turns[name].append(_fastest_in_turn(models[name], feed))
    return {name: 1000 * float(np.quantile(times, 0.25)) for name, times in turns.items()}


def _fastest_in_turn(model: Model, feed: Feed) -> float:
    # A quick model repeats, as its first run finds the CPU's caches filled by the model before.
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        # This clock stops while another process runs, and covers a runtime's own worker thread.
        started = time.process_time()
        model.run(feed)
        times.append(time.process_time() - started)
    return min(times)
