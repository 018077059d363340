"""Traces `loss_fn` into a program, and finds out what else it reads and does."""

import pickle
import random
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import paddle

from ..errors import TranspileError
from ..ir import Program, tracing
from ..ir.graph import SETTING
from ..ir.in_place import InPlace
from .arguments import Call, Shape, Shapes
from .reach import LayerUse, Reach
from .watch import Change, Watch

EAGER_WAY_OUT = "To train this model as it is, wrap it in paddle.DataParallel, with patch_fleet()."


class Feed(NamedTuple):
    name: str
    shape: Shape
    dtype: Any
    tensor: Any = None  # unless it is an argument


class Variable(NamedTuple):
    """A parameter or a registered buffer."""

    name: str
    tensor: Any
    value: Any
    is_trained: bool
    find: Callable[[], Any]  # the tensor that has its place now


def refuse(reason: str, line: tuple[str, int] | None, way_out: str = EAGER_WAY_OUT) -> NoReturn:
    frames = traceback.StackSummary.from_list([(*line, "", None)] if line else [])
    place = "".join(f'\n  File "{e.filename}", line {e.lineno}\n    {e.line}' for e in frames)
    raise TranspileError(f"cannot capture this step: {reason}{place}\n{way_out}")


class Forward:
    """In static mode, under the guard of `main`. It leaves the script's objects as they were."""

    def __init__(
        self,
        main: Program,
        functions: dict[str, Any],
        call: Call,
        shapes: Shapes,
        optimized: Sequence[Any],
    ) -> None:
        """`functions` has `loss_fn`, and maybe `weight`."""
        self._main, self._call, self._shapes = main, call, shapes
        self.roots = functions | {"an argument": tuple(call.objects)}
        self._before = Watch(Reach(self.roots, None))
        self._reach = self._before.reach
        self._optimized = {id(each): each.name for each in optimized}
        self._buffers = {
            id(tensor): (layer, name)
            for layer in self._reach.layers
            for name, tensor in layer._buffers.items()
            if name not in layer._non_persistable_buffer_names_set
        }
        with paddle.base.dygraph.guard():
            self._room = paddle.zeros([1], "uint8")
        self._names = set(self._optimized.values())
        self._declared: dict[int, tuple[Any, Any]] = {}  # each tensor with its value, by id
        self.uses: dict[int, LayerUse] = {}
        self.looked_up: dict[int, set[str]] = {}
        self.feeds: list[Feed] = []
        self.variables: list[Variable] = []
        self.rewritten: list[tuple[Any, Any]] = []  # values, with what they are after the step

        for name in self._reach.iterators if self._reach.mentioned & {"next", "__next__"} else ():
            refuse(
                f"it may advance the iterator `{name}`, and every step would repeat one value.",
                self._reach.line_with(name),
                "Advance it outside loss_fn, and pass the value as a tensor.",
            )
        draws = self._generator_states()
        try:
            with tracing.tracing(main, self) as in_place:
                self._trace(functions)
        except Exception as error:
            self._refuse_for(error)
        finally:
            changes = self._before.take_back()
        self._require_no_lost_change(in_place)
        for name, state in self._generator_states().items():
            if state != draws[name]:
                refuse(
                    f"it draws from `{name}`, and every step would repeat that one draw.",
                    self._reach.line_with(name),
                    "Draw outside loss_fn and pass a tensor, or use paddle.rand and its siblings.",
                )
        self.effects = [each for each in changes if not self._is_in_program(each)]

    def carried_outside(self) -> str | None:
        """A tensor that is no variable of the program, though each step hands it on to the next."""
        written = {each.name for each in self.effects}
        for feed in (each for each in self.feeds if id(each.tensor) in self._declared):
            label, value = self._reach.tensors.get(id(feed.tensor)), self.declare(feed.tensor)
            if label in written or tracing.is_changed(value):
                return label
        return None

    def line_with(self, name: str) -> tuple[str, int] | None:
        return self._reach.line_with(name)

    def _trace(self, functions: dict[str, Any]) -> None:
        values = [
            self._feed(f"argument_{at}", self._shapes.of(f"argument {at}", each, True), each.dtype)
            for at, each in enumerate(self._call.tensors)
        ]
        results = {
            name: self._call.apply(tracing.converted(each), values)
            for name, each in functions.items()
        }
        self.result, self.weight = results["loss_fn"], results.get("weight")
        for _, value in self._declared.values():
            if not (new := tracing.latest(value)).is_same(value):
                self.rewritten.append((value, new))

    def _require_no_lost_change(self, in_place: InPlace) -> None:
        declared = [value for _, value in self._declared.values()]
        if frames := in_place.first_lost(lambda value: any(map(value.is_same, declared))):
            refuse(
                "it changes a tensor in place that is also used through a view or another name.",
                tracing.users_line(frames),
                "Compute a new tensor, and use that.",
            )
        for each in (each for each in self.variables if each.is_trained):
            if any(old.is_same(each.value) for old, _ in self.rewritten):
                way_out = "Do that between the steps."
                refuse(f"it sets a part of the trained parameter `{each.name}`.", None, way_out)

    def _refuse_for(self, error: Exception) -> NoReturn:
        line = tracing.users_line(traceback.extract_tb(error.__traceback__))
        text = " ".join(str(error).strip().split("\n")[0].split())
        way_out = (
            "If that line needs the batch's size, use x.shape[0], or give compile() an input_spec "
            f"with fixed sizes. Do outside loss_fn what needs a tensor's values. {EAGER_WAY_OUT}"
        )
        try:
            if isinstance(error, TranspileError):
                refuse(text, line, str(error).partition("\n")[2])
            refuse(f"{type(error).__name__}: {text}", line, way_out)
        except TranspileError as refusal:
            raise refusal from error

    def _generator_states(self) -> dict[str, bytes]:
        generators = dict(self._reach.generators)
        # Only if the code names them: a loader's thread may be drawing meanwhile.
        if "random" in self._reach.mentioned:
            generators |= {"random": random.getstate(), "np.random": np.random.get_state()}
        return {
            name: pickle.dumps(each)
            for name, each in generators.items()
            if not isinstance(each, random.SystemRandom)
        }

    def _is_in_program(self, change: Change) -> bool:
        if change.write is None:
            refuse(
                f"it changes the array `{change.name}`.",
                self.line_with(change.name),
                "Return what you need from loss_fn, and store it outside.",
            )
        layer, key = (change.entry.layer, change.entry.key) if change.entry else (None, None)
        tensor = None if layer is None else layer._buffers.get(key)
        if id(tensor) not in self._buffers or not isinstance(change.value, paddle.pir.Value):
            return False
        self.rewritten.append((self.declare(tensor), change.value))
        return True

    # What `tracing` calls.

    def note_read(self, layer: Any, name: str) -> None:
        use = self.uses.get(id(layer)) or self.uses.setdefault(id(layer), LayerUse(layer))
        if name not in use.overwritten:
            use.read.add(name)

    def note_write(self, layer: Any, name: str) -> None:
        use = self.uses.setdefault(id(layer), LayerUse(layer))
        if name not in use.read:
            use.overwritten.add(name)

    def note_look_up(self, owner: Any, names: Iterable[str]) -> None:
        self.looked_up.setdefault(id(owner), set()).update(names)

    def declare(self, tensor: Any) -> Any:
        if id(tensor) not in self._declared:
            with tracing.at_top(self._main):
                self._declared[id(tensor)] = tensor, self._new_value(tensor)
        return self._declared[id(tensor)][1]

    def _new_value(self, tensor: Any) -> Any:
        which = id(tensor)
        if which in self._optimized:
            return self._variable(self._optimized[which], tensor, lambda: tensor)
        if isinstance(tensor, paddle.base.framework.EagerParamBase):
            return self._variable(_unlike(tensor.name, self._names), tensor, lambda: tensor)
        if not tensor._is_initialized():  # an RNN's room for its dropout, which holds no state
            return self._feed(f"{SETTING}{len(self.feeds)}", (-1,), tensor.dtype, self._room)
        if which in self._buffers:
            layer, key = self._buffers[which]
            name = _unlike(f"{layer.full_name()}.{key}", self._names)
            return self._variable(name, tensor, lambda: layer._buffers[key])
        if (label := self._reach.tensors.get(which)) is None:
            raise TranspileError(
                "it uses a tensor from a place that cannot be watched, such as a cache.\n"
                "Pass that tensor as an argument, or keep it in a Layer."
            )
        shape = self._shapes.of(label, tensor, False)
        is_data = shape not in ((), (1,)) and (not self._call.tensors or -1 in shape)
        name = f"{'tensor_' if is_data else SETTING}{len(self.feeds)}"
        return self._feed(name, shape, tensor.dtype, tensor)

    def _variable(self, name: str, tensor: Any, find: Callable[[], Any]) -> Any:
        if not tensor._is_initialized() and 0 not in tensor.shape:
            raise TranspileError(
                f"`{name}` has no value yet.\nInitialise it before the first step."
            )
        is_trained = id(tensor) in self._optimized and not tensor.stop_gradient
        value = tracing.parameter(name, tensor, is_trained)
        self._names.add(name)
        self.variables.append(Variable(name, tensor, value, is_trained, find))
        return value

    def _feed(self, name: str, shape: Shape, dtype: Any, tensor: Any = None) -> Any:
        self.feeds.append(Feed(name, shape, dtype, tensor))
        return paddle.static.data(name, list(shape), dtype)

    @property
    def loss(self) -> Any:
        is_several = isinstance(self.result, list | tuple) and self.result
        loss = self.result[0] if is_several else self.result
        if not isinstance(loss, paddle.pir.Value) or set(loss.shape) - {1}:
            is_tensor = isinstance(loss, paddle.pir.Value)
            found = f"a tensor of shape {list(loss.shape)}" if is_tensor else type(loss).__name__
            raise TranspileError(
                "loss_fn must return the loss as a tensor with one value, or a tuple that begins "
                f"with it, not {found}."
            )
        return loss


def _unlike(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "'"
    return name
