"""The plan: all that is decided about a quantized model, as data."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from quantline.calibrate.methods.base import DEFAULT_PERCENTILE
from quantline.targets.schema import ActivationType

FORMAT_VERSION = 1

# int8 reads quantized inputs. int8_weights stores 8-bit weights and computes in float.
Precision = Literal["int8", "int8_weights", "float32"]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class NodeChoice(Record):
    precision: Precision
    reason: str


class Choices(Record):
    """What the user or a search decides. The rest of a plan follows from these."""

    nodes: dict[str, NodeChoice] = {}
    range_method: str = "mse"
    percentile: float = DEFAULT_PERCENTILE
    per_channel: bool = True
    limit_pairs: bool = False
    correct_bias: bool = True


class NodePlan(Record):
    op_type: str
    precision: Precision
    reason: str
    inputs: tuple[int, ...] = ()  # positions that are read as integers
    integer_output: bool = False
    fused_into: str | None = None


class TensorPlan(Record):
    """real = (integer − zero_point) · scale"""

    dtype: ActivationType
    scale: float
    zero_point: int
    source: Literal["measured", "derived", "constant"] = "measured"
    derived_from: str | None = None


class Plan(Record):
    format_version: int = FORMAT_VERSION
    target: str
    choices: Choices
    nodes: dict[str, NodePlan]
    tensors: dict[str, TensorPlan]
