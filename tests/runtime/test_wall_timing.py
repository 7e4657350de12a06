"""Timing in turns, by a clock that only the runs move."""

from itertools import groupby

import pytest

from quantline.runtime import wall_timing


@pytest.fixture
def events(monkeypatch):
    """Each event is a name, and the seconds that it took."""
    events = []
    monkeypatch.setattr(wall_timing, "clock", lambda: sum(seconds for _, seconds in events))
    monkeypatch.setattr(wall_timing, "wait_until_idle", lambda: events.append(("wait", 0)))
    monkeypatch.setattr(wall_timing, "NOTICEABLE_MS", 0.2)
    return events


def timed(events, milliseconds, threads):
    def runner(name, cost):
        def run():
            is_cold = not events or events[-1][0] != name
            events.append((name, cost / 1000 * (1 + is_cold)))

        return run

    timings = wall_timing.wall_times(list(map(runner, "ab", milliseconds)), 0.1, threads)
    return timings, [name for name, _ in groupby(name for name, _ in events)]


def test_threads_come_to_rest_before_each_turn_and_its_first_run_does_not_count(events):
    timings, order = timed(events, (20, 10), threads=2)
    assert timings == [pytest.approx([20] * 3), pytest.approx([10] * 3)]
    assert order == ["a", "b", *["wait", "a", "wait", "b"] * 3]


def test_a_tiny_model_is_timed_in_milliseconds_and_without_waiting(events):
    timings, order = timed(events, (0.1, 0.05), threads=2)
    assert timings == [pytest.approx([0.1] * 3), pytest.approx([0.05] * 3)]
    assert "wait" not in order
    assert wall_timing.clock() < 0.01
