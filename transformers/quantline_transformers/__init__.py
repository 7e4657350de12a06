"""Image transformers: a list of 3-D arrays in, a new list out."""

from quantline_transformers.arithmetic import (
    AddTransformer,
    MeanTransformer,
    NormalizeTransformer,
    ScaleTransformer,
)
from quantline_transformers.base import Transformer
from quantline_transformers.geometry import (
    CenterCropTransformer,
    ResizeTransformer,
    ShortSideResizeTransformer,
)
from quantline_transformers.layout import (
    BGR2RGBTransformer,
    CHW2HWCTransformer,
    HWC2CHWTransformer,
    RGB2BGRTransformer,
    TransposeTransformer,
)

__all__ = [
    "AddTransformer",
    "BGR2RGBTransformer",
    "CHW2HWCTransformer",
    "CenterCropTransformer",
    "HWC2CHWTransformer",
    "MeanTransformer",
    "NormalizeTransformer",
    "RGB2BGRTransformer",
    "ResizeTransformer",
    "ScaleTransformer",
    "ShortSideResizeTransformer",
    "Transformer",
    "TransposeTransformer",
]
