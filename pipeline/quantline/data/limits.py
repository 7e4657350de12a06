"""The largest sample and batch that are taken, so that a slip in a shape is refused at once."""

import math
from collections.abc import Sequence

from quantline.errors import QuantlineError
from quantline.signature import shape_text

MAX_VALUES = 500_000_000  # 2 GB in float32: twenty 4K photos, or 3,300 images of 224x224
MAX_BATCH = 8192  # samples that are read one by one, and joined


def require_affordable(name: str, shape: Sequence[int | None] | None) -> None:
    """Refuse an input's shape if one run would take too many values. Dynamic axes count as 1."""
    if shape and (count := math.prod(size or 1 for size in shape)) > MAX_VALUES:
        raise QuantlineError(
            f"{name!r} would be {shape_text(shape)}, which is {count:,} values for one run, and "
            f"the limit is {MAX_VALUES:,}. Use a smaller shape or batch; if the model fixes this "
            "one, export it again."
        )


def require_batch(size: int) -> None:
    if size > MAX_BATCH:
        raise QuantlineError(
            f"a batch would join {size:,} samples, and the limit is {MAX_BATCH:,}. "
            "Use a smaller batch."
        )
