"""The padded positions of a sequence, which no decision reads."""

import re
from collections.abc import Mapping

import numpy as np

from quantline.signature import Array, Outputs

_MASK_NAME = re.compile(r"(attention|attn|input)_?masks?(:\d+)?$|^masks?$", re.IGNORECASE)
_PER_POSITION = re.compile(r"start|end", re.IGNORECASE)  # as a span's logits are named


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
