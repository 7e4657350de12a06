"""Chooses equalization factors by the rounding noise that they leave in the layers' outputs."""

from dataclasses import dataclass

import numpy as np

from quantline.calibrate.statistics import Channels, Statistics
from quantline.graph.editing import name_of
from quantline.graph.layers import Layer
from quantline.quantize.equalization.chains import Chain
from quantline.quantize.weights import LIMIT
from quantline.signature import Array

# factor = peakᵃ / weightᵇ. With b = 1 − a this is SmoothQuant. Keeping a below 1 leaves a quiet
# channel headroom for data on which it is louder than on the samples.
_BY_PEAK = ((0.25, 0), (0.35, 0), (0.5, 0), (0.8, 0))
_BY_PEAK_AND_WEIGHT = ((0.4, 0.3), (0.5, 0.5), (0.65, 0.35), (0.8, 0.2))
_MIN_PEAK = 1e-3  # of the largest
_USUAL_CREST = 10  # peak over root mean square
_MIN_GAIN = 1.25  # in noise power, about 1 dB
# A weight's error is the same at every position, so it does not average out downstream.
_WEIGHT_NOISE_HARM = 4
_MAX_ROWS = 256
_TABLE_DB = 34.0  # of weights that a table shares; GPTQ then takes some


@dataclass(frozen=True)
class Equalization:
    factors: list[float]
    gain: float  # the predicted ratio of noise before to noise after
    saved: float  # that noise less this one, relative to the readers' results
    weights_need_it: bool  # then it stays even if the layers compute in float
    is_centered: bool = False  # the factors are for the tensor less each channel's mean


def choose_factors(
    chain: Chain,
    statistics: Statistics,
    muls_are_integer: bool = False,
    may_center: bool = False,
    shares_table: bool = False,
) -> Equalization | None:
    """Return the factors that predict the least noise, or None if none promise a clear gain.

    A reader that `shares_table` lends its integers to an embedding, so they must stay fine.
    """
    axis = chain.readers[0].channel_axis
    tensors = [chain.tensor, chain.start] if chain.is_gated else [chain.tensor]
    seen = [statistics.get(name_of(tensor)) for tensor in tensors]
    observed = [item.channels[axis] for item in seen if item and axis in item.channels]
    if not seen[0] or axis not in seen[0].channels:
        return None
    if not max(channels.peak.max() for channels in observed) > 0:
        return None
    noises = [NoiseModel(layer, observed[0]) for layer in chain.readers]

    def total(factors: Array, ranges: list[Channels]) -> float:
        step_squared = sum(_step(channels, factors) ** 2 for channels in ranges)
        return sum(
            noise.from_input(factors, step_squared)
            + _WEIGHT_NOISE_HARM * noise.from_weights(factors)
            for noise in noises
        )

    # The extremes hide this gain, which lies in the range of a usual token.
    is_mostly_mean = np.square(observed[0].mean).sum() > observed[0].variance.sum() > 0
    is_centered = bool(may_center and axis == -1 and not chain.is_gated and is_mostly_mean)
    ranges = [observed[0].centered()] if is_centered else observed
    candidates = _candidates(chain, ranges, noises, muls_are_integer)
    if shares_table:
        fine = [f for f in candidates if min(n.weight_db(f) for n in noises) >= _TABLE_DB]
        candidates = fine or candidates[:1]
    best = min(candidates, key=lambda factors: total(factors, ranges))
    plain, least = total(np.ones_like(best), observed), total(best, ranges)
    if (gain := plain / (least or 1)) < _MIN_GAIN:
        return None
    before, after = (sum(n.from_weights(f) for n in noises) for f in (np.ones_like(best), best))
    rounded = [float(f"{factor:.4g}") for factor in best.tolist()]
    return Equalization(rounded, gain, plain - least, before > 4 * after, is_centered)


def _candidates(
    chain: Chain, observed: list[Channels], noises: list["NoiseModel"], muls_are_integer: bool
) -> list[Array]:
    """The first is the mildest."""
    peak = np.max([_likely_peak(channels) for channels in observed], axis=0)
    peak = np.maximum(peak / (peak.max() or 1), _MIN_PEAK)
    weight = np.sqrt(sum(noise.column_energy for noise in noises))
    weight = np.maximum(weight / (weight.max() or 1), _MIN_PEAK)
    candidates = [peak**a / weight**b for a, b in _BY_PEAK + _BY_PEAK_AND_WEIGHT]
    # The loudest channel after scaling is as loud as before, so no Clip cuts a seen value.
    candidates = [factors * (peak / factors).max() for factors in candidates]
    if chain.has_ceiling:  # scaled down, a channel would pass what the Clip used to cut
        candidates = [np.minimum(factors, 1) for factors in candidates]
    if muls_are_integer and not chain.needs_no_mul:  # so that an 8-bit Mul undoes them exactly
        candidates = [np.ceil(f / f.max() * 255) * f.max() / 255 for f in candidates]
    return candidates


def _likely_peak(channels: Channels) -> Array:
    """Estimate each channel's peak on new data.

    One whose peak stands far above its usual level fires rarely, so the samples may have missed its
    real peak. One that never fired gets no scaling at all.
    """
    peak, level = channels.peak, np.sqrt(channels.squares / channels.count)
    crest = np.divide(peak, level, out=np.zeros_like(peak), where=level > 0)
    likely = np.where(level > 0, peak * np.maximum(1, crest / _USUAL_CREST), np.inf)
    return np.asarray(np.minimum(likely, peak.max()))


def _step(channels: Channels, factors: Array) -> float:
    low, high = (channels.low / factors).min(), (channels.high / factors).max()
    return float(max(high, 0) - min(low, 0)) / 255


class NoiseModel:
    """Uniform rounding errors of a layer's input and weights, over the power of its output.

    Input channels are taken as independent. A wide layer is judged by some of its rows.
    """

    def __init__(self, layer: Layer, channels: Channels) -> None:
        stride = 1 if layer.groups > 1 else -(-layer.channels // _MAX_ROWS)
        rows = np.abs(layer.rows(slice(None, None, stride)))
        groups, width = layer.groups, layer.input_channels // layer.groups
        if layer.node.op_type == "ConvTranspose":  # each row runs through all groups' inputs
            rows = rows.reshape(len(rows), -1, groups, width)
            rows = rows.transpose(2, 0, 1, 3).reshape(groups * len(rows), -1)
        # [groups, rows, taps, input channels], then without the taps
        rows = rows.reshape(groups, len(rows) // groups, -1, width)
        self.taps = rows.shape[2]
        self.largest, self.energy = rows.max(axis=2), np.square(rows, dtype=np.float64).sum(axis=2)
        self.variance = channels.variance.reshape(groups, 1, -1)
        signal = (self.energy * self.variance).sum(axis=2)
        # A depthwise layer's quiet channels count alike, as the next layer may amplify them.
        level = np.maximum(signal, 1e-6 * signal.mean()) if layer.is_depthwise else signal.mean()
        self.signal = np.sqrt(level * signal.mean()) + 1e-30
        self.column_energy = (self.energy / self.signal[..., None]).sum(axis=1).ravel()

    def from_input(self, factors: Array, step_squared: float) -> float:
        gain = (self.energy * factors.reshape(self.variance.shape) ** 2).sum(axis=2)
        return step_squared / 12 * float(np.mean(gain / self.signal))

    def from_weights(self, factors: Array) -> float:
        scale = factors.reshape(self.variance.shape)
        weight_step = (self.largest * scale).max(axis=2) / LIMIT
        power = self.taps * (self.variance / scale**2).sum(axis=2)
        return float(np.mean(weight_step**2 / 12 * power / self.signal))

    def weight_db(self, factors: Array) -> float:
        """Predict the SQNR of the weights themselves, with the factors taken out again."""
        scale = factors.reshape(self.variance.shape)
        weight_step = (self.largest * scale).max(axis=2) / LIMIT
        noise = np.sum(weight_step**2 / 12 * self.taps * np.sum(scale**-2.0, axis=2))
        return float(10 * np.log10((self.energy.sum() + 1e-30) / (noise + 1e-30)))
