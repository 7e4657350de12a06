"""A config's overrides of the quantization, gathered from its overlapping keys."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from quantline.config.compat.quant_config import QuantConfig, read_quant_config
from quantline.config.rules import Rule, node_info_rules, optimization_rules
from quantline.config.schema import CalibrationParameters, Config
from quantline.errors import QuantlineError
from quantline.targets.schema import bits_of
from quantline.text import read_text


@dataclass(frozen=True)
class Overrides:
    rules: tuple[Rule, ...] = ()  # weakest first
    all_bits: int | None = None
    output_bits: int | None = None
    asymmetric: bool = False
    correct_bias: bool | None = None
    equalize: bool = False

    @property
    def needs_16_bits(self) -> bool:
        return 16 in (self.all_bits, self.output_bits) or any(r.needs_16_bits for r in self.rules)


def resolve_overrides(config: Config) -> tuple[Config, Overrides, list[str]]:
    """Return the config with the keys that others imply, the overrides, and warnings.

    This opens `quant_config` if it is a file.
    """
    if not config.is_integer:
        config = config.but(plan=None, quant_config=None, optimization=())
        config = config.but(node_info={}, set_node_data_type={})
        config = config.but(
            run_on_bpu=(), quant_type=None, weight_dtype="int8", activation_dtype=None
        )
    calibration, ours = config.calibration_parameters, config.quantization_parameters
    words = calibration.optimization
    given = _quant_config(config)
    settings = given.settings
    every = settings.get("all_node_type", "int16" if "set_all_nodes_int16" in words else None)
    outputs = [word.rpartition("_")[2] for word in words if word.startswith("set_model_output")]
    output = settings.get("model_output_type", outputs[0] if outputs else None)
    rules = [
        *([Rule("quant_config").with_input(str(every))] if every in ("float16", "float32") else ()),
        *optimization_rules(words),
        *given.by_group,
        *node_info_rules(config.model_parameters.set_node_data_type, "set_node_data_type"),
        *node_info_rules(config.model_parameters.node_info, "node_info"),
        *given.by_node,
        *(Rule("run_on_bpu", (name,)) for name in calibration.run_on_bpu),
        *(Rule("run_on_cpu", (name,), computes_in="float32") for name in calibration.run_on_cpu),
        *(Rule("exclude", (name,), computes_in="float32") for name in ours.exclude),
    ]
    corrects = settings.get("bias_correction", "bias_correction" in words or None)
    overrides = Overrides(
        rules=tuple(rules),
        all_bits=_bits(every),
        output_bits=_bits(output),
        asymmetric=bool(settings.get("asymmetric", "asymmetric" in words)),
        correct_bias=None if corrects is None else bool(corrects),
        equalize=bool(settings.get("per_channel", calibration.per_channel)),
    )
    if output == "float16":
        given.notes.append("no effect for model_output_type float16: the outputs stay float32.")
    warnings = [config.about("quant_config", note) for note in given.notes]
    if (table := Path(config.target_name)).suffix.lower() in (".yaml", ".yml") and table.is_file():
        warnings += read_text(table, "Check its permissions.").notes
    dtype = ours.activation_dtype
    if dtype and overrides.all_bits not in (None, bits_of(dtype)):
        warnings.append(config.about("activation_dtype", f"this wins over {every} for all nodes."))
    if overrides.output_bits == 16 and ours.output_dtype != "float32":
        warnings.append(config.about("output_dtype", "this wins over int16 for the outputs."))
    return _with_implied_keys(config, given, warnings), overrides, warnings


def _bits(dtype: object) -> int | None:
    return {"int8": 8, "int16": 16}.get(str(dtype))


def _quant_config(config: Config) -> QuantConfig:
    source = config.calibration_parameters.quant_config
    try:
        return read_quant_config(source) if source else QuantConfig()
    except (ValueError, QuantlineError) as error:
        raise QuantlineError(config.about("quant_config", str(error))) from error


def _with_implied_keys(config: Config, given: QuantConfig, warnings: list[str]) -> Config:
    keys = ("calibration_type", "max_percentile")
    ranges = {key: value for key, value in given.settings.items() if key in keys}
    try:
        parsed = CalibrationParameters.model_validate(ranges)
    except ValidationError as error:
        first = error.errors()[0]
        message = f"{first['loc'][0]}: {first['msg'].removeprefix('Value error, ')}"
        raise QuantlineError(config.about("quant_config", message)) from error
    implied = {key: getattr(parsed, key) for key in ranges}
    for key, value in implied.items():
        if config.is_set(key) and config.value(key) != value:
            warnings.append(config.about(key, "no effect, because quant_config sets it too."))
    config = config.but(**implied)
    if config.model_parameters.target == "llvm":
        config = config.but(target="cpu", backend=config.compiler_parameters.backend or "tvm")
    calibration = config.calibration_parameters
    takes_percentile = calibration.calibration_type in ("max", "percentile")
    if calibration.quant_config and calibration.max_percentile and not takes_percentile:
        message = "no effect, because calibration_type is neither max nor percentile."
        warnings.append(config.about("max_percentile", message))
    if "run_fast" in calibration.optimization or calibration.calibration_type in ("skip", "load"):
        config = config.but(effort="fast")
    return config
