"""The lines that say how accurate and how fast a compiled folder is."""

from quantline.runtime.compilers.manifest import Manifest


def milliseconds(value: float) -> str:
    return f"{value:.{1 if value >= 10 else 2 if value >= 0.1 else 3}f} ms"


def agreement_text(sqnr_db: dict[str, float], count: int, are_samples: bool) -> str:
    inputs = _counted(count, "sample" if are_samples else "random input")
    return f"{min(sqnr_db.values()):.1f} dB on {inputs}"


def check_text(manifest: Manifest) -> str:
    comparison = manifest.comparison
    if comparison is None:
        return "not run here"
    result = agreement_text(comparison.sqnr_db, comparison.samples, comparison.input == "sample")
    if comparison.ran == "parts":
        return f"not run on a GPU; as ONNX on the CPU, it agrees with the model to {result}"
    return f"ran {'in LiteRT' if manifest.tflite else 'here'}; agrees with onnxruntime to {result}"


def speed_text(own_ms: float, float_ms: float | None, threads: int, device: str) -> str:
    own, where = milliseconds(own_ms), f"on {_counted(threads, 'thread')}"
    if float_ms is None:
        return f"{own} {'on the GPU' if device == 'cuda' else where}"
    return (
        f"{own}{' on the GPU' * (device == 'cuda')}, against {milliseconds(float_ms)} for the "
        f"float model in onnxruntime {where} ({float_ms / own_ms:.2f}× as fast)"
    )


def recorded_speed_text(manifest: Manifest) -> str | None:
    """Describe the timing that the build made, if it made one."""
    made = manifest.comparison
    if made is None or made.latency_ms is None or made.threads is None:
        return None
    text = speed_text(made.latency_ms, made.float_latency_ms, made.threads, manifest.device)
    return text + f", which says nothing about {manifest.target}" * (not made.is_target)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
