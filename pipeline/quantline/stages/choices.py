"""The choices that the config and the target make before anything is measured."""

from quantline.calibrate.methods.base import DEFAULT_PERCENTILE
from quantline.quantize.plan import Choices, NodeChoice
from quantline.quantize.selection import select_nodes
from quantline.runtime.host import saturates
from quantline.stages.job import Job

_METHOD_NAMES = {"default": "mse", "max": "minmax", "entropy": "kl"}


def initial_choices(job: Job) -> Choices:
    calibration, settings = job.config.calibration_parameters, job.config.quantization_parameters
    method = _METHOD_NAMES.get(calibration.calibration_type, calibration.calibration_type)
    if calibration.calibration_type == "max" and calibration.max_percentile:
        method = "percentile"
    nodes: dict[str, NodeChoice] = {}
    for pattern in settings.exclude:
        choice = NodeChoice(precision="float32", reason=f"excluded by {pattern!r} in the config")
        selected = select_nodes(job.model, pattern, job.absorbed)
        nodes |= dict.fromkeys(selected, choice)
        if not selected:
            message = f"no effect for {pattern!r}, as the prepared graph has no such node."
            job.warnings.append(job.config.about("exclude", message))
    weights = job.target.weights
    return Choices(
        nodes=nodes,
        range_method=method,
        percentile=calibration.max_percentile or DEFAULT_PERCENTILE,
        per_channel=(settings.weight_granularity or weights.granularity) == "channel",
        limit_pairs=weights.limit_pairs == "always"
        or (weights.limit_pairs == "if_host_saturates" and saturates()),
    )
