"""The values of `compression=`, a file each. What a codec does is in csrc/core/codecs."""

from .blocks import OneBit as OneBit
from .power_sgd import PowerSGD as PowerSGD
from .top_k import TopK as TopK
