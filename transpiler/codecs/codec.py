from typing import Any, ClassVar

from ...ops.cluster import whole_number
from ..errors import TranspileError, checking_arguments
from ..ir.graph import TensorType

MAX_WARMUP_STEPS = 2**31 - 1
_KINDS: dict[str, type["Codec"]] = {}


class Codec:
    """A subclass serves `compression=name`, through the C++ codec of that name.

    Its attributes are the arguments of its constructor, and nothing else.
    """

    name: ClassVar[str]
    warmup_steps = 0
    # If it takes a Momentum optimizer's momentum before it packs a matrix, who keeps the velocity:
    # the "optimizer", for the mean, or the "codec", for each worker.
    keeps_velocity: ClassVar[str | None] = None

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            cls.name, _KINDS[name] = name, cls

    @property
    def setting(self) -> float:
        """The one number that C++ gets."""
        return 0

    def require_fit(self, name: str, type_: TensorType) -> None:
        """Refuse a tensor that it cannot take."""

    def warn_about(self, momentum: float) -> None:
        """If it keeps a velocity."""

    def copies(self, members: int) -> float:
        """How often the packed bytes travel, over how often an allreduce would send them."""
        return 1

    def collectives(self, packed_bytes: int, members: int) -> list[tuple[str, int]]:
        """That carry them, each with the bytes of its larger buffer."""
        return [("all_to_all", packed_bytes), ("all_gather", packed_bytes)]

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})" if settings else self.name


Compression = str | Codec | None


def codec_names() -> list[str]:
    return list(_KINDS)


def checked_warmup(steps: int) -> int:
    with checking_arguments():
        return whole_number("warmup_steps", steps, 0, MAX_WARMUP_STEPS)


def codec_of(typed: Any) -> Codec | None:
    if typed is None:
        return None
    if isinstance(typed, Codec):
        return _KINDS[typed.name](**vars(typed))  # anew: a script may have changed its attributes
    if isinstance(typed, str) and (kind := _KINDS.get(typed.strip().lower())):
        return kind()
    classes = ", ".join(f"{kind.__name__}()" for kind in _KINDS.values() if vars(kind()))
    raise TranspileError(
        f"compression must be None, one of {', '.join(_KINDS)}, or one of {classes} with "
        f"settings, not {typed!r}. OneBitAdam is a rewriter, and no codec."
    )


def choose_compression(typed: object) -> Compression:
    """The clean spelling of what the user gave, with a codec's default settings written out."""
    if isinstance(typed, Codec):
        return typed
    codec = codec_of(typed)
    return codec.name if codec and not vars(codec) else codec
