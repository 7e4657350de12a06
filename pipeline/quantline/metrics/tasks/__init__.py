"""Task metrics. Each is a module with a `make_metric`, named in the config's `METRICS`."""

from importlib import import_module
from typing import Any

from quantline.config.plugins import is_reference
from quantline.config.schema import METRICS
from quantline.metrics.tasks.base import Task
from quantline.metrics.tasks.decisions import Decisions
from quantline.metrics.tasks.guess import guess_task
from quantline.metrics.tasks.user import UserMetric


def find_decisions(task: Task) -> Decisions[Any] | None:
    """Make the config's metric, or else the one that the outputs suggest, if they do."""
    if task.metric and is_reference(task.metric):
        return UserMetric(task)
    guess = None if task.metric else guess_task(task)
    # Labels that fit no guess are class indices, and `top1` says why they do not fit.
    name = task.metric or (guess.metric if guess else "top1" if task.truth.path else None)
    if name is None:
        return None
    decisions: Decisions[Any] = import_module(f"{__name__}.{METRICS[name]}").make_metric(task, name)
    decisions.guess = guess
    return decisions
