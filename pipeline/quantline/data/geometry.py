"""Where an original image lies in the model's input, measured by sending stripes through the chain.

The phase of a stripe pattern tells which original column or row an input pixel shows. Unlike a
gray level, it survives blurring, normalizing and changes of colour space.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np

from quantline.data.decoding import read_rgb
from quantline.data.images import ImageReader, transformed
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import Array, shape_text

_STRIPES = (11, 2)  # across the image; the fewer are for sides too short to show the many
_LINES = 9  # rows or columns that are compared, to notice a rotation or a shear
_LEAST_AGREEMENT = 0.9
_SNAP = 0.05  # pixels


@dataclass(frozen=True)
class Placement:
    """input = original · scale + offset, for (x, y) measured from the top left corner."""

    width: int  # of the upright original
    height: int
    scale: tuple[float, float]
    offset: tuple[float, float]
    input_width: int
    input_height: int

    def to_original(self, corners: Array, clip: bool = True) -> Array:
        """Map [boxes, 4] corners from input pixels to the original's, and cut them at its edges."""
        mapped = (np.asarray(corners, float) - np.tile(self.offset, 2)) / np.tile(self.scale, 2)
        return np.asarray(np.clip(mapped, 0, [self.width, self.height] * 2) if clip else mapped)


@dataclass(frozen=True)
class _Case:
    """A cache key. A user's chain may be unhashable; holding the reader keeps its id unique."""

    reader_id: int
    size: tuple[int, int]  # width, height
    reader: ImageReader = field(compare=False)
    path: Path = field(compare=False)


def placement(reader: ImageReader, path: Path) -> Placement:
    """Return where the image lands. Each size is measured once for each reader."""
    height, width = read_rgb(path).shape[:2]
    return _measured(_Case(id(reader), (width, height), reader, path))


@lru_cache(maxsize=4096)
def _measured(case: _Case) -> Placement:
    sample, (width, height) = case.reader.read([case.path]), case.size
    rows, columns = _planes(case, sample).shape[1:]
    if not case.reader.chain:
        return Placement(width, height, (columns / width, rows / height), (0, 0), columns, rows)
    (scale_x, left), (scale_y, top) = _axis(case, 0, columns), _axis(case, 1, rows)
    return Placement(width, height, (scale_x, scale_y), (left, top), columns, rows)


def _refusal(case: _Case, cause: str) -> QuantlineError:
    return QuantlineError(
        f"Cannot map boxes back to {shown(case.path)}: {cause}. For mAP, transformers may resize, "
        "crop, pad and change colours, alike for all images of one size. Remove any that flips, "
        "rotates, warps, rearranges or acts at random."
    )


def _planes(case: _Case, image: Array) -> Array:
    """Return the chain's result as CHW."""
    image = image[0] if image.ndim == 4 else image
    if image.ndim == 2:
        return image[None]
    if image.ndim != 3 or min(image.shape[0], image.shape[2]) > 4:
        raise _refusal(case, f"it comes out as {shape_text(image.shape)}, which is no image")
    return image if image.shape[0] <= image.shape[2] else image.transpose(2, 0, 1)


def _axis(case: _Case, axis: int, input_side: int) -> tuple[float, float]:
    """Return the scale and the offset along x (0) or y (1)."""
    for stripes in _STRIPES:
        if 3 * (stripes + 1) <= case.size[axis] or stripes == _STRIPES[-1]:
            line = _fitted(_sources(case, axis, stripes), case.size[axis])
            if line:
                return _snapped(*line, case.size[axis], input_side)
    raise _refusal(case, f"the transformers do more along {'xy'[axis]} than scale and shift it")


def _response(case: _Case, axis: int, stripes: int, shift: float) -> Array:
    """Send gray stripes through the chain. Return [channels, lines, pixels along the axis]."""
    side, reader = case.size[axis], case.reader
    levels = np.rint(127.5 + 120 * np.cos(2 * np.pi * stripes * _centres(side) / side - shift))
    is_bytes = reader.read_mode == "opencv"
    levels = levels.astype(np.uint8) if is_bytes else levels.astype(np.float32) / 255
    image = np.empty((case.size[1], case.size[0] * 3), levels.dtype)
    image[:] = levels[:, None] if axis else levels.repeat(3)
    result: Array = image.reshape(case.size[1], case.size[0], 3)
    for transformer in reader.chain:
        try:
            result = transformed(transformer, result)
        except (Exception, SystemExit) as error:  # it may be the user's own code
            cause = f"{type(transformer).__name__} fails on a striped test image ({error})"
            raise _refusal(case, cause) from error
    planes = _planes(case, result)
    return planes.transpose(0, 2, 1) if axis else planes


def _centres(side: int) -> Array:
    return np.arange(side) + 0.5


def _sources(case: _Case, axis: int, stripes: int) -> Array:
    """Return the original coordinate that each pixel of a few lines shows, or NaN for padding."""
    waves, chosen, shape = [], None, None
    for count in (stripes, stripes + 1):
        images = [_response(case, axis, count, quarter * np.pi / 2) for quarter in range(4)]
        shape = shape or images[0].shape
        if any(image.shape != shape for image in images):
            raise _refusal(case, "the size that it comes out in depends on what it shows")
        if chosen is None:
            contrast = np.abs(np.subtract(images[0], images[2], dtype=np.float32)).sum(axis=2)
            channel = contrast.sum(axis=1).argmax()
            lit = np.flatnonzero(contrast[channel] >= contrast[channel].max() / 2)
            if not len(lit):
                raise _refusal(case, "a striped test image comes out as NaN")
            chosen = channel, lit[(_centres(_LINES) / _LINES * len(lit)).astype(int)]
        # Each image is a + b · cos(phase − shift), so the wave is 2b · exp(i · phase).
        first, second, third, fourth = (image[chosen].astype(float) for image in images)
        waves.append(first - third + 1j * (second - fourth))
    lower, upper = waves
    # The two patterns drift apart by one turn across the image, which tells the stripes apart.
    # Averaging over half a stripe removes the ripple that a tone curve adds.
    shows = np.abs(upper) > np.abs(upper).max() / 2
    window = np.ones(shows.sum(axis=1).max() // (4 * (stripes + 1)) * 2 + 1)
    rough = np.angle([np.convolve(line, window, "same") for line in upper * lower.conj()])
    rest = upper * np.exp(-1j * (stripes + 1) * rough)
    rest *= np.sign(rest.real.sum())  # a chain that inverts gray levels adds half a turn
    turns = (rough + np.angle(rest) / (stripes + 1)) / (2 * np.pi) % 1
    return np.where(shows, turns * case.size[axis], np.nan)


def _fitted(sources: Array, side: int) -> tuple[float, float] | None:
    """Fit input = source · scale + offset. Return None unless that explains the whole image."""
    shows = np.isfinite(sources)
    if not shows.any():
        return None
    source, place = sources[shows], np.broadcast_to(_centres(sources.shape[1]), shows.shape)[shows]

    def near(scale: float, offset: float) -> Array:
        return np.asarray(np.abs(source * scale + offset - place) <= max(1, scale))

    # Mirrored or repeated borders show stripes too. So take the chord that most pixels lie near.
    marks = np.argsort(place, kind="stable")[np.linspace(0, len(place) - 1, 17, dtype=int)[1:-1]]
    chords = [
        (scale := (place[b] - place[a]) / (source[b] - source[a]), place[a] - scale * source[a])
        for gap in (2, 8)
        for a, b in zip(marks, marks[gap:], strict=False)
        if place[b] > place[a] and source[b] > source[a]
    ]
    if not chords:
        return None
    scale, offset = max(chords, key=lambda chord: near(*chord).sum())
    for _ in range(2):
        # Interpolation bends the line at its ends, so leave out the outer twentieths.
        used = near(scale, offset)
        low, high = np.quantile(place[used], [0.05, 0.95]) if used.any() else (0, 0)
        used &= (place >= low) & (place <= high)
        if len(np.unique(place[used])) < 2:
            return None
        slope, start = np.polyfit(place[used], source[used], 1)
        if slope <= 0:
            return None
        scale, offset = 1 / slope, -start / slope
    inside = (place > offset) & (place < offset + scale * side)
    agrees = near(scale, offset)[inside].sum() > _LEAST_AGREEMENT * inside.sum()
    return (float(scale), float(offset)) if agrees else None


def _snapped(scale: float, offset: float, side: int, input_side: int) -> tuple[float, float]:
    """Remove the measurement's noise, if one image's edges lie on the other's pixel borders."""
    in_input = np.array([offset, offset + scale * side])  # a resize, then a crop or a pad
    in_original = (np.array([0, input_side]) - offset) / scale  # a crop or a pad, then a resize
    misses = [np.abs(edges - np.rint(edges)).max() for edges in (in_input, in_original)]
    if min(misses[0], misses[1] * scale) > _SNAP:
        return scale, offset
    if misses[0] <= misses[1] * scale:
        start, end = map(round, in_input)
        return (end - start) / side, float(start)
    start, end = map(round, in_original)
    return input_side / (end - start), -start * input_side / (end - start)
