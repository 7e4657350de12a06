"""Runs a .tflite file in LiteRT or TFLite Micro, each in a child process."""

import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from quantline.errors import RuntimeRefusal
from quantline.export.tflite.flatbuffer import read_subgraph
from quantline.runtime.compilers.base import cause_of
from quantline.signature import Feed, Outputs, shape_text

_CHILD = Path(__file__).with_name("litert_child.py")


class TfliteSession:
    """A `Session` for a .tflite file. It takes and gives the file's own types."""

    def __init__(
        self,
        path: Path,
        uses_xnnpack: bool = True,
        micro_arena: int | None = None,
        threads: int = 1,
    ):
        self.subgraph = read_subgraph(path)
        self.input_names = [port.name for port in self.subgraph.inputs]
        self.output_names = [port.name for port in self.subgraph.outputs]
        self._refusal = f"{'TFLite Micro' if micro_arena else 'LiteRT'} cannot run {path.name}"
        self._lock, self._log = threading.Lock(), tempfile.TemporaryFile()  # noqa: SIM115
        # -P keeps the script's folder, which has an onnxruntime.py, off the import path.
        self._child = subprocess.Popen(
            [sys.executable, "-P", _CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        self.close = weakref.finalize(self, _end, self._child, self._log)
        if micro_arena:
            self._ask(("micro", str(path), micro_arena, len(self.output_names)))
        else:
            self._ask(("litert", str(path), uses_xnnpack, threads))

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> Outputs:
        for port in self.subgraph.inputs:
            if feed[port.name].shape != port.shape:
                raise RuntimeRefusal(
                    f"{self._refusal}: its input {port.name!r} is {shape_text(port.shape)}, and a "
                    f"sample is {shape_text(feed[port.name].shape)}. Give samples of that size."
                )
        arrays, _ = self._ask([feed[name] for name in self.input_names])
        results = dict(zip(self.output_names, arrays, strict=True))
        return {name: results[name] for name in outputs or results}

    def milliseconds(self, feed: Feed) -> float:
        """Return the CPU time of one run."""
        return 1000 * max(float(self._ask([feed[name] for name in self.input_names])[1]), 1e-9)

    def printed(self) -> str:
        """Return what the interpreter has printed, apart from its notices."""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        return "\n".join(line for line in lines if not line.startswith("INFO"))

    def _ask(self, request: object) -> Any:
        assert self._child.stdin is not None
        assert self._child.stdout is not None
        with self._lock:
            try:
                pickle.dump(request, self._child.stdin)
                self._child.stdin.flush()
                error, result = pickle.load(self._child.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                error, result = f"its process ended with the status {self._child.wait()}", None
            if error:
                raise RuntimeRefusal(f"{self._refusal}: {cause_of(f'{self.printed()} {error}')}")
        return result


def _end(child: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    child.kill()
    with suppress(OSError), child:  # closes its pipes, and waits for it
        log.close()
