"""The source's layers depend on each other in one direction, and know no algorithm by name."""

import ast
import re

import pytest
from harness import ROOT

# Each may use only those before it.
PYTHON = """ops errors ir analysis codecs plan rewrite runtime capture rewriters static frontends
    tools"""
CORE = """base trace control elastic transport kernels collectives codecs swap process_group device
    replica algorithms"""
CUDA = "kernels nccl codecs device"
# Its name in any spelling, and the paths that are its own.
ALGORITHMS = {
    r"local_?sgd": "local_sgd",
    r"sharded_?optimizer": "sharded_",
    r"one_?bit_?adam": "one_bit_adam",
    r"multi_?thread\b": "multi_thread",
    r"top[-_]?k\b": "top_k",
    r"power_?sgd": "power_sgd",
    r"onebit\b": "block|onebit",
    r'compression="int8"': "block",
    r'"fp16"': "block",
    r'"bf16"': "block",
    # And those that are built on it.
    r"grad_?all_?reduce": "grad_all_reduce|multi_thread|one_bit_adam|sharded_|dygraph/",
}


def sources(*folders, suffixes=(".py", ".h", ".cc", ".cu")):
    return [p for each in folders for p in (ROOT / each).rglob("*") if p.suffix in suffixes]


def layer_of(parts):
    return parts[0] if parts[0] != "transpiler" else parts[1] if parts[1:] else None


def imports_of(path):
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = package[: len(package) + 1 - node.level]
            for name in [node.module] if node.module else [each.name for each in node.names]:
                yield layer_of((*base, *name.split(".")))


def test_python_imports_only_from_lower_layers():
    order = PYTHON.split()
    for path in sources("transpiler", "ops", "tools", suffixes=[".py"]):
        own = layer_of(path.relative_to(ROOT).with_suffix("").parts)
        for used in filter(None, imports_of(path)) if own != "__init__" else ():
            assert order.index(used) <= order.index(own), f"{path} imports {used}"


@pytest.mark.parametrize(("library", "layers"), [("core", CORE), ("cuda", CUDA)])
def test_cpp_includes_only_from_lower_layers(library, layers):
    order = layers.split()
    for path in sources(*(f"csrc/{library}/{each}" for each in order)):
        own = path.relative_to(ROOT / "csrc" / library).parts[0]
        for other, used in re.findall(r'#include "(\w+)/(\w+)/', path.read_text()):
            if other == library:
                assert order.index(used) <= order.index(own), f"{path} includes {used}"
            else:
                assert other == "core" and used not in ("replica", "algorithms"), path
    assert {p.name for p in (ROOT / "csrc" / library).iterdir() if p.is_dir()} == set(order)


@pytest.mark.parametrize(("name", "own"), ALGORITHMS.items(), ids=list(ALGORITHMS))
def test_few_files_mention_an_algorithm_but_its_own_and_the_kernels(name, own):
    paths = [path.relative_to(ROOT) for path in sources("transpiler", "ops", "tools", "csrc")]
    others = [path for path in paths if not re.search(f"{own}|/kernels/", str(path))]
    found = [str(p) for p in others if re.search(name, (ROOT / p).read_text(), re.IGNORECASE)]
    assert len(found) <= 6, found
