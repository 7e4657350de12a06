"""Detection: how many of the float model's boxes the quantized model finds too."""

from quantline.errors import QuantlineError
from quantline.metrics.boxes import form_of
from quantline.metrics.tasks.agreement import Agreement
from quantline.metrics.tasks.base import Task, TaskMetric


def make_metric(task: Task) -> TaskMetric:
    boxes = [name for name, kind in task.kinds.items() if kind == "boxes"]
    boxes = boxes or [name for name in task.kinds if form_of(task.outputs[name])]
    if not boxes:
        raise QuantlineError(
            f"detections needs an output of [N, 5 + classes] or [4 + classes, N] with scores "
            f"in 0–1, or of [N, 6], but {task.shapes}. Use your own metric, as module:function."
        )
    return Agreement({boxes[0]: "boxes"})
