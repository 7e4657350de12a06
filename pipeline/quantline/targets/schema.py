"""The form of a target table, and finding one by name or path."""

from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from quantline.errors import QuantlineError, did_you_mean
from quantline.files import shown

ActivationType = Literal["uint8", "int8", "uint16", "int16"]
WeightType = Literal["int8", "uint8", "int4", "int16"]
BackendName = Literal["onnxruntime", "tensorrt", "tvm", "openvino", "litert", "vela"]
TFLITE_BACKENDS = ("litert", "vela")
Leniency = Literal["integer_operators", "per_axis_activations", "any_bias", "any_weights"]
LayerOperator = Annotated[str, Field(pattern="^(Conv|ConvTranspose|Gemm|MatMul|Gather)$")]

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

    inputs: Literal["first", "all"] = "first"
    keeps_scale: bool = False
    shares_scale: bool = False  # all its inputs and its result have one scale
    fixed: dict[ActivationType, FixedScale] = {}  # of its result
    on_request: bool = False
    narrow_inputs: tuple[int, ...] = ()  # positions that never take 16 bits
    narrow_result: bool = False  # nor does its result
    only_if: dict[str, str | int] = {}  # attribute values; an absent attribute passes


class Shifts(_Table):
    """Bounds for hardware that rescales by shifting. A scale of 2⁻ᵖ has the position p."""

    layer: tuple[int, int]  # input + weight − result
    bias: int  # the most for input + weight − bias
    add_inputs: int  # the most between an Add's inputs
    add: tuple[int, int]  # the coarser input − result
    mul: tuple[int, int]  # the inputs' sum − result
    gate_input: tuple[int, int]  # of HardSigmoid


class Target(_Table):
    name: str
    description: str = ""
    note: str = ""  # for the report
    backend: BackendName | None = None
    runs_here: bool = False  # whether timings on this machine say anything about the target
    host: Literal["arm", "x86_without_vnni"] | None = None  # it runs here on such a machine
    min_opset: int = Field(default=13, ge=13)
    max_opset: int = 20  # for fusions; a model that comes with a later opset keeps it
    activations: Activations
    weights: Weights
    layers: dict[LayerOperator, LayerRule]
    fused_activations: list[Literal["Relu", "Clip"]] = []
    operators: dict[str, OperatorRule] = {}
    io_types: tuple[ActivationType, ...] = ()  # accepted at inputs and outputs only
    float_is_costly: bool = False  # a float node leaves the accelerator
    integer_only: bool = False  # no node may, unless the config says otherwise
    recovers_in_16_bits: bool = False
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

    def but(self, **changes: object) -> "Target":
        return self.model_copy(update=changes)


def built_in_targets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


@cache
def _parsed(content: bytes) -> object:
    return yaml.safe_load(content)


def _read_table(path: Path) -> object:
    """Read a table. `like: NAME` starts from a built-in one, whose fields are replaced whole."""
    table = _parsed(path.read_bytes())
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
