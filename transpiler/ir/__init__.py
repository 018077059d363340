"""The only code that touches Paddle's IR: one interface, and an adapter for each IR."""

from pathlib import Path

import paddle

from ..errors import TranspileError
from .adapter import Adapter, Program
from .legacy import LegacyAdapter
from .pir import PirAdapter

__all__ = ["Adapter", "Program", "adapter_for", "load_program"]


def adapter_for(program: Program, argument: str = "main_program") -> Adapter:
    if isinstance(program, paddle.pir.Program):
        return PirAdapter()
    if isinstance(program, paddle.base.framework.Program):
        return LegacyAdapter()
    raise TranspileError(
        f"{argument} must be a paddle.static.Program, not {type(program).__name__}."
    )


def load_program(path: Path) -> Program:
    """Read a main program that `paddle.static.save` wrote, given its file or the common prefix."""
    adapters: dict[str, Adapter] = {".json": PirAdapter(), ".pdmodel": LegacyAdapter()}
    candidates = [path, *(Path(f"{path}{suffix}") for suffix in adapters)]
    file = next((each for each in candidates if each.suffix in adapters and each.is_file()), None)
    if file is None:
        raise TranspileError(
            f"found no program at {path}. Give the .json or .pdmodel file that "
            "paddle.static.save(main_program, path) writes."
        )
    paddle.enable_static()
    try:
        return adapters[file.suffix].load(file)
    except Exception as error:  # each of Paddle's parsers has its own
        raise TranspileError(
            f"Paddle {paddle.__version__} cannot read {file} as a program. Save it with this "
            "version, by paddle.static.save() and before transpile()."
        ) from error
