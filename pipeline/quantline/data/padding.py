"""The padded positions of a sequence, which no decision reads."""

import re
from collections.abc import Mapping

import numpy as np

from quantline.signature import Array, Outputs

_MASK_NAME = re.compile(r"(attention|attn|input)_?masks?(:\d+)?$|^masks?$", re.IGNORECASE)
_PER_POSITION = re.compile(r"start|end", re.IGNORECASE)  # as a span's logits are named
_PADDING_STRIDE = 8


def real_positions(feed: Mapping[str, Array], name: str, output: Array) -> Array | None:
    """Return the attention mask as booleans, if the output has a value for each of its places."""
    for input_name, mask in feed.items():
        fits = mask.ndim == 2 and output.shape[:2] == mask.shape
        is_sequence = output.ndim > 2 or _PER_POSITION.search(name)
        if fits and is_sequence and _MASK_NAME.search(input_name) and mask.max(initial=0) == 1:
            return np.asarray(mask > 0)
    return None


def without_padding(feed: Mapping[str, Array], outputs: Outputs) -> Outputs:
    """Set the float outputs to 0 at padded positions, where they then hold no signal or noise."""
    cleared = dict(outputs)
    for name, output in outputs.items():
        is_float = isinstance(output, np.ndarray) and output.dtype.kind == "f"
        if is_float and (real := real_positions(feed, name, output)) is not None and not real.all():
            cleared[name] = np.where(real.reshape(real.shape + (1,) * (output.ndim - 2)), output, 0)
    return cleared


def with_less_padding(feed: Mapping[str, Array], tensor: Array) -> Array:
    """Keep the real positions of a [batch, positions, width] tensor, and every eighth padded one.

    Padding would otherwise outvote the text in ranges and Hessians. Keeping some of it keeps the
    padded outputs near their float values.
    """
    is_sequence = tensor.ndim == 3 and tensor.shape[1] != tensor.shape[2]  # else it may be either
    if not is_sequence or (real := real_positions(feed, "", tensor)) is None or real.all():
        return tensor
    padded_so_far = np.cumsum(~real).reshape(real.shape)
    return np.asarray(tensor[real | (padded_so_far % _PADDING_STRIDE == 1)][None])
