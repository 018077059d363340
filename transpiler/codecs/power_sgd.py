from ...ops.cluster import whole_number
from ..errors import checking_arguments
from .codec import Codec, checked_warmup

MAX_MATRIX_RANK = 1024


class PowerSGD(Codec, name="powersgd"):
    """Send two thin factors of each matrix, and vectors whole.

    Args:
        matrix_rank: The width of the factors.
        warmup_steps: So many updates at the start are not compressed.
    """

    def __init__(self, matrix_rank: int = 4, warmup_steps: int = 100) -> None:
        with checking_arguments():
            self.matrix_rank = whole_number("matrix_rank", matrix_rank, 1, MAX_MATRIX_RANK)
        self.warmup_steps = checked_warmup(warmup_steps)

    @property
    def setting(self) -> float:
        return self.matrix_rank

    def collectives(self, packed_bytes: int, members: int) -> list[tuple[str, int]]:
        return [("all_reduce", packed_bytes // 2)] * 2
