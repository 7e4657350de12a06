"""Times a compiled folder beside the float model in onnxruntime, and says if it is slower."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from quantline.metrics.latency import Timing
from quantline.report.folder_text import milliseconds
from quantline.runtime import wall_timing
from quantline.runtime.compilers.manifest import Manifest
from quantline.runtime.wall_timing import Run, wall_times

_SLOWER = 1.1  # times another's latency; less than that is within the noise


@dataclass(frozen=True)
class Speed:
    latency_ms: float
    float_latency_ms: float | None
    warning: str | None = None


def measure_speed(
    manifest: Manifest,
    folder: Run,
    float_model: Run | None,
    threads: int,
    seconds: float,
    *,
    warns: bool,
    open_quantized: Callable[[], Run | None] = lambda: None,
) -> Speed:
    """`open_quantized` gives a further choice: the folder's own model, in onnxruntime."""
    if float_model is None:
        return Speed(_figure(wall_times([folder], seconds, threads)[0]), None)
    own, floats = wall_times([folder, float_model], seconds, threads)
    warning = None
    if warns and not _is_float_model(manifest) and _is_slower(own, floats):
        # A burst of other work can slow one side, so a second timing has to agree.
        runs = [folder, float_model, *filter(None, [open_quantized()])]
        own, floats, *quantized = wall_times(runs, seconds, threads)
        if _is_slower(own, floats):
            best = next((median(times) for times in quantized if _is_slower(floats, times)), None)
            warning = _warning(median(own), median(floats), best)
    return Speed(_figure(own), _figure(floats), warning)


def _figure(times: Sequence[float]) -> float:
    return float(f"{median(times):.4g}")


def _is_float_model(manifest: Manifest) -> bool:
    """Tell whether the folder is itself the choice that a warning would name."""
    in_onnxruntime = (manifest.backend, manifest.device) == ("onnxruntime", "cpu")
    return in_onnxruntime and not manifest.quantized and manifest.steps[0].file.endswith(".onnx")


def _is_slower(own: Sequence[float], other: Sequence[float]) -> bool:
    """Tell whether it loses clearly: in three turns of four, and with each at its best."""
    loses_turns = Timing.of(own, other).spread[1] < 1 / _SLOWER
    best = min(other)
    return loses_turns and min(own) > max(_SLOWER * best, best + wall_timing.NOTICEABLE_MS)


def _warning(own_ms: float, float_ms: float, quantized_ms: float | None) -> str:
    slower = (
        f"This folder is slower here than the float model in onnxruntime: it takes "
        f"{milliseconds(own_ms)}, which is {own_ms / float_ms:.1f} times as long."
    )
    model, ms = ("this quantized", quantized_ms) if quantized_ms else ("the float", float_ms)
    return (
        f"{slower} The faster choice is {model} model, compiled for the target cpu with the back "
        f"end onnxruntime, which takes {milliseconds(ms)}."
    )
