"""The target's table, narrowed to the types that the config picks from it."""

from quantline.config.overrides import Overrides
from quantline.config.schema import Config
from quantline.errors import QuantlineError
from quantline.export.float_functions import BFP_OPSET
from quantline.graph.versions import (
    FUNCTIONS_IR_VERSION,
    LAST_QDQ_OPSET,
    highest_opset_for,
    ir_version_for,
)
from quantline.quantize.plan import Plan
from quantline.runtime.host import on_this_host
from quantline.runtime.registry import own_runtime
from quantline.targets.schema import (
    PER_AXIS_OPSET,
    WIDE_TYPES_OPSET,
    Activations,
    Target,
    bits_of,
    load_target,
)

_FORMAT_OPSETS = {"bf16": 13, "bfp16": BFP_OPSET}


def configured_target(config: Config, overrides: Overrides) -> Target:
    try:
        target = on_this_host(load_target(config.target_name))
    except QuantlineError as error:
        raise QuantlineError(config.about("target", str(error))) from error
    if own_runtime(target, config.compiler_parameters.backend):
        target = target.but(runs_here=True)
    if config.target_name == "bpu" and config.model_parameters.march == "bernoulli2":
        target = target.but(
            name="bpu (bernoulli2)",
            activations=target.activations.model_copy(update={"others": ()}),
            weights=target.weights.model_copy(update={"others": ()}),
            recovers_in_16_bits=False,
        )
    settings, target = config.quantization_parameters, _capped(config, overrides, target)
    activations = _activations(config, overrides, target)
    _check_weights(config, target)
    for key in ("input_dtype", "output_dtype"):
        _require(config, key, target, ("float32", *target.activations.types, *target.io_types))
    integer_only = _is_integer_only(config, target)
    recovers = target.recovers_in_16_bits or (integer_only and bool(activations.with_bits(16)))
    recovers = recovers and not (settings.activation_dtype or overrides.all_bits)
    return target.but(
        activations=activations,
        recovers_in_16_bits=recovers,
        integer_only=integer_only,
        prefers_integers=target.prefers_integers and integer_only and not settings.integer_only,
    )


def _capped(config: Config, overrides: Overrides, target: Target) -> Target:
    """Apply the caps on the opset and the IR version, and drop the types that need more."""
    settings, ir_version = config.quantization_parameters, config.model_parameters.max_ir_version
    ir_version = min(filter(None, (ir_version, target.max_ir_version)), default=None)
    caps = {
        "max_opset": config.model_parameters.max_opset,
        "max_ir_version": ir_version and highest_opset_for(ir_version),
        "target": target.max_opset,
    }
    if not (given := {key: cap for key, cap in caps.items() if cap}):
        return target
    key, cap = min(given.items(), key=lambda item: item[1])
    target = target.but(max_opset=cap, max_ir_version=ir_version)
    types = map(config.value, ("activation_dtype", "weight_dtype", "input_dtype", "output_dtype"))
    is_wide = overrides.needs_16_bits or not {"int4", "int16", "uint16"}.isdisjoint(types)
    for what, opset, is_asked in (
        ("16-bit and 4-bit types", WIDE_TYPES_OPSET, is_wide),
        ("scales for each channel", PER_AXIS_OPSET, settings.weight_granularity == "channel"),
        (f"{settings.precision} values", _FORMAT_OPSETS.get(settings.precision, 0), True),
    ):
        if is_asked and cap < opset:
            raise QuantlineError(
                config.about(
                    key,
                    f"the config asks for {what}, which need opset {opset} and IR version "
                    f"{ir_version_for(opset)}. Raise the cap, or do without them.",
                )
            )
    if settings.precision == "bfp16" and ir_version and ir_version < FUNCTIONS_IR_VERSION:
        message = (
            f"bfp16 is written as a function, which needs {FUNCTIONS_IR_VERSION}. Raise the cap."
        )
        raise QuantlineError(config.about("max_ir_version", message))
    activations, weights = target.activations, target.weights
    if cap < WIDE_TYPES_OPSET:
        narrow = tuple(dtype for dtype in activations.others if bits_of(dtype) == 8)
        activations = activations.model_copy(update={"others": narrow})
    if cap < PER_AXIS_OPSET:
        weights = weights.model_copy(update={"granularity": "tensor", "may_be_per_channel": False})
    recovers = target.recovers_in_16_bits and cap >= WIDE_TYPES_OPSET
    return target.but(activations=activations, weights=weights, recovers_in_16_bits=recovers)


def for_opset(target: Target, opset: int) -> Target:
    """Have the files keep a model's own opset, as far as the target allows."""
    least = max(target.min_opset, min(opset, LAST_QDQ_OPSET))
    return target.but(min_opset=min(least, target.max_opset or least))


def _is_integer_only(config: Config, target: Target) -> bool:
    asked = config.quantization_parameters.integer_only
    if asked and not target.float_is_costly:
        message = f"this is for NPUs, and {target.name} computes floats well. Remove the key."
        raise QuantlineError(config.about("integer_only", message))
    if asked is None and target.integer_only and not config.is_integer:
        message = f"{target.name} computes in integers alone. Use int8."
        raise QuantlineError(config.about("precision", message))
    by_default = target.integer_only or (target.prefers_integers and config.is_integer)
    return by_default if asked is None else asked


def as_planned(target: Target, plan: Plan) -> Target:
    """Give the target the type of activations, and any float nodes, of a saved plan."""
    if target.prefers_integers and not plan.choices.integer_only:
        target = target.but(integer_only=False, prefers_integers=False)
    activations = target.activations.preferring(plan.activation_dtype)
    return target.but(activations=activations.model_copy(update={"symmetric": plan.symmetric}))


def _activations(config: Config, overrides: Overrides, target: Target) -> Activations:
    activations = target.activations
    if overrides.needs_16_bits and not activations.with_bits(16):
        keys = [rule.key for rule in overrides.rules if rule.needs_16_bits]
        key = (
            keys[0] if keys else "quant_config" if config.is_set("quant_config") else "optimization"
        )
        message = (
            f"{target.name} has no 16-bit activations. Use int8, or keep those nodes in float."
        )
        raise QuantlineError(config.about(key, message))
    if overrides.all_bits:
        activations = activations.with_bits(overrides.all_bits) or activations
    if dtype := config.quantization_parameters.activation_dtype:
        _require(config, "activation_dtype", target, activations.types)
        activations = activations.preferring(dtype)
        if dtype == "uint8" and activations.may_be_asymmetric:  # around 128, it would gain nothing
            activations = activations.model_copy(update={"symmetric": False})
    if overrides.asymmetric and activations.symmetric:
        if not activations.may_be_asymmetric:
            key = "optimization" if config.is_set("optimization") else "quant_config"
            message = f"{target.name} takes symmetric activations only. Remove asymmetric."
            raise QuantlineError(config.about(key, message))
        activations = activations.model_copy(update={"symmetric": False})
    return activations


def _check_weights(config: Config, target: Target) -> None:
    _require(config, "weight_dtype", target, ("int8", *target.weights.others))
    granularities = ("tensor", "channel") if target.weights.may_be_per_channel else ("tensor",)
    _require(config, "weight_granularity", target, granularities)
    has_dynamic = any(rule.dynamic for rule in target.layers.values())
    _require(config, "quant_type", target, ("static", "dynamic") if has_dynamic else ("static",))


def _require(config: Config, key: str, target: Target, accepted: tuple[str, ...]) -> None:
    value = getattr(config.quantization_parameters, key)
    if value is not None and value not in accepted:
        listed = " or ".join(dict.fromkeys(accepted))
        raise QuantlineError(
            config.about(key, f"{target.name} does not take {value}. Use {listed}.")
        )
