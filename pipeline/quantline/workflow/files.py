"""Where a conversion's files go."""

import re
from dataclasses import astuple, dataclass
from pathlib import Path

from quantline.files import RECORDS_ENDING, STAGES_FOLDER


@dataclass(frozen=True)
class OutputFiles:
    original: Path
    optimized: Path
    fused: Path  # the optimized model at a later opset; empty if that would fuse nothing more
    stem: Path  # the original up to its first convolution; empty if that reads no image
    statistics: Path
    hessians: Path
    memo: Path
    plan: Path
    quantized: Path
    input_steps: Path
    output_steps: Path
    with_port_nodes: Path
    tflite: Path  # for `evaluate` and `infer`, which compile nothing
    fed_samples: Path  # a folder
    compiled: Path | None  # a folder; None skips compiling
    compiled_apart: Path  # in its place, if that holds something else
    report: Path
    evaluation: Path
    tradeoff: Path
    log: Path
    lock: Path
    records: Path  # a folder, for the stage cache

    @property
    def page(self) -> Path:
        return self.report.with_suffix(".html")

    @property
    def tradeoff_page(self) -> Path:
        return self.tradeoff.with_suffix(".html")

    @property
    def fed_index(self) -> Path:
        """The list of our files in `fed_samples`."""
        return self.records / "fed_samples.json"

    @property
    def in_working_dir(self) -> bool:
        """False for a door that writes beside the user's files, from a scratch folder."""
        return self.compiled is not None and self.compiled.parent == self.quantized.parent

    def tradeoff_plan(self, number: int) -> Path:
        return self.tradeoff.with_suffix("") / f"point_{number}_plan.json"

    def tradeoff_files(self) -> list[Path]:
        found = self.tradeoff_plan(1).parent.glob("*")
        plans = [path for path in found if re.fullmatch(r"point_\d+_plan\.json", path.name)]
        return [self.tradeoff_page, self.tradeoff, *plans]

    def remove_tradeoff(self) -> None:
        for path in self.tradeoff_files():
            path.unlink(missing_ok=True)

    def all(self) -> list[Path]:
        paths = [
            path for path in (*astuple(self), self.page, self.tradeoff_page) if path is not None
        ]
        return paths + [p.with_name(f"{p.name}.data") for p in paths if p.suffix == ".onnx"]

    def remove_report(self) -> None:
        """Delete the report, before the model that it describes is replaced."""
        for path in (self.page, self.report, self.evaluation):
            path.unlink(missing_ok=True)

    @classmethod
    def under(cls, folder: Path, prefix: str) -> "OutputFiles":
        return cls(
            original=folder / f"{prefix}_original_float_model.onnx",
            optimized=folder / f"{prefix}_optimized_float_model.onnx",
            statistics=folder / f"{prefix}_statistics.npz",
            fused=folder / STAGES_FOLDER / f"{prefix}_fused.pb",
            stem=folder / STAGES_FOLDER / f"{prefix}_stem.onnx",
            hessians=folder / STAGES_FOLDER / f"{prefix}_hessians.npz",
            memo=folder / STAGES_FOLDER / f"{prefix}_memo.sqlite",
            plan=folder / f"{prefix}_plan.json",
            quantized=folder / f"{prefix}_quantized_model.onnx",
            input_steps=folder / f"{prefix}_input_steps.onnx",
            output_steps=folder / f"{prefix}_output_steps.onnx",
            with_port_nodes=folder / STAGES_FOLDER / f"{prefix}_with_port_nodes.onnx",
            tflite=folder / STAGES_FOLDER / f"{prefix}.tflite",
            fed_samples=folder / f"{prefix}_calibration_data",
            compiled=folder / "compiled",
            compiled_apart=folder / f"{prefix}_compiled",
            report=folder / f"{prefix}_report.json",
            evaluation=folder / f"{prefix}_evaluation.json",
            tradeoff=folder / f"{prefix}_tradeoff.json",
            lock=folder / STAGES_FOLDER / "lock",  # one for all prefixes, as they share compiled/
            log=folder / f"{prefix}.log",
            records=folder / STAGES_FOLDER / f"{prefix}{RECORDS_ENDING}",
        )
