"""What `quantline bench` measured, and how it is printed."""

from typing import Literal

from pydantic import BaseModel
from rich.console import Console

from quantline.report.console import print_labelled
from quantline.report.folder_text import agreement_text, speed_text


class Bench(BaseModel):
    """The names are those of a manifest's `comparison`. What could not be measured is None."""

    backend: str
    device: str
    cpu: str
    threads: int
    latency_ms: float
    float_latency_ms: float | None
    input: Literal["sample", "random"] | None = None
    samples: int = 0
    sqnr_db: dict[str, float] | None = None
    matches: bool | None = None
    warnings: list[str]


def print_bench(console: Console, bench: Bench) -> None:
    speed = speed_text(bench.latency_ms, bench.float_latency_ms, bench.threads, bench.device)
    place = bench.cpu if bench.device == "cpu" else f"the GPU, beside {bench.cpu}"
    print_labelled(console, "Ran", "default", [f"with {bench.backend}, on {place}"])
    print_labelled(console, "Speed", "default", [speed])
    if bench.sqnr_db:
        result = agreement_text(bench.sqnr_db, bench.samples, bench.input == "sample")
        colour = "default" if bench.matches else "red"
        print_labelled(console, "Check", colour, [f"agrees with onnxruntime to {result}"])
    print_labelled(console, "Warning", "yellow", bench.warnings)
