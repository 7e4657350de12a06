"""The config's sections and keys. A tuple holds one item for each model input."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PrivateAttr,
    ValidationInfo,
    field_validator,
)

from quantline.config.chain import TransformerCall, parse_chain
from quantline.config.compat.quant_config import read_quant_config
from quantline.config.plugins import is_reference
from quantline.config.rules import as_mapping, parse_node_info, parse_optimization
from quantline.config.values import (
    CHANNEL_VALUES,
    PATH,
    PER_INPUT,
    SHAPES,
    Choice,
    if_decimal_comma,
    parse_constant,
    resolve_path,
    shortened,
    split_names,
    split_words,
)
from quantline.errors import QuantlineError, did_you_mean
from quantline.files import printable
from quantline.signature import Layout, RuntimeType, TrainType
from quantline.targets.schema import LEAST_OPSET, ActivationType, BackendName, WeightType

NormType = Literal["no_preprocess", "data_mean", "data_scale", "data_mean_and_scale"]
RawType = Literal["float32", "float16", "float64", "uint8", "int8", "int16", "int32", "int64"]
# Each is a module of calibrate/methods/.
RangeMethodName = Literal["average", "kl", "minmax", "mse", "percentile"]
CalibrationType = Literal["default", "mix", "max", "entropy", "skip", "load", RangeMethodName]
# Each metric's name, and its module in metrics/tasks/.
METRICS = {
    "top1": "classes",
    "top5": "classes",
    "binary": "binary",
    "embedding": "embedding",
    "tokens": "sequences",
    "ctc": "sequences",
    "perplexity": "perplexity",
    "masks": "masks",
    "detections": "detections",
    "map": "detections",
}
TASK_BUDGETS = ("min_agreement", "max_accuracy_drop")
BUDGETS = (*TASK_BUDGETS, "min_speedup", "max_size_mb")
QuantType = Literal["static", "dynamic"]
BoundaryType = Literal["float32", "int8", "uint8", "int16"]
Removable = Literal["Quantize", "Dequantize", "Transpose", "Cast", "Reshape", "Softmax"]
Device = Literal["cpu", "cuda"]

_AS_TEXT = PlainSerializer(lambda path: printable(str(path)), str, when_used="json")
ConfigPath = Annotated[Path, PATH, _AS_TEXT]
_Members = TypeVar("_Members")
ChoicePerInput = Annotated[tuple[Choice[_Members] | None, ...], PER_INPUT]
ChannelValues = Annotated[tuple[tuple[float, ...] | None, ...], CHANNEL_VALUES]
Names = Annotated[tuple[str, ...], BeforeValidator(split_names)]
_WORDS = BeforeValidator(split_words)


class Section(BaseModel):
    """A group of keys. The docstring under a key is its description in editors."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ModelParameters(Section):
    onnx_model: ConfigPath
    """The float model."""
    target: str = "cpu"
    """A built-in target, or the path of a target table."""
    march: str | None = None
    """A BPU: bernoulli2, bayes, bayes-e, or nash-b, -e, -h, -m, -p. Selects the target bpu."""
    working_dir: ConfigPath = Field(default=Path("model_output"), validate_default=True)
    """Where the outputs go."""
    output_model_file_prefix: str = "model"
    """The start of the outputs' names."""
    custom_op_library: Annotated[tuple[ConfigPath, ...], BeforeValidator(split_names)] = ()
    """Libraries of custom operators for onnxruntime. Loading one runs its code."""
    max_opset: int | None = Field(default=None, ge=LEAST_OPSET)
    """The highest opset of any ONNX file that is written, for an old runtime."""
    max_ir_version: int | None = Field(default=None, ge=6)
    """The highest IR version of any ONNX file that is written."""
    output_nodes: Names = ()
    """Cut the model at these nodes."""
    layer_out_dump: bool = False
    """Add each layer's result to the quantized model's outputs."""
    remove_node_type: Annotated[tuple[Choice[Removable], ...], _WORDS] = ()
    """Remove nodes of these types where they touch an input or an output."""
    remove_node_name: Names = ()
    """Remove these nodes where they touch an input or an output."""
    node_info: Annotated[dict[str, dict[str, str]], BeforeValidator(parse_node_info)] = {}
    """For each node: ON (BPU, CPU), InputType, InputType0 …, OutputType; or name:int16;…"""
    set_node_data_type: Annotated[dict[str, dict[str, str]], BeforeValidator(parse_node_info)] = {}
    """The older form of node_info: each node's output type, as in name:int16;…"""
    debug_mode: Annotated[tuple[Choice[Literal["dump_calibration_data"]], ...], _WORDS] = ()
    """dump_calibration_data saves what the model is fed as .npy files."""
    log_level: Choice[Literal["debug", "info", "warning", "error"]] = "info"
    """How much the log file holds."""

    @field_validator("target")
    @classmethod
    def _name_or_path(cls, target: str, info: ValidationInfo) -> str:
        is_file = target.lower().endswith((".yaml", ".yml"))
        return str(resolve_path(target, info)) if is_file else target.strip().lower()

    @field_validator("march")
    @classmethod
    def _known_chip(cls, march: str) -> str:
        if not re.fullmatch(r"bernoulli2|bayes(-e)?|nash-[behmp]([-_]\w+)*", march.strip().lower()):
            raise ValueError(
                f"{march!r} is not supported. Use bernoulli2, bayes, bayes-e, or one of nash-b, "
                "nash-e, nash-h, nash-m and nash-p."
            )
        return march.strip().lower()

    @field_validator("output_model_file_prefix")
    @classmethod
    def _no_folder(cls, prefix: str) -> str:
        if set(prefix) & set("/\\\0"):
            raise ValueError(f"{prefix!r} is not a plain name. Put the folder in working_dir.")
        return prefix

    @field_validator("log_level", mode="before")
    @classmethod
    def _numbered_level(cls, level: object) -> object:
        return {"0": "info", "1": "debug"}.get(str(level), level)


class InputParameters(Section):
    input_name: Names = ()
    """The inputs, in the order that the other keys' values follow."""
    input_shape: Annotated[tuple[tuple[int | None, ...] | None, ...], SHAPES] = ()
    """Fixes dynamic axes, as in 1x3x224x224 or scalar. Each sample holds this whole shape."""
    input_type_train: ChoicePerInput[TrainType] = ()
    """What the model was trained on. A featuremap is fed as it is."""
    input_type_rt: ChoicePerInput[RuntimeType] = ()
    """What the written model takes."""
    input_layout_train: ChoicePerInput[Layout] = ()
    """The layout of the model's input and of the samples."""
    input_layout_rt: ChoicePerInput[Layout] = ()
    """The layout that the written model takes."""
    input_space_and_range: ChoicePerInput[Literal["regular", "bt601_video"]] = ()
    """The range of yuv444 and nv12 at run time: 0-255, or 16-235."""
    norm_type: ChoicePerInput[NormType] = ()
    """Which of mean_value and scale_value apply."""
    mean_value: ChannelValues = ()
    """Subtracted inside the model: one number for each channel, or one for all."""
    scale_value: ChannelValues = ()
    """Multiplies, after the mean is subtracted."""
    std_value: ChannelValues = ()
    """Divides, in place of scale_value."""
    input_batch: int = Field(default=1, ge=1)
    """The batch of the written model. Each sample still holds a batch of 1."""
    state: dict[str, str] = {}
    """For each output that is state, the input that takes it on the next step."""
    input_values: dict[str, Any] = {}
    """For each input that is the same in every run, its value, which is folded into the model."""

    @property
    def has_images(self) -> bool:
        return not set(self.input_type_train) <= {"featuremap", None}

    @property
    def per_input(self) -> dict[str, tuple[Any, ...]]:
        return {key: values for key, values in self if isinstance(values, tuple)}

    @field_validator("scale_value", "std_value")
    @classmethod
    def _not_zero(cls, values: ChannelValues) -> ChannelValues:
        for group in values:
            if group and 0 in group:
                remedy = if_decimal_comma(group) or " Give the factor used in training."
                raise ValueError(f"0 would erase a channel.{remedy}")
        return values

    @field_validator("state", mode="before")
    @classmethod
    def _outputs_to_inputs(cls, value: object) -> object:
        return as_mapping(value, "{state_out: state_in}")

    @field_validator("input_values", mode="before")
    @classmethod
    def _constants(cls, value: object) -> object:
        given = as_mapping(value, "{sr: 16000}")
        return {name: parse_constant(item) for name, item in given.items()}

    @field_validator("input_batch", mode="before")
    @classmethod
    def _one_for_all(cls, value: object) -> object:
        batches = set(map(str, split_names(value)))
        if len(batches) != 1:
            raise ValueError("all inputs share one batch. Give one number.")
        return batches.pop()


class PreprocessParameters(Section):
    src_dir: ConfigPath | None = None
    """A folder of images, from which samples are written to cal_data_dir."""
    read_mode: Choice[Literal["skimage", "opencv"]] = "skimage"
    """skimage: RGB floats in 0-1. opencv: BGR uint8."""
    transformers: Annotated[tuple[TransformerCall, ...], BeforeValidator(parse_chain)] = ()
    """The steps from an image to a sample."""
    max_samples: int = Field(default=100, ge=1)
    """The most images, sentences or sound files to read, spread evenly over them."""
    tokenizer: ConfigPath | None = None
    """A tokenizer.json. cal_data_dir and data_dir may then be text files."""
    sample_rate: int | None = Field(default=None, ge=1)
    """In Hz. cal_data_dir and data_dir may then hold WAV or FLAC files."""
    frame_length: int | None = Field(default=None, ge=1)
    """The samples of sound that each step takes."""
    frame_step: int | None = Field(default=None, ge=1)
    """The samples from one step's start to the next one's. Unset: frame_length."""


class CalibrationParameters(Section):
    cal_data_dir: Annotated[tuple[ConfigPath, ...], PER_INPUT] = ()
    """A folder or zip of samples for each input, or one that holds all inputs."""
    preprocess_on: bool = False
    """true: cal_data_dir holds images, not tensors."""
    cal_data_type: ChoicePerInput[RawType] = ()
    """The element type of raw files."""
    cal_data_normalized: bool | None = None
    """Whether the samples already have mean and scale applied."""
    calibration_type: Choice[CalibrationType] = "default"
    """How ranges are found. skip uses random data; load keeps a trained model's scales."""
    max_percentile: float | None = Field(default=None, ge=0.5, le=1)
    """The share of values that a range holds, with max or percentile."""
    calibration_device: Choice[Device] = "cpu"
    """cuda collects the ranges with onnxruntime's CUDA provider."""
    per_channel: bool = False
    """Equalize the channels of activations, whatever the search would choose."""
    run_on_cpu: Names = ()
    """Nodes to keep in float."""
    run_on_bpu: Names = ()
    """Nodes to quantize."""
    optimization: Annotated[tuple[str, ...], BeforeValidator(parse_optimization)] = ()
    """Switches such as set_all_nodes_int16, set_model_output_int8 or asymmetric."""
    quant_config: Path | dict[str, object] | None = None
    """A map or a JSON file: model_config, op_config, subgraph_config, node_config."""

    @field_validator("quant_config", mode="before")
    @classmethod
    def _map_or_path(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, str | Path) and not str(value).lstrip().startswith("{"):
            return resolve_path(value, info)
        mapping = as_mapping(value, "{op_config: {Conv: {qtype: int16}}}, or as a JSON file's path")
        read_quant_config(mapping)
        return mapping


class QuantizationParameters(Section):
    effort: Choice[Literal["fast", "default", "max"]] = "default"
    """How much the search tries."""
    quant_type: Choice[QuantType] | None = None
    """Whether MatMul and Gemm find their ranges at run time. Unset: the search decides."""
    plan: ConfigPath | None = None
    """A saved _plan.json to replay in place of a search."""
    precision: Choice[Literal["int8", "bf16", "bfp16", "fp16"]] = "int8"
    """A float format in place of int8."""
    activation_dtype: Choice[ActivationType] | None = None
    """The type of activations, among those that the target accepts."""
    weight_dtype: Choice[WeightType] = "int8"
    """The type of weights. int4 concerns MatMul and Gemm."""
    weight_granularity: Choice[Literal["channel", "tensor"]] | None = None
    """One weight scale for each channel, or for each tensor."""
    input_dtype: Choice[BoundaryType] = "float32"
    """The type in which the written model takes its float inputs."""
    output_dtype: Choice[BoundaryType] = "float32"
    """The type in which the written model gives its float outputs."""
    split_outputs: bool = False
    """Write the parts of an output that a Concat joins as outputs, each with its own scale."""
    integer_only: bool | None = None
    """No float arithmetic between the inputs and the outputs. Unset: the target's choice."""
    exclude: Names = ()
    """Node names, globs or operator types to leave in float."""
    max_accuracy_drop: float | None = Field(default=None, ge=0)
    """The most that the metric may drop on data_dir, in percentage points. Exit 3 above it."""
    min_agreement: float | None = Field(default=None, gt=0, le=100)
    """The least share of the float model's decisions to keep, in percent."""
    min_speedup: float | None = Field(default=None, gt=0)
    """Find the most accurate model that is this many times as fast as the float one."""
    max_size_mb: float | None = Field(default=None, gt=0)
    """Find the most accurate model whose file has at most this many megabytes."""
    min_cosine: float | None = Field(default=None, ge=-1, le=1)
    """The least cosine of any slice of an output. Exit 3 below it."""
    min_sqnr_db: float | None = None
    """The least SQNR of any slice of an output. Exit 3 below it."""


class EvaluationParameters(Section):
    data_dir: Annotated[tuple[ConfigPath, ...], PER_INPUT] = ()
    """Images or samples to evaluate on, in the forms of cal_data_dir. They never calibrate."""
    labels: ConfigPath | None = None
    """A file of `file label` lines. Without one, class folders give the labels."""
    metric: str | None = None
    """The task, such as top1, embedding, ctc or detections; or your own module:function."""
    score_threshold: float | None = Field(default=None, gt=0, lt=1)
    """The probability from which a box, a mask's pixel or a binary score counts."""
    decoder: str | None = None
    """Your module:function that turns a detector's raw outputs into boxes."""
    vocabulary: ConfigPath | None = None
    """A file of the symbols that the classes of ctc or tokens stand for."""

    @field_validator("metric")
    @classmethod
    def _known_metric(cls, metric: str) -> str:
        if is_reference(metric.strip()):
            return metric.strip()
        if (name := re.sub(r"[\s_-]", "", metric.lower())) not in METRICS:
            raise ValueError(
                f"{metric!r} is not a metric.{did_you_mean(name, METRICS)} "
                f"Use {', '.join(METRICS)}, or your own function as module:function."
            )
        return name

    @field_validator("decoder")
    @classmethod
    def _names_a_function(cls, decoder: str) -> str:
        if not is_reference(decoder.strip()):
            raise ValueError(f"{decoder!r} names no function. Write it as module:function.")
        return decoder.strip()


class CompilerParameters(Section):
    backend: Choice[BackendName] | None = None
    """What compiles the quantized model. Unset: the target's."""
    arch: str | None = None
    """The architecture to compile for, such as sm_86, aarch64, cascadelake or ethos-u55-128."""
    c_array: bool = False
    """Also write a .tflite file as C source."""
    tune: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """Seconds to spend on searching for the tile sizes of TVM's CPU kernels."""


class Config(Section):
    model_parameters: ModelParameters
    input_parameters: InputParameters = InputParameters()
    preprocess_parameters: PreprocessParameters = PreprocessParameters()
    calibration_parameters: CalibrationParameters = CalibrationParameters()
    quantization_parameters: QuantizationParameters = QuantizationParameters()
    evaluation_parameters: EvaluationParameters = EvaluationParameters()
    compiler_parameters: CompilerParameters = CompilerParameters()

    _name: str = PrivateAttr("options")
    _origins: dict[str, str] = PrivateAttr(default_factory=dict)
    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _vendor_keys: dict[str, object] = PrivateAttr(default_factory=dict)

    def remember_origins(
        self, name: str, origins: dict[str, str], folder: Path, vendor_keys: dict[str, object]
    ) -> None:
        self._name, self._origins, self._folder = name, origins, folder
        self._vendor_keys = vendor_keys

    @property
    def vendor_keys(self) -> dict[str, object]:
        """The keys that only Horizon's compiler reads."""
        return self._vendor_keys

    @property
    def folder(self) -> Path:
        return self._folder

    def is_set(self, key: str) -> bool:
        return key in self._origins

    def value(self, key: str) -> object:
        return getattr(getattr(self, SECTION_OF[key]), key)

    def but(self, **keys: object) -> "Config":
        """Return a copy with other values, already parsed, for these keys."""
        sections = {}
        for name, section in self:
            own = {key: value for key, value in keys.items() if SECTION_OF[key] == name}
            sections[name] = section.model_copy(update=own)
        return self.model_copy(update=sections)

    def reading_images_directly(self) -> "Config":
        """Return a copy that takes the same samples from src_dir without writing them."""
        folders = (self.preprocess_parameters.src_dir,)
        return self.but(src_dir=None, cal_data_dir=folders, preprocess_on=True)

    @property
    def reads_images(self) -> bool:
        return bool(self.preprocess_parameters.src_dir or self.calibration_parameters.preprocess_on)

    @property
    def is_integer(self) -> bool:
        return self.quantization_parameters.precision == "int8"

    @property
    def budgets(self) -> list[str]:
        """The keys of `BUDGETS` that are set."""
        return [key for key in BUDGETS if self.value(key) is not None]

    @property
    def searches(self) -> bool:
        """Whether a search makes the choices, now or when a saved plan was made."""
        calibration = self.calibration_parameters
        is_fast = self.quantization_parameters.effort == "fast"
        is_fast |= "run_fast" in calibration.optimization
        has_samples = calibration.calibration_type not in ("skip", "load")
        return self.is_integer and has_samples and not is_fast

    @property
    def imports_qat(self) -> bool:
        return self.calibration_parameters.calibration_type == "load"

    @property
    def removes_nodes(self) -> bool:
        """Whether nodes are taken off the written model's inputs or outputs."""
        model, settings = self.model_parameters, self.quantization_parameters
        has_integers = {settings.input_dtype, settings.output_dtype} != {"float32"}
        listed = model.remove_node_type or model.remove_node_name
        return bool(listed or has_integers or settings.split_outputs)

    @property
    def uses_random_data(self) -> bool:
        calibration = self.calibration_parameters
        return calibration.calibration_type == "skip" or not calibration.cal_data_dir

    @property
    def target_name(self) -> str:
        settings = self.model_parameters
        return "bpu" if settings.march and not self.is_set("target") else settings.target

    def about(self, key: str, message: str) -> str:
        """Prefix a message with `key`, and with the file and line where it was set."""
        return shortened(f"{self._origins.get(key, self._name)}: {key}: {message}")

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        """Tell any bad input in the block as a fault of `key`, unless it names a key already."""
        try:
            yield
        except QuantlineError as error:
            if str(error).startswith(tuple(self.about(other, "") for other in SECTION_OF)):
                raise
            raise QuantlineError(self.about(key, str(error))) from error


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
SECTION_OF = {key: name for name, section in SECTIONS.items() for key in section.model_fields}
