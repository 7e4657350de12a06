"""What the search must reach, and which decisions the config leaves to it."""

import math
from dataclasses import dataclass

from quantline.config.overrides import Overrides
from quantline.config.schema import Config
from quantline.metrics.signal import LIMIT_DB
from quantline.search.thresholds import DEFAULT_AIM_DB, LIMIT_MARGIN_DB, MIN_COSINE_AIM


@dataclass(frozen=True)
class Aim:
    sqnr_db: float  # of the worst slice
    is_required: bool  # the config sets it, so it comes before the file's size
    choose_method: bool
    mix_ranges: bool
    choose_dynamic: bool
    allows_dynamic: bool
    choose_bias_correction: bool
    must_equalize: bool


def aim_of(config: Config, overrides: Overrides) -> Aim:
    settings = config.quantization_parameters
    method = config.calibration_parameters.calibration_type
    limits = [] if settings.min_sqnr_db is None else [settings.min_sqnr_db]
    if settings.min_cosine is not None and settings.min_cosine > MIN_COSINE_AIM:
        # For noise unrelated to the signal, cosine² = signal / (signal + noise).
        noise = 1 / settings.min_cosine**2 - 1
        limits.append(-10 * math.log10(noise) if noise > 0 else LIMIT_DB)
    sqnr_db = max(limits, default=-math.inf) + LIMIT_MARGIN_DB
    is_required = settings.min_sqnr_db is not None or sqnr_db > DEFAULT_AIM_DB
    return Aim(
        sqnr_db=sqnr_db if is_required else DEFAULT_AIM_DB,
        is_required=is_required,
        choose_method=method in ("default", "mix"),
        mix_ranges=method == "mix" or (method == "default" and settings.effort == "max"),
        choose_dynamic=settings.quant_type is None,
        allows_dynamic=settings.quant_type != "static",
        choose_bias_correction=overrides.correct_bias is None,
        must_equalize=overrides.equalize,
    )
