"""Reads sequences of steps from tensor files, in which the steps lie along a first axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantline.data.numpy_files import NumpyFiles, form_of
from quantline.data.tensors import TensorReader
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import Array, InputSpec, fits, shape_text


def as_sequence(spec: InputSpec, first: Path) -> InputSpec:
    """Return the input as a batch of one sequence, in the form that its first file has.

    A step may have its batch axis or, if that is 1, lack it.
    """
    if spec.shape is None or form_of(first) == "raw":
        raise QuantlineError(
            f"With state, {shown(first)} must hold a sequence of steps for {spec.name!r}. That "
            "takes a .npy or .npz file, and a shape that the model or input_shape gives."
        )
    sizes, step = NumpyFiles(spec.name, None).shape(first), spec.shape
    before, after = step[: (axis := spec.batch_axis or 0)], step[axis + 1 :]
    single = (*before, step[axis] or 1, *after) if len(step) > 1 else step
    forms = [single, *[before + after] * (single[axis : axis + 1] == (1,)), step]
    if spec.batch_axis is None:  # a dynamic first axis is then time, and may hold many frames
        forms.insert(0, step)
    for form, leading in ((form, leading) for form in forms for leading in (1, 2)):
        if len(sizes) == leading + len(form) and fits(sizes[leading:], form):
            return replace(spec, shape=(1, None, *form))
    raise QuantlineError(
        f"{shown(first)} is {shape_text(sizes)}, and {spec.name!r} takes {shape_text(step)} in "
        "each step. With state, a sample is a sequence: save its steps along a first axis."
    )


def stack_notes(spec: InputSpec, sequence: InputSpec, first: Path) -> list[str]:
    """Say so if a file is read as many sequences, and could be one whose steps are batches."""
    sizes = NumpyFiles(spec.name, None).shape(first)
    is_stack = len(sizes) == len(sequence.shape or ()) and sizes[0] > 1
    return [
        f"{shown(first)} is {shape_text(sizes)}, and was read as {sizes[0]} sequences. If it is "
        "one sequence of batches, save it with one more axis in front."
    ] * (is_stack and fits(sizes[1:], spec.shape or ()))


@dataclass(frozen=True)
class FrameReader:
    """Gives [steps, the input's own axes]."""

    spec: InputSpec
    sequences: TensorReader  # for `as_sequence` of that input

    def read(self, paths: Sequence[Path]) -> Array:
        steps: Array = self.sequences.read(paths)[0]
        if not len(steps):
            raise QuantlineError(f"{shown(paths[0])} holds no step. Replace it or remove it.")
        is_whole = steps.ndim > len(self.spec.shape or ())
        return steps if is_whole else np.expand_dims(steps, 1 + (self.spec.batch_axis or 0))
