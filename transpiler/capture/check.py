"""Holds a captured forward and backward pass against the dygraph one, on one batch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from ..ir import Program, tracing
from ..ir.runner import Runner
from ..ir.sparse import dense_gradient
from ..runtime.checkpoint.generator import generator_state, restore_generator
from .arguments import Call, feed_of, leaves
from .forward import Forward, refuse
from .reach import Reach
from .watch import Watch

# Of a tensor's norm, and of the norm of all gradients. A ReLU may round to the other side of 0.
_OWN_PART, _COMMON_PART = 1e-2, 1e-4


class Check:
    def __init__(self, main: Program, forward: Forward, gradients: dict[str, Any]) -> None:
        """`main` has no update yet."""
        self._forward = forward
        outputs = leaves(forward.result, paddle.pir.Value)
        values = {f"result {at}" if at else "the loss": each for at, each in enumerate(outputs)}
        values |= {f"the gradient of `{name}`": each for name, each in gradients.items()}
        for old, new in forward.rewritten:
            values |= {f"`{e.name}`": new for e in forward.variables if e.value.is_same(old)}
        self._labels = list(values)
        self._program, self._fetch_list = tracing.clone_with(main, list(values.values()))

    def run(self, loss_fn: Any, call: Call, outside: Sequence[Any], scope: Any) -> None:
        """It changes nothing. `outside` has the tensors that are fed beside the arguments."""
        with _same_draws():
            expected = self._in_dygraph(loss_fn, call, outside)
        with _same_draws():
            found = self._in_program([*call.tensors, *outside], scope)
        scale = _norm([_norm(each) for name, each in expected.items() if "gradient" in name])
        for label, values in expected.items():
            if not _is_near(found.get(label), values, scale * ("gradient" in label)):
                code = getattr(loss_fn, "__code__", None)
                refuse(
                    f"as a program, it gives another value for {label} than in dygraph mode. It "
                    "may use a hook on a gradient, change a tensor in place or through a view, or "
                    "read an iterator or a clock.",
                    code and (code.co_filename, code.co_firstlineno),
                )

    def _in_dygraph(self, loss_fn: Any, call: Call, outside: Sequence[Any]) -> dict[str, Any]:
        forward, variables = self._forward, self._forward.variables
        watch = Watch(Reach(forward.roots, None))
        tensors = [*(each.tensor for each in variables), *outside]
        try:
            with _restoring(tensors), paddle.set_grad_enabled(True):
                result = call.apply(loss_fn, (each.detach().clone() for each in call.tensors))
                outputs = leaves(result, paddle.Tensor)
                outputs[0].backward()
                values = {"the loss": outputs[0].numpy()}
                if len(outputs) == len(leaves(forward.result, paddle.pir.Value)):
                    values |= {f"result {at}": e.numpy() for at, e in enumerate(outputs) if at}
                for each in variables:
                    if not each.is_trained:
                        values[f"`{each.name}`"] = each.find().numpy()
                    elif (gradient := dense_gradient(each.tensor)) is not None:
                        values[f"the gradient of `{each.name}`"] = gradient.numpy()
        finally:
            changes = watch.take_back()
        # Converted code has its own copy of these.
        lost = {e.name for e in changes} - {e.name for e in forward.effects}
        for name in lost & watch.reach.rebindable:
            way_out = "Return the value from loss_fn, and store it outside."
            refuse(f"it sets the variable `{name}`.", forward.line_with(name), way_out)
        return values

    def _in_program(self, fed: Sequence[Any], scope: Any) -> dict[str, Any]:
        variables, names = self._forward.variables, [each.name for each in self._forward.feeds]
        held = {each.name: scope.var(each.name).get_tensor() for each in variables}
        with _restoring([each.tensor for each in variables]):
            for each in variables:
                held[each.name]._share_data_with(each.tensor.get_tensor())
            run = Runner(self._program, self._fetch_list, scope, math.inf)
            fetched = run(feed_of(names, (each.detach().clone() for each in fed)))
            values = {f"`{e.name}`": np.array(held[e.name]) for e in variables if not e.is_trained}
        for each in held.values():  # Paddle never frees a scope
            each._clear()
        return values | {k: v.numpy() for k, v in zip(self._labels, fetched, strict=True)}


@contextmanager
def _same_draws() -> Iterator[None]:
    state = generator_state()
    try:
        yield
    finally:
        restore_generator(state)


@contextmanager
def _restoring(tensors: Sequence[Any]) -> Iterator[None]:
    """Their values and gradients. Meanwhile they start with none of those."""
    kept = [(each, each.numpy(), dense_gradient(each)) for each in tensors]
    kept = [(each, values, g if g is None else g.clone()) for each, values, g in kept]
    for each in tensors:
        _clear_gradient(each)
    try:
        yield
    finally:
        for each, values, gradient in kept:
            if each.numpy().tobytes() != values.tobytes():
                each.get_tensor().set(values, paddle.CPUPlace())
            _clear_gradient(each)
            if gradient is not None:
                each.grad = gradient


def _clear_gradient(tensor: Any) -> None:
    if tensor.is_leaf and dense_gradient(tensor) is not None:  # Paddle 3.0 may raise otherwise
        tensor.clear_gradient(False)


def _norm(values: Any) -> float:
    return float(np.linalg.norm(np.nan_to_num(np.abs(np.ravel(values)), posinf=0)))


def _is_near(found: Any, expected: Any, scale: float) -> bool:
    found = np.zeros_like(expected) if found is None else found
    if found.size != expected.size:
        return False
    found, expected = np.ravel(found), np.ravel(expected)
    if expected.dtype.kind not in "fc":
        return bool(np.sum(found != expected) <= _OWN_PART * expected.size)
    if not np.array_equal(finite := np.isfinite(expected), np.isfinite(found)):
        return False
    difference = _norm(found[finite] - expected[finite])
    return difference <= _OWN_PART * _norm(expected) + _COMMON_PART * scale + 1e-7
