"""The image transformers, under their public name."""

from quantline_transformers import *  # noqa: F403
from quantline_transformers import __all__ as __all__
