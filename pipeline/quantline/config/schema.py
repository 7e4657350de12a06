"""The config's sections and keys. A tuple holds one item for each model input."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
)

from quantline.config.chain import Step, parse_chain
from quantline.config.values import (
    CHANNEL_VALUES,
    PATH,
    PER_INPUT,
    SHAPES,
    choice,
    resolve_path,
)
from quantline.signature import InputType, Layout

NormType = Literal["no_preprocess", "data_mean", "data_scale", "data_mean_and_scale"]
RawType = Literal["float32", "float64", "uint8", "int8", "int16", "int32", "int64"]
CalibrationType = Literal[
    "default", "mix", "max", "minmax", "percentile", "kl", "entropy", "mse", "average"
]
ReadMode = Literal["skimage", "opencv"]
EffortName = Literal["fast", "default", "max"]
QuantType = Literal["static", "dynamic"]
Granularity = Literal["channel", "tensor"]

ConfigPath = Annotated[Path, PATH]
InputTypes = Annotated[tuple[Annotated[InputType, choice(InputType)] | None, ...], PER_INPUT]
Layouts = Annotated[tuple[Annotated[Layout, choice(Layout)] | None, ...], PER_INPUT]
NormTypes = Annotated[tuple[Annotated[NormType, choice(NormType)] | None, ...], PER_INPUT]
RawTypes = Annotated[tuple[Annotated[RawType, choice(RawType)] | None, ...], PER_INPUT]
ChannelValues = Annotated[tuple[tuple[float, ...] | None, ...], CHANNEL_VALUES]
Names = Annotated[tuple[str, ...], PER_INPUT]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelParameters(Section):
    onnx_model: ConfigPath
    target: str = "cpu"
    working_dir: ConfigPath = Field(default=Path("model_output"), validate_default=True)
    output_model_file_prefix: str = "model"

    @field_validator("target")
    @classmethod
    def _name_or_path(cls, target: str, info: ValidationInfo) -> str:
        is_file = target.lower().endswith((".yaml", ".yml"))
        return str(resolve_path(target, info)) if is_file else target.strip().lower()

    @field_validator("output_model_file_prefix")
    @classmethod
    def _no_folder(cls, prefix: str) -> str:
        if set(prefix) & set("/\\\0"):
            raise ValueError(f"{prefix!r} is not a plain name. Put the folder in working_dir.")
        return prefix


class InputParameters(Section):
    input_name: Names = ()
    input_shape: Annotated[tuple[tuple[int, ...] | None, ...], SHAPES] = ()
    input_type_train: InputTypes = ()
    input_type_rt: InputTypes = ()
    input_layout_train: Layouts = ()
    input_layout_rt: Layouts = ()
    norm_type: NormTypes = ()
    mean_value: ChannelValues = ()
    scale_value: ChannelValues = ()
    std_value: ChannelValues = ()

    @field_validator("scale_value", "std_value")
    @classmethod
    def _not_zero(cls, values: ChannelValues) -> ChannelValues:
        if any(0 in group for group in values if group):
            raise ValueError("0 would erase a channel. Give the factor used in training.")
        return values


class PreprocessParameters(Section):
    src_dir: ConfigPath | None = None
    read_mode: Annotated[ReadMode, choice(ReadMode)] = "skimage"
    transformers: Annotated[tuple[Step, ...], BeforeValidator(parse_chain)] = ()
    max_samples: int = Field(default=100, ge=1)


class CalibrationParameters(Section):
    cal_data_dir: Annotated[tuple[ConfigPath, ...], PER_INPUT] = ()
    preprocess_on: bool = False
    cal_data_type: RawTypes = ()
    calibration_type: Annotated[CalibrationType, choice(CalibrationType)] = "default"
    max_percentile: float | None = Field(default=None, ge=0.5, le=1)


class QuantizationParameters(Section):
    effort: Annotated[EffortName, choice(EffortName)] = "default"
    quant_type: Annotated[QuantType, choice(QuantType)] | None = None
    plan: ConfigPath | None = None
    weight_granularity: Annotated[Granularity, choice(Granularity)] | None = None
    exclude: Names = ()
    min_cosine: float | None = Field(default=None, ge=-1, le=1)
    min_sqnr_db: float | None = None


class Config(Section):
    model_parameters: ModelParameters
    input_parameters: InputParameters = InputParameters()
    preprocess_parameters: PreprocessParameters = PreprocessParameters()
    calibration_parameters: CalibrationParameters = CalibrationParameters()
    quantization_parameters: QuantizationParameters = QuantizationParameters()

    _name: str = PrivateAttr("options")
    _origins: dict[str, str] = PrivateAttr(default_factory=dict)

    def remember_origins(self, name: str, origins: dict[str, str]) -> None:
        self._name, self._origins = name, origins

    def is_set(self, key: str) -> bool:
        return key in self._origins

    def reading_images_directly(self) -> "Config":
        """A copy that takes the same samples from src_dir without writing them."""
        images = self.preprocess_parameters
        direct = {"cal_data_dir": (images.src_dir,), "preprocess_on": True}
        return self.model_copy(
            update={
                "preprocess_parameters": images.model_copy(update={"src_dir": None}),
                "calibration_parameters": self.calibration_parameters.model_copy(update=direct),
            }
        )

    def about(self, key: str, message: str) -> str:
        """The message, behind the file and line where `key` was set."""
        return f"{self._origins.get(key, self._name)}: {key}: {message}"


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
SECTION_OF = {key: name for name, section in SECTIONS.items() for key in section.model_fields}
