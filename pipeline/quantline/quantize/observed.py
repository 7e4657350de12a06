"""The statistics that a set of choices needs: those of calibration, and the further ones."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from quantline.calibrate.collect import View, collect_views
from quantline.calibrate.statistics import Channels, Statistics, TensorStatistics, extrapolated
from quantline.calibrate.storage import from_arrays, to_arrays
from quantline.calibrate.workload import Workload, affordable
from quantline.data.samples import Sample
from quantline.graph.saturation import visible_range
from quantline.memo import Memo
from quantline.memory import trim_heap
from quantline.progress import Progress
from quantline.quantize.equalization.rewrite import Derived, Equalized
from quantline.runtime.protocol import Runtime

# An equalized tensor's extremes are known, and the shape of its histogram settles early.
_SHAPE_MACS, _LEAST_SHAPE_SAMPLES = 6e10, 12


@dataclass
class Observer:
    """Calibrates on demand. It runs the model as it was before equalization, so a tensor's
    statistics never depend on which others are equalized, not even in their last bits."""

    model: ir.Model
    calibrated: Statistics
    samples: Sequence[Sample]
    workload: Workload
    runtime: Runtime
    progress: Progress
    memo: Memo
    _found: dict[tuple[str, str], TensorStatistics] = field(default_factory=dict)
    _lasting: set[tuple[str, str]] = field(default_factory=set)

    def statistics(self, equalized: Equalized, needed: Collection[str]) -> Statistics:
        """Return all that calibration found and still holds, and that of the `needed` tensors."""
        derived = {n: d for changed in equalized.changed.values() for n, d in changed.items()}
        statistics = {name: s for name, s in self.calibrated.items() if name not in derived}
        further = {n: derived.get(n) or Derived(n) for n in needed if n not in statistics}
        missing = {n: d for n, d in further.items() if not self._recall(n, d)}
        if missing:
            values = ir.convenience.create_value_mapping(equalized.model.graph)
            views = {n: View(d.source, visible_range(values[n]), (), d) for n, d in missing.items()}
            known = {n: channels for n, d in missing.items() if (channels := self._channels(d))}
            self._observe_few({name: views[name] for name in known}, missing, known)
            rest = {n: view for n, view in views.items() if (n, missing[n].key) not in self._found}
            self._remember(self._collect(rest, self.samples), missing, lasts=False)
        return statistics | {name: self._found[name, d.key] for name, d in further.items()}

    def forget_uncalibrated(self) -> None:
        """Drop what a replay could find with other last bits: exposing a tensor stops fusions."""
        self._found = {key: s for key, s in self._found.items() if key in self._lasting}

    def _channels(self, derived: Derived) -> Channels | None:
        source = self.calibrated.get(derived.source)
        if source is None or derived.factors is None or derived.axis not in source.channels:
            return None
        channels, factors = source.channels[derived.axis], derived.factors.ravel()
        return (
            channels.divided(factors.astype(np.float64))
            if channels.low.size == factors.size
            else None
        )

    def _observe_few(
        self,
        views: Mapping[str, View],
        derived: Mapping[str, Derived],
        ends: Mapping[str, Channels],
    ) -> None:
        count = affordable(_SHAPE_MACS, self.workload.total, _LEAST_SHAPE_SAMPLES)
        found = self._collect(views, self.samples[:count])
        for name, few in found.items():
            samples = self.calibrated[derived[name].source].samples
            found[name] = extrapolated(few, samples, ends[name])
        self._remember(found, derived, lasts=True)

    def _collect(self, views: Mapping[str, View], samples: Sequence[Sample]) -> Statistics:
        if not views:
            return {}
        exposed = list(self.calibrated)  # as in calibration, so that the same nodes are fused
        trim_heap()
        found = collect_views(self.runtime, self.model, views, samples, self.progress, exposed)
        trim_heap()
        return found

    def _recall(self, name: str, derived: Derived) -> bool:
        key = name, derived.key
        if key not in self._found and (arrays := self.memo.get(("statistics", key))):
            self._found[key] = from_arrays(arrays)[name]
            self._lasting.add(key)
        return key in self._found

    def _remember(self, found: Statistics, derived: Mapping[str, Derived], lasts: bool) -> None:
        for name, statistics in found.items():
            self._found[key := (name, derived[name].key)] = statistics
            if lasts:
                self._lasting.add(key)
                self.memo.put(("statistics", key), to_arrays({name: statistics}))
