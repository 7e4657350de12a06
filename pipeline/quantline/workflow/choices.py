"""What the config, the target or a saved plan decides before anything is measured."""

import json
import math
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantline.calibrate.methods import METHODS
from quantline.calibrate.methods.base import DEFAULT_PERCENTILE
from quantline.config.schema import Config
from quantline.errors import QuantlineError
from quantline.files import digest, shown
from quantline.graph.attention import find_score_products
from quantline.graph.layers import Layer, find_layers
from quantline.metrics.signal import LIMIT_DB
from quantline.quantize.equalization.chains import find_chains
from quantline.quantize.placement import place
from quantline.quantize.plan import FLOAT_PRECISIONS, FORMAT_VERSION, Choices, NodeChoice, Plan
from quantline.quantize.weights import LIMIT
from quantline.runtime.host import saturates
from quantline.search.loop import Aim
from quantline.search.thresholds import DEFAULT_AIM_DB
from quantline.targets.schema import bits_of
from quantline.workflow.interface import with_interface
from quantline.workflow.node_overrides import with_overrides
from quantline.workflow.request import Job

_METHOD_NAMES = {"max": "minmax", "entropy": "kl"} | dict.fromkeys(
    ("default", "mix", "skip", "load"), "mse"
)
_MARGIN_DB = 1.0  # a limit is judged on other samples than those that the search sees


def initial_choices(job: Job) -> Choices:
    calibration, settings = job.config.calibration_parameters, job.config.quantization_parameters
    job.loaded_weights = _allowed_trained_weights(job)
    if settings.plan:
        return _replayed_choices(job, settings.plan)
    method = _METHOD_NAMES.get(calibration.calibration_type, calibration.calibration_type)
    if calibration.calibration_type == "max" and calibration.max_percentile:
        method = "percentile"
    choices = Choices(
        range_method=method,
        percentile=calibration.max_percentile or DEFAULT_PERCENTILE,
        per_channel=(settings.weight_granularity or job.target.weights.granularity) == "channel",
        limit_pairs=_needs_pair_limit(job),
        dynamic=settings.quant_type == "dynamic",
        correct_bias=job.wishes.correct_bias is not False and not job.config.uses_random_data,
        unsigned_weights=settings.weight_dtype == "uint8",
        loaded_tensors=job.loaded_tensors,
        loaded_weights=job.loaded_weights,
    )
    if method != "mse" and bits_of(job.target.activations.dtype) > 8 and job.config.is_integer:
        message = "no effect on 16-bit tensors. Their steps are fine enough to clip nothing."
        job.warnings.append(job.config.about("calibration_type", message))
    choices = with_interface(job, with_overrides(job, choices))
    if job.is_random and job.config.is_integer and not settings.quant_type:
        reason = "integers cannot be verified in a random model; quant_type: static asks for them"
        choice = NodeChoice(precision="int8_weights", reason=reason)
        layers = [name for name in find_layers(job.model) if name not in choices.forced]
        choices = choices.but(nodes=dict.fromkeys(layers, choice) | choices.nodes)
    return _without_static_layers(job, choices) if choices.dynamic else choices


def effort_of(config: Config) -> str:
    """A replayed plan brings its own, since that decides how many samples are used."""
    settings = config.quantization_parameters
    return read_plan(settings.plan).effort if settings.plan else settings.effort


def brief_for(job: Job) -> Aim:
    settings = job.config.quantization_parameters
    method = job.config.calibration_parameters.calibration_type
    limits = [] if settings.min_sqnr_db is None else [settings.min_sqnr_db]
    if settings.min_cosine is not None and settings.min_cosine > 0.5:  # less is no aim
        # For noise unrelated to the signal, cosine² = signal / (signal + noise).
        noise = 1 / settings.min_cosine**2 - 1
        limits.append(-10 * math.log10(noise) if noise > 0 else LIMIT_DB)
    aim_db = max(limits, default=-math.inf) + _MARGIN_DB
    required = settings.min_sqnr_db is not None or aim_db > DEFAULT_AIM_DB
    return Aim(
        aim_db=aim_db if required else DEFAULT_AIM_DB,
        aim_is_required=required,
        choose_method=method in ("default", "mix"),
        mix_ranges=method == "mix" or (method == "default" and settings.effort == "max"),
        choose_dynamic=settings.quant_type is None,
        allows_dynamic=settings.quant_type != "static",
        choose_bias_correction=job.wishes.correct_bias is None,
        must_equalize=job.wishes.equalize,
    )


def graph_digest(model: ir.Model) -> str:
    """Of the structure alone, so that a plan also serves retrained weights."""
    layers = {name: layer.weight.shape for name, layer in find_layers(model).items()}
    return digest(
        [(node.name, node.op_type) for node in model.graph], layers, list(find_chains(model))
    )


def read_plan(path: Path) -> Plan:
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise QuantlineError(f"{shown(path)} comes from a later Quantline. Upgrade to read it.")
        plan = Plan.model_validate(content)
        if not {plan.choices.range_method, *plan.choices.tensor_methods.values()} <= METHODS.keys():
            raise ValueError("an unknown range method")
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged, or no plan"
        raise QuantlineError(
            f"Cannot read {shown(path)}: {cause}. Give a `_plan.json` that a conversion wrote."
        ) from error
    return plan


def _replayed_choices(job: Job, path: Path) -> Choices:
    plan = read_plan(path)
    if plan.target != job.target.name or not _fits(plan, job.model):
        raise QuantlineError(
            job.config.about(
                "plan",
                f"{shown(path)} was made for another graph, other input settings or another "
                "target. Remove the key to search again.",
            )
        )
    if _needs_pair_limit(job) and not plan.choices.limit_pairs:
        job.warnings.append(
            "The plan comes from a CPU whose integer kernels do not saturate, and this one's do. "
            "The model is the same, but it is less accurate here, and so are the report's figures."
        )
    loaded = {"loaded_tensors": job.loaded_tensors, "loaded_weights": job.loaded_weights}
    activations = job.target.activations.preferring(plan.activation_dtype)
    job.target = job.target.but(
        activations=activations.model_copy(update={"symmetric": plan.symmetric})
    )
    return with_interface(job, plan.choices.but(**loaded))


def _fits(plan: Plan, model: ir.Model) -> bool:
    """The hash tells another graph; the rest catches a plan that was edited."""
    choices, layers, chains = plan.choices, find_layers(model), find_chains(model)
    widths = {tensor: chain.readers[0].input_channels for tensor, chain in chains.items()}
    return (
        plan.graph == graph_digest(model)
        and all(
            choice.precision in ("int8_weights", *FLOAT_PRECISIONS)
            for choice in choices.nodes.values()
        )
        and all(
            widths.get(tensor) == len(f) and min(f) > 0 for tensor, f in choices.equalized.items()
        )
        and all(name in layers and not layers[name].is_convolution for name in choices.per_row)
        and find_score_products(model).keys() >= set(choices.integer_scores)
    )


def _allowed_trained_weights(job: Job) -> dict[str, list[float]]:
    """The scales of those that keep the target's rules. The others are rounded anew."""
    rules, layers = job.target.weights, find_layers(job.model)
    granularity = job.config.quantization_parameters.weight_granularity
    per_channel = granularity != "tensor" and rules.may_be_per_channel

    def is_allowed(layer: Layer, scales: list[float]) -> bool:
        rows = np.rint(layer.rows() / np.reshape(scales, (-1, 1)))
        can_saturate = rules.limit_pairs == "always" and not layer.is_depthwise
        return not (
            (len(scales) > 1 and not per_channel)
            or (rules.power_of_two and (np.log2(scales) % 1).any())
            or (rules.narrow and rows.min() < -LIMIT)
            or (can_saturate and (np.abs(rows[:, :-1:2] + rows[:, 1::2]) > LIMIT + 1).any())
        )

    return {
        name: scales
        for name, scales in job.loaded_weights.items()
        if name in layers and is_allowed(layers[name], scales)
    }


def _needs_pair_limit(job: Job) -> bool:
    rule = job.target.weights.limit_pairs
    if job.config.quantization_parameters.weight_dtype == "uint8":  # those kernels widen first
        return False
    return rule == "always" or (rule == "if_host_saturates" and saturates())


def _without_static_layers(job: Job, choices: Choices) -> Choices:
    nodes = place(job.model, job.target, choices).nodes
    reason = f"quant_type is dynamic, and {job.target.name} has no dynamic kernel for it"
    asked = {*choices.widths, *choices.weight_bits}
    static = [n for n in find_layers(job.model) if nodes[n].precision == "int8" and n not in asked]
    choice = NodeChoice(precision="int8_weights", reason=reason)
    return choices.but(nodes=choices.nodes | dict.fromkeys(static, choice))
