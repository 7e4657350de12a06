"""Image transformers: a list of 3-D arrays in, a new list out."""

from quantline_transformers.arithmetic import (
    AddTransformer,
    MeanTransformer,
    NormalizeTransformer,
    ScaleTransformer,
)
from quantline_transformers.base import Transformer
from quantline_transformers.canvas import (
    PadResizeTransformer,
    PadTransformer,
    WarpAffineTransformer,
)
from quantline_transformers.casts import F32ToS8Transformer, F32ToU8Transformer
from quantline_transformers.colour import (
    BGR2GRAYTransformer,
    BGR2YUV444_128Transformer,
    BGR2YUV444Transformer,
    BGR2YUVBT601VIDEOTransformer,
    RGB2GRAYTransformer,
    RGB2YUV444_128Transformer,
    RGB2YUV444Transformer,
    RGB2YUVBT601VIDEOTransformer,
    YUVTransformer,
)
from quantline_transformers.crop import (
    CenterCropTransformer,
    LongSideCropTransformer,
    PaddedCenterCropTransformer,
)
from quantline_transformers.layout import (
    BGR2RGBTransformer,
    CHW2HWCTransformer,
    HWC2CHWTransformer,
    ReduceChannelTransformer,
    RGB2BGRTransformer,
    TransposeTransformer,
)
from quantline_transformers.nv12 import (
    BGR2NV12Transformer,
    NV12ToYUV444Transformer,
    RGB2NV12Transformer,
)
from quantline_transformers.pillow import PILCenterCropTransformer, PILResizeTransformer
from quantline_transformers.resize import (
    ResizeTransformer,
    ShortLongResizeTransformer,
    ShortSideResizeTransformer,
)

__all__ = [
    "AddTransformer",
    "BGR2GRAYTransformer",
    "BGR2NV12Transformer",
    "BGR2RGBTransformer",
    "BGR2YUV444Transformer",
    "BGR2YUV444_128Transformer",
    "BGR2YUVBT601VIDEOTransformer",
    "CHW2HWCTransformer",
    "CenterCropTransformer",
    "F32ToS8Transformer",
    "F32ToU8Transformer",
    "HWC2CHWTransformer",
    "LongSideCropTransformer",
    "MeanTransformer",
    "NV12ToYUV444Transformer",
    "NormalizeTransformer",
    "PILCenterCropTransformer",
    "PILResizeTransformer",
    "PadResizeTransformer",
    "PadTransformer",
    "PaddedCenterCropTransformer",
    "RGB2BGRTransformer",
    "RGB2GRAYTransformer",
    "RGB2NV12Transformer",
    "RGB2YUV444Transformer",
    "RGB2YUV444_128Transformer",
    "RGB2YUVBT601VIDEOTransformer",
    "ReduceChannelTransformer",
    "ResizeTransformer",
    "ScaleTransformer",
    "ShortLongResizeTransformer",
    "ShortSideResizeTransformer",
    "Transformer",
    "TransposeTransformer",
    "WarpAffineTransformer",
    "YUVTransformer",
]
