"""Lets a scope's variables and the script's own tensors have the same memory."""

from typing import Any

import numpy as np
import paddle

from ..errors import TranspileError
from ..plan.state import Placement
from ..runtime.plan import Plan
from .optimizer import take_away, tensor_in
from .program import Capture

_ADDRESS = paddle.Tensor.data_ptr


class SharedState:
    """For all the captures of one step, of which one at a time is bound."""

    def __init__(self, optimizer: Any) -> None:
        self.scope, self._optimizer = paddle.static.Scope(), optimizer
        self.capture: Capture | None = None
        self._sharded: dict[str, str] = {}  # the optimizer's names, by the scope's
        self._loaded: object = None
        self._rate: float | None = None  # as last given to the scope

    def bind(self, capture: Capture, plan: Plan) -> None:
        tensors = {each.name: each.tensor for each in capture.forward.variables}
        sharded = set(plan.spec.state.placed(Placement.SHARDED))
        for name, slot in capture.update.slots.items():
            if name not in sharded:
                tensors[name] = tensor_in(self._optimizer, slot)
            elif name not in self._sharded:
                whole = take_away(self._optimizer, slot)
                self._sharded[name] = whole.name
                if (values := whole.numpy()).any():
                    self._set(name, values)
        self.capture, self._types = capture, plan.spec.state.types
        self._names, self._tensors = list(tensors), list(tensors.values())
        self._held = [self.scope.var(name).get_tensor() for name in tensors]
        self._addresses = [0] * len(tensors)
        trained = {each.name for each in capture.forward.variables if each.is_trained}
        # An update works in place, but other ops may give a variable new memory.
        self._movable = [at for at, name in enumerate(tensors) if name not in trained]
        self._movable = [at for at in self._movable if self._names[at] not in capture.update.slots]
        self._loaded, self._rate = self._optimizer._accumulators_holder, None

    def take_in(self) -> str | None:
        """Before a run. Returns the name of a tensor that no longer has its type, if any."""
        addresses = list(map(_ADDRESS, self._tensors))
        if addresses != self._addresses:
            for at, tensor in enumerate(self._tensors):
                if addresses[at] != self._addresses[at] and not self._share(at, tensor):
                    return self._names[at]
            self._addresses = addresses
        if self._sharded and self._optimizer._accumulators_holder is not self._loaded:
            self._take_in_whole_state(self._optimizer._accumulators_holder)
        if (rate := self._optimizer.get_lr()) != self._rate:
            assert self.capture
            self._set(self.capture.update.rate, np.array(rate, self.capture.update.rate_dtype))
            self._rate = rate
        return None

    def _share(self, at: int, tensor: Any) -> bool:
        name = self._names[at]
        dtype, shape = self._types[name]
        if (tensor.dtype.name.lower(), tuple(tensor.shape)) != (dtype, shape):
            return False
        if not (tensor.place.is_cpu_place() and tensor.is_contiguous()):
            raise TranspileError(f"`{name}` must be a contiguous tensor on the CPU.")
        self._held[at]._share_data_with(tensor.get_tensor())
        return True

    def _take_in_whole_state(self, loaded: dict[str, Any]) -> None:
        """After `set_state_dict()`, which has set only what the optimizer still has."""
        if lacking := [each for each in self._sharded.values() if each not in loaded]:
            raise TranspileError(
                f"what the optimizer's set_state_dict() was given has no `{lacking[0]}`. Give it "
                "the whole state of an optimizer that was not sharded."
            )
        for name, key in self._sharded.items():
            self._set(name, np.array(loaded.pop(key)))
        self._loaded = loaded

    def _set(self, name: str, values: Any) -> None:
        self.scope.var(name).get_tensor().set(values, paddle.CPUPlace())

    def give_back(self, everything: bool = False) -> None:
        """After a run; with `everything`, after any other work in the scope."""
        for at in range(len(self._held)) if everything else self._movable:
            if self._held[at]._ptr() != self._addresses[at]:
                self._tensors[at].get_tensor()._share_data_with(self._held[at])
                self._addresses[at] = _ADDRESS(self._tensors[at])
        if everything and self._rate is not None:
            assert self.capture
            rate = np.array(self.scope.find_var(self.capture.update.rate).get_tensor()).ravel()[0]
            is_constant = isinstance(self._optimizer._learning_rate, float)
            if is_constant and rate != rate.dtype.type(self._rate):
                self._optimizer.set_lr(float(str(rate)))  # from a checkpoint, or another rank
            self._rate = None
