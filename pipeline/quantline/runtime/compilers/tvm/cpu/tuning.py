"""`--tune`: times other tiles for each product than the first that the model of costs ranks."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import tvm
from pydantic import BaseModel, ValidationError

from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.parallel import CORES
from quantline.runtime.compilers.base import Recipe
from quantline.runtime.compilers.cpus import InstructionSet
from quantline.runtime.compilers.tvm.cpu import write_kernel
from quantline.runtime.compilers.tvm.cpu.products import ProductWriter
from quantline.runtime.compilers.tvm.cpu.tiles import Tile
from quantline.runtime.compilers.tvm.importing import is_stored, stored_array
from quantline.runtime.compilers.tvm.lowering.fusion import Kernel
from quantline.runtime.compilers.tvm.lowering.operators import (
    Product,
    operator_of,
    shape_of,
    size_of,
)
from quantline.runtime.compilers.tvm.matrices import Matrices
from quantline.runtime.compilers.tvm.passes import compiled_kernel
from quantline.runtime.compilers.tvm.targets import cpu_target
from quantline.runtime.compilers.tvm.tir import dtype_name
from quantline.runtime.compilers.tvm.workers import Workers
from quantline.runtime.host import cpu_name
from quantline.runtime.wall_timing import Run

RECORDS = "tuning.json"
_SHAPES_TRIED = 8
_LEAST_GAIN = 1.03  # less is within the noise
_TURNS, _TURN_SECONDS = 9, 0.002


class Trial(BaseModel):
    tile: Tile
    speedup: float  # over the default tile


class Records(BaseModel):
    format_version: int = 1
    cpu: str
    instructions: str
    threads: int
    layers: dict[str, list[Trial]] = {}


def tuned_tiles(
    kernels: Sequence[Kernel],
    instructions: InstructionSet,
    recipe: Recipe,
    folder: Path,
    notes: list[str],
) -> dict[Kernel, Tile]:
    """Go on from the records of the folder that this build replaces, and save them again."""
    records = _earlier_records(recipe.earlier_build)
    is_elsewhere = records is not None and bool(recipe.tune) and records.cpu != cpu_name()
    if records and (is_elsewhere or records.instructions != instructions.name):
        notes.append(f"Tuning records for {records.instructions} on {records.cpu} were dropped.")
        records = None
    if records is None and recipe.tune is None:
        return {}
    records = records or Records(cpu=cpu_name(), instructions=instructions.name, threads=CORES)
    keys = {k: _key(k) for k in kernels if isinstance(operator_of(k.layer), Product)}
    searches = {
        key: _Search(k, instructions, records.layers.setdefault(key, [])) for k, key in keys.items()
    }
    uses, deadline = Counter(keys.values()), time.monotonic() + (recipe.tune or 0)
    while time.monotonic() < deadline and (
        waiting := [k for k, s in searches.items() if s.next_tile()]
    ):
        # Each layer gets trials in proportion to its work.
        key = max(waiting, key=lambda k: uses[k] * searches[k].work / (1 + len(searches[k].trials)))
        searches[key].try_next()
    (folder / RECORDS).write_text(records.model_dump_json(indent=1), "utf-8")
    best = {key: search.best() for key, search in searches.items()}
    tiles = {
        kernel: best[key] for kernel, key in keys.items() if best[key] != searches[key].tiles[0]
    }
    trials = sum(len(search.trials) for search in searches.values())
    notes.append(
        f"{trials} tuning trials have found faster tiles for {len(tiles)} of {len(keys)} layers."
    )
    return tiles


def _earlier_records(folder: Path | None) -> Records | None:
    if folder is None or not (path := folder / RECORDS).is_file():
        return None
    try:
        return Records.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise QuantlineError(f"{shown(path)} holds no tuning records. Delete it.") from error


def _key(kernel: Kernel) -> str:
    """Name all that the choice of a tile depends on. The weights' values are not among it."""
    x, product = (matrices := Matrices(kernel)).x, matrices.product
    windows = " ".join(f"k{w.kernel}s{w.stride}d{w.dilation}" for w in product.windows)
    sizes = f"{matrices.count} x {matrices.rows} x {matrices.depth} x {matrices.outputs}"
    return f"{dtype_name(x)} {list(shape_of(x))} {windows or 'matrix'}: {sizes}"


@dataclass
class _Search:
    kernel: Kernel
    instructions: InstructionSet
    trials: list[Trial]

    def __post_init__(self) -> None:
        self.tiles, matrices = (
            ProductWriter(self.kernel, self.instructions).tiles,
            Matrices(self.kernel),
        )
        self.work = matrices.count * matrices.rows * matrices.depth * matrices.outputs
        self._rows, self._default = matrices.rows, list[Run]()

    def best(self) -> Tile:
        """Records are a user's file, so a tile that this layer cannot have is passed over."""
        shapes = {tile[:2] for tile in self.tiles}
        usable = (t for t in self.trials if t.tile[:2] in shapes and t.tile.repeats > 0)
        default = Trial(tile=self.tiles[0], speedup=_LEAST_GAIN)
        return max([default, *usable], key=lambda trial: trial.speedup).tile

    def next_tile(self) -> Tile | None:
        """Try the best-ranked shapes first, and then other block sizes for the winner."""
        best, tried = self.best(), {self.tiles[0], *(trial.tile for trial in self.trials)}
        most = math.ceil(self._rows / best.rows)
        blocks = (min(math.ceil(best.repeats * factor), most) for factor in (0.5, 2, 0.25, 4))
        wanted = [*self.tiles[:_SHAPES_TRIED], *(best._replace(repeats=n) for n in blocks)]
        return next((tile for tile in wanted if tile not in tried), None)

    def try_next(self) -> None:
        tile = self.next_tile()
        assert tile is not None
        self._default = self._default or [kernel_run(self.kernel, self.instructions, self.tiles[0])]
        runs = [*self._default, kernel_run(self.kernel, self.instructions, tile)]
        turns = [[_seconds(run) for run in runs] for _ in range(_TURNS)]
        speedup = statistics.median(default / own for default, own in turns)
        self.trials.append(Trial(tile=tile, speedup=round(speedup, 3)))


def kernel_run(
    kernel: Kernel, instructions: InstructionSet, tile: Tile | None, threads: int = CORES
) -> Run:
    """Compile one kernel, and return a call of it on inputs of ones."""
    function = write_kernel(kernel, instructions, tile)
    entry, workers = compiled_kernel(function.finish(), cpu_target(instructions)), Workers(threads)
    tensors = [
        tvm.runtime.tensor(
            np.ones(size_of(x), dtype_name(x))
            if isinstance(x, ir.Value) and not is_stored(x)
            else stored_array(x)
        )
        for x in (*function.arguments, kernel.output)
    ]
    return lambda: workers.call(entry, *tensors)


def _seconds(run: Run) -> float:
    run()
    begin, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - begin) < _TURN_SECONDS or not count:
        run()
        count += 1
    return elapsed / count
