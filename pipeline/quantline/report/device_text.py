"""The lines that say what took the shipped file, and what a .tflite file needs on a board."""

from collections.abc import Iterator

from quantline.errors import first_and_more
from quantline.report.page_text import size
from quantline.runtime.compilers.manifest import MicroCheck, NpuReport, Tensor, TfliteFacts
from quantline.signature import shape_text
from quantline.verify.results import DeviceCheck, Measurements

Line = tuple[str, str]  # a label, and its text


def checked_by(check: DeviceCheck) -> str:
    """Say which real parser, compiler or runtime took the file, or that none did."""
    reason = f" {check.reason}" if check.reason else ""
    if check.accepted is False:
        return f"{check.runtime} refuses the file.{reason}"
    but = f", apart from {first_and_more(check.left_out)}" if check.left_out else ""
    if check.ran:
        beside = f" The ONNX model has {check.onnx_sqnr_db:.1f} dB." if check.onnx_sqnr_db else ""
        ran = f"{check.runtime} ran {check.file or 'it as a .tflite file'}{but}"
        speed = f" A run takes {check.speed}." if check.speed else ""
        return f"{ran}: {check.sqnr_db:.1f} dB in the worst slice.{beside}{speed}{reason}"
    if check.accepted:
        return f"{check.runtime} takes the file{but}, but did not run it.{reason}"
    return f"No parser, compiler or runtime of the target has seen the file.{reason}"


def versions_text(measured: Measurements) -> str:
    oldest = measured.oldest_onnxruntime
    loads = f", and loads in onnxruntime {oldest} and later" * bool(oldest)
    return f"opset {measured.opset} and IR version {measured.ir_version}{loads}"


def device_lines(check: DeviceCheck) -> Iterator[Line]:
    """Describe a .tflite file."""
    for label, ports in (("Input", check.inputs), ("Output", check.outputs)):
        yield from ((label, _port(port)) for port in ports)
    if check.tflite:
        yield from tflite_lines(check.tflite)


def tflite_lines(facts: TfliteFacts) -> Iterator[Line]:
    yield "Operators", ", ".join(f"{count} {code}" for code, count in facts.operators.items())
    if facts.micro:
        yield "TFLite Micro", _micro(facts.micro)
    if facts.npu:
        yield from _npu(facts.npu)


def float_nodes_text(names: list[str]) -> str:
    return f"{len(names)}: {first_and_more(names)}" if names else "none"


def _port(port: Tensor) -> str:
    text = f"{port.name}: {port.dtype} {shape_text(port.shape or ())} {port.layout or ''}".strip()
    grid = f", scale {port.scale:.9g}, zero point {port.zero_point}" if port.scale else ""
    return text + grid


def _micro(micro: MicroCheck) -> str:
    arena = f" It needs an arena of {size(micro.arena_bytes)}." if micro.arena_bytes else ""
    if not micro.ran:
        return f"Not run: {(micro.reason or '').rstrip('.')}.{arena}"
    return f"Ran it, and agrees with LiteRT to {micro.sqnr_db:.1f} dB.{arena}"


def _npu(npu: NpuReport) -> Iterator[Line]:
    total = npu.npu_operators + len(npu.cpu_operators)
    yield (
        npu.arch,
        f"vela puts {npu.npu_operators} of {total} operators on the NPU ({npu.share:.0%}).",
    )
    time = f"{npu.cycles / 1e6:,.2f} million cycles, or {npu.milliseconds:,.1f} ms"
    memory = ", ".join(f"{size(used)} of {kind}" for kind, used in npu.memory_bytes.items())
    yield "Estimate", f"{time} at {npu.megahertz:g} MHz; {memory}."
    by_reason: dict[tuple[str, str], list[str]] = {}
    for operator in npu.cpu_operators:
        by_reason.setdefault((operator.op_type, operator.reason), []).append(operator.name)
    for (op_type, reason), names in by_reason.items():
        yield "On the CPU", f"{op_type} {first_and_more(names)}: {reason}"
    yield "To register", ", ".join(npu.operators)
