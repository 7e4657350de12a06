"""The form of a target table, and finding one by name or path."""

from pathlib import Path
from typing import Annotated, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from quantline.errors import QuantlineError, did_you_mean
from quantline.files import shown

ActivationType = Literal["uint8", "int8"]
LayerOperator = Annotated[str, Field(pattern="^(Conv|ConvTranspose|Gemm|MatMul|Gather)$")]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Activations(_Table):
    dtype: ActivationType
    symmetric: bool


class Weights(_Table):
    """Weights are symmetric int8. `limit_pairs` keeps 16-bit partial sums from saturating."""

    granularity: Literal["channel", "tensor"]
    limit_pairs: Literal["never", "always", "if_host_saturates"] = "never"


class LayerRule(_Table):
    """For an operator with a constant weight. With no integer kernel, only the weight shrinks."""

    integer_kernel: bool = True
    float_output: bool = False
    dynamic: bool = False  # may find its input's range at run time


class OperatorRule(_Table):
    """For an operator that may run in integers between layers."""

    inputs: Literal["first", "all"] = "first"
    keeps_scale: bool = False
    only_if: dict[str, str | int] = {}  # attribute values; an absent attribute passes


class Target(_Table):
    name: str
    description: str = ""
    runs_here: bool = False  # whether timings on this machine say anything about the target
    min_opset: int = Field(default=13, ge=13)
    max_opset: int = 20  # for fusions; a model that comes with a later opset keeps it
    activations: Activations
    weights: Weights
    layers: dict[LayerOperator, LayerRule]
    fused_activations: list[Literal["Relu", "Clip"]] = []
    operators: dict[str, OperatorRule] = {}


def built_in_targets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def load_target(name_or_path: str) -> Target:
    built_in = built_in_targets()
    path = built_in.get(name_or_path, Path(name_or_path))
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise QuantlineError(
            f"there is no target {name_or_path!r}.{did_you_mean(name_or_path, built_in)} "
            f"Use {', '.join(built_in)}, or the path of a target's YAML file."
        )
    try:
        return Target.model_validate(yaml.safe_load(path.read_bytes()))
    except OSError as error:
        cause = str(error.strerror)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
    except ValidationError as error:
        cause = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    raise QuantlineError(
        f"{shown(path)} is not a usable target table ({cause}). Start from {built_in['cpu']}."
    )
