"""The plan: all that is decided about a quantized model, as data."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from quantline.calibrate.methods.base import DEFAULT_PERCENTILE
from quantline.files import digest
from quantline.targets.schema import (
    LEAST_OPSET,
    PER_AXIS_OPSET,
    WIDE_TYPES_OPSET,
    ActivationType,
    bits_of,
)

FORMAT_VERSION = 1

# int8 and int16 read quantized inputs of that width. dynamic quantizes its input by that input's
# own range. int8_weights and int4_weights store such weights and compute in float.
_Integer = Literal["int8", "int16", "dynamic"]
_Float = Literal["bfloat16", "bfp16", "float16", "float32"]
Precision = Literal[_Integer, "int8_weights", "int4_weights", _Float]
STATIC_PRECISIONS = ("int8", "int16")
INTEGER_PRECISIONS = (*STATIC_PRECISIONS, "dynamic")
FLOAT_PRECISIONS = ("float16", "float32")
Bits = Literal[8, 16]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class NodeChoice(Record):
    precision: Precision
    reason: str  # only for people to read
    origin: str | None = None  # the config key that asked for it


class TensorPlan(Record):
    """A tensor's grid: real = (integer − zero_point) · scale."""

    dtype: ActivationType
    scale: float
    zero_point: int
    source: Literal["measured", "derived", "constant", "fixed", "loaded"] = "measured"
    derived_from: str | None = None


class Widths(Record):
    """What is asked of one node: the bits of its inputs, by position, and of its result."""

    inputs: dict[int, Bits] = {}
    output: Bits | None = None


class Choices(Record):
    """What the user or a search decides. The rest of a plan follows from these."""

    nodes: dict[str, NodeChoice] = {}
    range_method: str = "mse"
    tensor_methods: dict[str, str] = {}
    percentile: float = Field(default=DEFAULT_PERCENTILE, ge=0.5, le=1)
    per_channel: bool = True
    limit_pairs: bool = False  # adjacent weights sum to 128 at most, so that no kernel saturates
    correct_bias: bool = True
    compensate: bool = False  # round the weights with GPTQ
    dynamic: bool = False
    per_row: list[str] = []  # dynamic layers that find a range for each token or other row
    integer_scores: list[str] = []  # products of queries and keys that are dynamic
    integer_recurrent: list[str] = []  # LSTM, GRU and RNN layers that are dynamic
    short_convolutions: list[str] = []  # those that get a second axis, if they compute in float
    equalized: dict[str, list[float]] = {}  # a layer's input → what its channels are divided by
    centered: list[str] = []  # inputs that lose each channel's mean, if their layers are dynamic
    forced: list[str] = []  # nodes that the user wants in integers
    widths: dict[str, Widths] = {}  # by node
    widened: list[str] = []  # tensors that the search gave 16 bits
    weight_bits: dict[str, Literal[4, 16]] = {}  # by layer; 8 for the others
    unsigned_weights: bool = False  # 8-bit weights are stored around 128
    rearranges_channels: bool = False  # they may be reordered and added, as suits onnxruntime
    # False in the plans of releases that left bodies, recurrent layers and Einsum in float.
    reaches_all_layers: bool = False
    integer_only: bool = False  # the graph was prepared for that
    rounded: dict[str, Bits] = {}  # tensors that are integers for every reader, such as outputs
    loaded_tensors: dict[str, TensorPlan] = {}  # the scales of a QAT import
    loaded_weights: dict[str, list[float]] = {}  # and those of its weights

    @property
    def key(self) -> str:
        """A hash that two sets of choices share if they give the same model."""
        content = self.model_dump(exclude={"nodes", "equalized"})
        nodes = {name: choice.precision for name, choice in self.nodes.items()}
        # A float's hash is the same in every process, and far quicker than its text.
        factors = {name: hash(tuple(values)) for name, values in self.equalized.items()}
        return digest(content, nodes, factors)


class Step(Record):
    """One thing that the search tried, measured on the samples kept for choosing."""

    name: str
    kept: bool
    reason: str
    sqnr_db: float | None = None
    relative_time: float | None = None  # of the float model's, in the same trials
    choice: str = "nodes"  # the field of `Choices` that it sets
    offer: str | None = None  # the key that would make the search keep it, at a cost


class NodePlan(Record):
    op_type: str
    precision: Precision
    reason: str
    inputs: tuple[int, ...] = ()  # positions that are read as integers
    integer_output: bool = False
    fused_into: str | None = None
    is_hard_sigmoid: bool = False  # a Sigmoid that the NPU approximates

    @property
    def is_integer(self) -> bool:
        return self.precision in INTEGER_PRECISIONS


class Plan(Record):
    format_version: int = FORMAT_VERSION
    target: str
    activation_dtype: ActivationType
    symmetric: bool
    effort: Literal["fast", "default", "max"] = "default"
    graph: str = ""  # a hash of the nodes that the choices refer to
    job: str = ""  # a hash of all that the search read
    steps: list[Step] = []
    candidates_seen: int = 0  # models that the search scored on samples of data_dir
    choices: Choices
    nodes: dict[str, NodePlan]
    tensors: dict[str, TensorPlan]
    offsets: dict[str, list[float]] = {}  # a dynamic layer → what is subtracted from its input

    def scale_owner(self, tensor: str) -> str:
        """Return the tensor whose range gives this one its scale."""
        planned = self.tensors.get(tensor)
        return (planned and planned.derived_from) or tensor

    @property
    def integer_nodes(self) -> set[str]:
        return {name for name, node in self.nodes.items() if node.is_integer}

    @property
    def score_products(self) -> list[str]:
        return [n for n in self.choices.integer_scores if self.nodes[n].precision == "dynamic"]

    @property
    def needs_wide_types(self) -> bool:
        has_16_bits = any(bits_of(tensor.dtype) > 8 for tensor in self.tensors.values())
        return has_16_bits or bool(self.choices.weight_bits)

    @property
    def least_opset(self) -> int:
        if self.needs_wide_types:
            return WIDE_TYPES_OPSET
        return PER_AXIS_OPSET if self.choices.per_channel else LEAST_OPSET
