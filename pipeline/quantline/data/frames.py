"""Reads sequences of steps from tensor files, in which the steps lie along a first axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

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
    single = (step[0] or 1, *step[1:]) if len(step) > 1 else step
    forms = [single, *[step[1:]] * (single[:1] == (1,)), step]
    for form, leading in ((form, leading) for form in forms for leading in (1, 2)):
        if len(sizes) == leading + len(form) and fits(sizes[leading:], form):
            return replace(spec, shape=(1, None, *form))
    raise QuantlineError(
        f"{shown(first)} is {shape_text(sizes)}, and {spec.name!r} takes {shape_text(step)} in "
        "each step. With state, a sample is a sequence: save its steps along a first axis."
    )


@dataclass(frozen=True)
class FrameReader:
    """Gives [steps, the input's own axes]."""

    spec: InputSpec
    sequences: TensorReader  # for `as_sequence` of that input

    def read(self, paths: Sequence[Path]) -> Array:
        steps: Array = self.sequences.read(paths)[0]
        if not len(steps):
            raise QuantlineError(f"{shown(paths[0])} holds no step. Replace it or remove it.")
        return steps if steps.ndim > len(self.spec.shape or ()) else steps[:, None]
