"""Reads the main programs that `paddle.static.save` writes."""

from pathlib import Path

import paddle

from ..errors import TranspileError
from .adapter import Adapter
from .graph import Graph
from .legacy import LegacyAdapter
from .own_ops import load_ops
from .pir import PirAdapter

_ADAPTERS: dict[str, Adapter] = {".json": PirAdapter(), ".pdmodel": LegacyAdapter()}


def find_saved(path: Path) -> Path:
    """The program's file, given that or the path that it was saved under."""
    for file in (path, *(Path(f"{path}{suffix}") for suffix in _ADAPTERS)):
        if file.suffix in _ADAPTERS and file.is_file():
            return file
    raise TranspileError(
        f"found no program at {path}. Give the .json or .pdmodel file that "
        "paddle.static.save(main_program, path) writes."
    )


def read_saved(file: Path) -> Graph:
    paddle.enable_static()
    if b"pdc_" in file.read_bytes():
        load_ops()  # Paddle would leave out the ops that it does not know
    ir = _ADAPTERS[file.suffix]
    try:
        return ir.read(ir.load(file))
    except Exception as error:  # each of Paddle's parsers has its own, and some check little
        raise TranspileError(
            f"Paddle {paddle.__version__} cannot read {file} as a program. Save it with this "
            "version, by paddle.static.save() and before transpile()."
        ) from error
