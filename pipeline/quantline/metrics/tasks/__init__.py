"""Task metrics. Each is a module with a `make_metric`, named in the config's `METRICS`."""

from importlib import import_module

from quantline.config.plugins import is_reference
from quantline.config.schema import METRICS, Config
from quantline.data.labels import Labels
from quantline.metrics.tasks.base import Task, TaskMetric
from quantline.metrics.tasks.user import UserMetric
from quantline.signature import Outputs


def choose_metric(config: Config, labels: Labels, outputs: Outputs) -> TaskMetric:
    """Make the config's metric, or guess one from the float model's outputs on one item."""
    settings = config.evaluation_parameters
    task = Task(settings.metric, outputs, labels, settings.labels is not None)
    if task.metric and is_reference(task.metric):
        return UserMetric(config, task)
    guess = "detections" if "boxes" in task.kinds.values() and not task.has_label_file else "top1"
    module = import_module(f"{__name__}.{METRICS[task.metric or guess]}")
    metric: TaskMetric = module.make_metric(task)
    return metric
