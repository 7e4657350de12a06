"""The plan: all that is decided about a quantized model, as data."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from quantline.calibrate.methods.base import DEFAULT_PERCENTILE
from quantline.targets.schema import ActivationType

FORMAT_VERSION = 1

# int8 reads quantized inputs. dynamic quantizes its input by that input's own range.
# int8_weights stores 8-bit weights and computes in float.
Precision = Literal["int8", "dynamic", "int8_weights", "float32"]
INTEGER_PRECISIONS = ("int8", "dynamic")


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class NodeChoice(Record):
    precision: Precision
    reason: str


class Choices(Record):
    """What the user or a search decides. The rest of a plan follows from these."""

    nodes: dict[str, NodeChoice] = {}
    range_method: str = "mse"
    tensor_methods: dict[str, str] = {}
    percentile: float = Field(default=DEFAULT_PERCENTILE, ge=0.5, le=1)
    per_channel: bool = True
    limit_pairs: bool = False
    correct_bias: bool = True
    compensate: bool = False
    dynamic: bool = False
    per_row: list[str] = []  # dynamic layers that find a range for each row, such as each token
    equalized: dict[str, list[float]] = {}  # a layer's input → what its channels are divided by

    def but(self, **changes: object) -> "Choices":
        return self.model_copy(update=changes)


class Step(Record):
    """One thing that the search tried, measured on the samples kept for choosing."""

    name: str
    kept: bool
    reason: str
    sqnr_db: float | None = None
    choice: str = "nodes"  # the field of `Choices` that it sets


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
    effort: Literal["fast", "default", "max"] = "default"
    graph: str = ""  # a hash of the nodes that the choices refer to
    job: str = ""  # a hash of all that the search read
    steps: list[Step] = []
    choices: Choices
    nodes: dict[str, NodePlan]
    tensors: dict[str, TensorPlan]
