"""VMAF of one frame, from the libvmaf that PyAV carries."""

import gc
import json
import tempfile
import time
from fractions import Fraction
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from quantline.metrics.similarity.measures import UndefinedError
from quantline.signature import Array

MIN_SIDE = 32  # libvmaf can crash below this
_STABLE_SHAPE = (33, 37, 3)  # below it, its score changes by several points from call to call


def vmaf(baseline: Array, other: Array) -> float:
    """Return the VMAF of two frames of 8-bit RGB in HWC."""
    if min(baseline.shape[:2]) < MIN_SIDE:
        raise UndefinedError(f"it needs frames of {MIN_SIDE}×{MIN_SIDE} or more")
    av = _pyav()
    margins = [(0, max(0, n - side)) for n, side in zip(_STABLE_SHAPE, baseline.shape, strict=True)]
    baseline, other = (np.pad(image, margins, "symmetric") for image in (baseline, other))
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "vmaf.json"
        try:
            _run_filter(av, [other, baseline], log)  # libvmaf takes the distorted frame first
            _free_filter(log)
            return float(json.loads(log.read_text())["pooled_metrics"]["vmaf"]["mean"])
        except (av.FFmpegError, OSError, KeyError, TypeError, ValueError) as error:
            raise UndefinedError(f"libvmaf gave no score ({error})") from error


def _pyav() -> Any:
    try:
        av = import_module("av")
    except ImportError as error:
        raise UndefinedError("it needs libvmaf: pip install 'quantline[av]'") from error
    if "libvmaf" not in import_module("av.filter").filters_available:
        raise UndefinedError(f"av {av.__version__} was built without libvmaf: install av 18.1.1")
    return av


def _free_filter(log: Path) -> None:
    """Collect PyAV's graph, which is in a reference cycle, so that libvmaf writes its log."""
    for attempt in range(20):
        gc.collect(2 if attempt else 1)
        if log.exists():
            return
        time.sleep(0.005 * attempt)  # collecting does nothing while another thread is at it


def _run_filter(av: Any, images: list[Array], log: Path) -> None:
    graph, time_base = av.filter.Graph(), Fraction(1, 25)
    height, width = images[0].shape[:2]
    sources = [
        graph.add_buffer(width=width, height=height, format="yuv420p", time_base=time_base)
        for _ in images
    ]
    scorer = graph.add("libvmaf", log_fmt="json", log_path=str(log))
    sink = graph.add("buffersink")
    for position, source in enumerate(sources):
        source.link_to(scorer, 0, position)
    scorer.link_to(sink)
    graph.configure()
    for source, image in zip(sources, images, strict=True):
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
        frame = frame.reformat(format="yuv420p")
        frame.pts, frame.time_base = 0, time_base
        source.push(frame)
        source.push(None)
    try:
        while True:
            sink.pull()
    except EOFError:
        return
