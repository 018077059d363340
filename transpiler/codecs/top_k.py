import warnings

from ...ops.settings import real_number
from ..errors import TranspileError, checking_arguments
from ..ir.graph import TensorType
from .codec import Codec, checked_warmup

MAX_VALUES = 2**32 - 1  # in one tensor: an index has 32 bits


class TopK(Codec, name="topk"):
    """Send the largest values of each matrix, and vectors whole.

    Args:
        ratio: The part of a matrix's values that each worker sends.
        warmup_steps: So many updates at the start are not compressed.
    """

    keeps_velocity = "codec"

    def __init__(self, ratio: float = 0.01, warmup_steps: int = 100) -> None:
        with checking_arguments():
            self.ratio = real_number("ratio", ratio, "above 0 and up to 1", lambda x: 0 < x <= 1)
        self.warmup_steps = checked_warmup(warmup_steps)

    @property
    def setting(self) -> float:
        return self.ratio

    def require_fit(self, name: str, type_: TensorType) -> None:
        if type_.elements > MAX_VALUES:
            raise TranspileError(
                f"top-k takes tensors of up to {MAX_VALUES:,} values, and `{name}` has "
                f"{type_.elements:,}. Split it, or choose another codec."
            )

    def warn_about(self, momentum: float) -> None:
        if self.ratio > 1 - momentum:
            warnings.warn(
                f"paddle-collective: top-k drops the velocity of each value that it sends, so at "
                f"ratio={self.ratio:g} little of momentum={momentum:g} is left, and the model "
                'will learn more slowly. Lower the ratio, or use compression="int8".',
                RuntimeWarning,
                stacklevel=1,
            )

    def copies(self, members: int) -> float:
        # An allreduce sends about two, and this one for each member.
        return max(members, 2) / 2

    def collectives(self, packed_bytes: int, members: int) -> list[tuple[str, int]]:
        return [("all_gather", members * packed_bytes)]
