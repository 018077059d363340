"""The codecs that pack each block of 256 values by itself."""

from .codec import Codec, checked_warmup


class Fp16(Codec, name="fp16"):
    pass


class Bf16(Codec, name="bf16"):
    pass


class Int8(Codec, name="int8"):
    pass


class OneBit(Codec, name="onebit"):
    """Send the sign of each value, and a scale for every 256.

    Args:
        warmup_steps: So many updates at the start are not compressed.
    """

    keeps_velocity = "optimizer"

    def __init__(self, warmup_steps: int = 100) -> None:
        self.warmup_steps = checked_warmup(warmup_steps)
