"""A project's stages one at a time, and a way to see whether a value was changed."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel

from quantline.config.load import load_config
from quantline.progress import Progress
from quantline.workflow.runner import new_run


def stages_of(job):
    """A context manager whose value runs each stage when its result is first asked for."""
    job.output.mkdir(exist_ok=True)
    return new_run(*load_config(job.config, ()), Progress())


def cached_stages(report):
    return {stage.name for stage in report.stages if stage.cached}


def frozen(value):
    """A deep copy as plain data, which later changes to `value` do not reach."""
    if isinstance(value, ir.Model):
        return ir.to_proto(value).SerializeToString()
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, BaseModel):
        return frozen(dict(value))
    if dataclasses.is_dataclass(value):
        return {f.name: frozen(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(frozen, value))
    return frozenset(value) if isinstance(value, set) else value
