"""The form of a target table, and finding one by name or path."""

from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from quantline.errors import QuantlineError, did_you_mean
from quantline.files import shown
from quantline.text import decode

ActivationType = Literal["uint8", "int8", "uint16", "int16"]
WeightType = Literal["int8", "uint8", "int4", "int16"]
BackendName = Literal["onnxruntime", "tensorrt", "tvm", "openvino", "litert", "vela"]
TFLITE_BACKENDS = ("litert", "vela")
Leniency = Literal["integer_operators", "per_axis_activations", "any_bias", "any_weights"]
LayerOperator = Annotated[
    str, Field(pattern="^(Conv|ConvTranspose|Gemm|MatMul|Gather|LSTM|GRU|RNN)$")
]

LEAST_OPSET = 11  # the lowest that a model can be brought down to
PER_AXIS_OPSET = 13  # the first whose DequantizeLinear takes a scale for each channel
WIDE_TYPES_OPSET = 21  # the first whose QuantizeLinear has 16-bit and 4-bit types


def bits_of(dtype: str) -> int:
    return int(dtype.rpartition("int")[2])


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Activations(_Table):
    dtype: ActivationType
    symmetric: bool
    others: tuple[ActivationType, ...] = ()  # accepted on request
    may_be_asymmetric: bool = False  # on request
    symmetric_if_wide: bool = False  # 16-bit tensors are symmetric, whatever the others are
    power_of_two: bool = False
    min_range: float = Field(default=0, ge=0)

    @property
    def types(self) -> tuple[ActivationType, ...]:
        return self.dtype, *self.others

    def with_bits(self, bits: int) -> "Activations | None":
        """Return the same rules for the first accepted type of that width."""
        dtype = next((dtype for dtype in self.types if bits_of(dtype) == bits), None)
        return self.preferring(dtype) if dtype else None

    def preferring(self, dtype: ActivationType) -> "Activations":
        others = tuple(other for other in self.types if other != dtype)
        symmetric = bits_of(dtype) > 8 if self.symmetric_if_wide else self.symmetric
        return self.model_copy(update={"dtype": dtype, "others": others, "symmetric": symmetric})


class Weights(_Table):
    """Rules for weights, all symmetric. `limit_pairs` keeps 16-bit sums from saturating."""

    granularity: Literal["channel", "tensor"]
    may_be_per_channel: bool = True
    others: tuple[WeightType, ...] = ()  # accepted on request, beside int8
    limit_pairs: Literal["never", "always", "if_host_saturates"] = "never"
    narrow: bool = False  # −128 is not allowed
    power_of_two: bool = False
    bias: Literal["int32", "float32", "int8"] = "int32"


class LayerRule(_Table):
    """Rules for an operator with a constant weight. Without an integer kernel, it only shrinks."""

    integer_kernel: bool = True
    float_output: bool | Literal["unless_needed"] = False
    dynamic: bool = False  # may find its input's range at run time


class FixedScale(_Table):
    scale: float = Field(gt=0)
    zero_point: int


class OperatorRule(_Table):
    """Rules for an operator that may run in integers between layers."""

    inputs: Literal["first", "all", "norm"] = "first"  # norm: x and γ, with β as an int32 bias
    keeps_scale: bool = False
    shares_scale: bool = False  # all its inputs and its result have one scale
    fixed: dict[ActivationType, FixedScale] = {}  # of its result
    on_request: bool = False
    narrow_inputs: tuple[int, ...] = ()  # positions that never take 16 bits
    narrow_result: bool = False  # nor does its result
    only_if: dict[str, str | int] = {}  # attribute values; an absent attribute passes

    def positions(self, count: int) -> range:
        """Return the positions that may be integers, of so many inputs."""
        return range(min(count, {"first": 1, "norm": 2, "all": count}[self.inputs]))


class Shifts(_Table):
    """Bounds for hardware that rescales by shifting. A scale of 2⁻ᵖ has the position p."""

    layer: tuple[int, int]  # input + weight − result
    bias: int  # the most for input + weight − bias
    add_inputs: int  # the most between an Add's inputs
    add: tuple[int, int]  # the coarser input − result
    mul: tuple[int, int]  # the inputs' sum − result
    gate_input: tuple[int, int]  # of HardSigmoid
    swish: tuple[int, int] | None = None  # as `mul`, for x · HardSigmoid(x)
    leaky_bias: int | None = None  # the least for input + weight − bias, before a LeakyRelu


class Target(_Table):
    name: str
    description: str = ""
    note: str = ""  # for the report
    backend: BackendName | None = None
    runs_here: bool = False  # whether timings on this machine say anything about the target
    host: Literal["arm", "x86_without_vnni"] | None = None  # it runs here on such a machine
    # A conversion makes this its model's opset, which the files keep unless quantizing needs more.
    min_opset: int = Field(default=PER_AXIS_OPSET, ge=PER_AXIS_OPSET)
    max_opset: int | None = Field(default=None, ge=LEAST_OPSET)
    max_ir_version: int | None = Field(default=None, ge=6)
    max_fused_opset: int = 20  # the clean-up fuses no operator of a later one
    activations: Activations
    weights: Weights
    layers: dict[LayerOperator, LayerRule]
    fused_activations: list[Literal["Relu", "Clip"]] = []
    operators: dict[str, OperatorRule] = {}
    io_types: tuple[ActivationType, ...] = ()  # accepted at inputs and outputs only
    float_is_costly: bool = False  # a float node leaves the accelerator
    integer_only: bool = False  # no node may, unless the config says otherwise
    prefers_integers: bool = False  # as integer_only, but a node that has to is told, not refused
    recovers_in_16_bits: bool = False
    one_type_per_node: bool = False  # a change of type is a pair of its own
    approximates: bool = False  # activations and means, as the XINT8 scheme does
    has_only: list[str] | None = None  # the runtime's operators, in integers or in float
    lacks: list[str] = []  # or those that it does not have
    bytes_at_ports_only: bool = False  # uint8 is cast at once, and never computed with
    takes_float_model: bool = False  # the vendor's compiler quantizes by itself
    quantizes_skips: bool = False  # a residual Add reads its skip branch as integers
    pair_for_each_reader: bool = False
    strict_scales: bool = False  # keeps_scale and shares_scale are rules, and not just faster
    static_graph: bool = False  # no dynamic axes, If, Loop or Scan
    shifts: Shifts | None = None
    accepts: tuple[Leniency, ...] = ()  # forms that other quantizers write

    @property
    def runs_in_onnxruntime(self) -> bool:
        return self.backend == "onnxruntime"

    @property
    def is_for_tflite(self) -> bool:
        return self.backend in TFLITE_BACKENDS

    @property
    def is_accelerator(self) -> bool:
        return self.float_is_costly or self.backend == "tensorrt"

    @property
    def takes_pixels(self) -> bool:
        """Whether an image's bytes serve as a quantized tensor."""
        return self.is_for_tflite or self.one_type_per_node

    def has_opset(self, opset: int) -> bool:
        return self.max_opset is None or opset <= self.max_opset

    @property
    def needs_fused_operators(self) -> bool:
        """Whether an operator such as Gelu runs in integers only if the file has it as one node.

        The .tflite writer fuses the spelled-out forms itself.
        """
        return self.float_is_costly and not self.is_for_tflite

    @property
    def fusion_limit(self) -> int:
        """The opset that the clean-up may go up to. Writing a file spells out what is beyond it."""
        cap = self.max_opset if self.needs_fused_operators else None
        return min(self.max_fused_opset, cap or self.max_fused_opset)

    def but(self, **changes: object) -> "Target":
        return self.model_copy(update=changes)


def built_in_targets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


@cache
def _parsed(content: str) -> object:
    return yaml.safe_load(content)


def _read_table(path: Path) -> object:
    """Read a table. `like: NAME` starts from a built-in one, whose fields are replaced whole."""
    table = _parsed(decode(path.read_bytes(), shown(path)).content)
    if isinstance(table, dict) and (base := built_in_targets().get(str(table.get("like")))):
        inherited = _read_table(base)
        assert isinstance(inherited, dict)
        return inherited | {key: value for key, value in table.items() if key != "like"}
    return table


def load_target(name_or_path: str) -> Target:
    built_in = built_in_targets()
    path = built_in.get(name_or_path.strip().lower(), Path(name_or_path))
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise QuantlineError(
            f"there is no target {name_or_path!r}.{did_you_mean(name_or_path, built_in)} "
            f"Use {', '.join(built_in)}, or the path of a target's YAML file."
        )
    try:
        return Target.model_validate(_read_table(path))
    except OSError as error:
        cause = str(error.strerror)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
    except ValidationError as error:
        cause = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    raise QuantlineError(
        f"{shown(path)} is not a usable target table ({cause}). Start from {built_in['cpu']}."
    )
