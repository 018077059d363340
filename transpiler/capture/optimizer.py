"""Adds a dygraph optimizer's update to a program, and finds the state that both then share."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import paddle

from ..errors import TranspileError
from ..ir.tracing import is_from_paddle
from .forward import EAGER_WAY_OUT

_SHARDED = "_paddle_collective_sharded"
# What an optimizer keeps beside its settings, with the values that a new one has.
_STATE: dict[str, Callable[[], Any]] = {
    "_accumulators": lambda: defaultdict(dict),
    "_accumulators_holder": dict,
    "_already_create_accumulator": set,
    "_auxiliary_vars": dict,
    "_learning_rate": float,
    "_learning_rate_map": dict,
    "_master_weights": dict,
    "_opti_name_list": list,
    "helper": lambda: None,
}
_HOOKS = ("step", "_apply_optimize", "_create_optimization_pass", "_append_optimize_op")


class Slot(NamedTuple):
    """One of the tensors that an optimizer keeps for a parameter."""

    kind: str
    parameter: Any
    group: dict[str, Any] | None


class Update(NamedTuple):
    rate: str  # its variable
    rate_dtype: str
    slots: dict[str, Slot]  # by the names of their variables


def plain_optimizer(given: Any) -> Any:
    """Refuses one whose `step()` does what no program would."""
    optimizer = getattr(given, "_inner_opt", given)  # fleet's wrapper adds nothing on these ranks
    if not isinstance(optimizer, paddle.optimizer.Optimizer) or not optimizer._parameter_list:
        raise TranspileError(
            "optimizer must be one of paddle.optimizer's, made in dygraph mode with parameters=, "
            f"not {type(given).__name__}."
        )
    if hasattr(optimizer, _SHARDED):
        _refuse_whole_state()
    usual = paddle.optimizer.Optimizer, paddle.optimizer.Adam, paddle.optimizer.AdamW
    for name in (*_HOOKS, "_finish_update"):
        owner = _definer(optimizer, name)
        is_own = name in vars(optimizer) or not is_from_paddle(owner.__module__)
        if is_own or (name == "step" and owner not in usual):
            raise TranspileError(
                f"{type(optimizer).__name__} has a {name}() of its own, which a program would "
                f"leave out. Use one of Paddle's plain optimizers. {EAGER_WAY_OUT}"
            )
    return optimizer


def _definer(owner: Any, name: str) -> type:
    return next((kind for kind in type(owner).__mro__ if name in vars(kind)), object)


def _groups(optimizer: Any) -> Iterator[tuple[dict[str, Any] | None, list[Any]]]:
    if isinstance(optimizer._param_groups[0], dict):
        yield from ((each, each["params"]) for each in optimizer._param_groups)
    else:
        yield None, optimizer._param_groups


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for _, parameters in _groups(optimizer) for each in parameters]


def settings_of(optimizer: Any) -> Iterator[tuple[dict[str, Any], str, str]]:
    """The attributes that an update depends on, each with its dict and its owner's name."""
    owners = {id(optimizer): optimizer}
    for group, parameters in _groups(optimizer):
        for holder in (vars(optimizer), group or {}, *map(vars, parameters)):
            found = map(holder.get, ("_grad_clip", "grad_clip", "regularization", "regularizer"))
            owners |= {id(each): each for each in found if hasattr(each, "__dict__")}
        for each in parameters:
            for key in ("optimize_attr", "regularizer", "need_clip"):
                yield vars(each), key, each.name
    for owner in owners.values():
        for key in vars(owner).keys() - _STATE.keys() - {"clear_gradients", "_param_dict"}:
            yield vars(owner), key, type(owner).__name__


def add_update(optimizer: Any, pairs: Mapping[int, tuple[Any, Any]]) -> Update:
    """`pairs` has the value and the gradient of each parameter, by its id."""
    twin = copy.copy(optimizer)
    vars(twin).update({name: make() for name, make in _STATE.items()})
    slots: dict[str, Slot] = {}
    with paddle.utils.unique_name.guard():  # the same names on all ranks, and in each capture
        for group, parameters in _groups(optimizer):
            if not (trained := [each for each in parameters if id(each) in pairs]):
                continue
            _require_same_in_program(optimizer, group, trained)
            own = [pairs[id(each)] for each in trained]
            twin._grad_clip = clip = _clip_for_program(
                optimizer._grad_clip if group is None else group["grad_clip"]
            )
            given = own if group is None else group | {"params": own, "grad_clip": clip}
            twin._apply_optimize(None, None, given)
            for kind, values in twin._accumulators.items():
                kept = (each for each in trained if each.name in values)
                slots |= {values[each.name].name: Slot(kind, each, group) for each in kept}
    rate = twin._global_learning_rate()
    return Update(rate.name, rate.dtype.name.lower(), slots)


def _clip_for_program(clip: Any) -> Any:
    if clip is None or _definer(clip, "_dygraph_clip") is _definer(clip, "_pir_clip"):
        return clip
    if type(clip) is paddle.nn.ClipGradByValue:
        return clip._dygraph_clip
    raise TranspileError(
        f"cannot capture this optimizer: {type(clip).__name__} has no _pir_clip() beside its "
        f"_dygraph_clip(). Give it one. {EAGER_WAY_OUT}"
    )


def _require_same_in_program(optimizer: Any, group: Any, trained: list[Any]) -> None:
    if isinstance(optimizer, getattr(paddle.optimizer, "ASGD", ())):
        fault = "in a program, Paddle's ASGD never writes its state back"
    elif (group or {}).get("lazy_mode", getattr(optimizer, "_lazy_mode", False)):
        fault = "lazy_mode needs sparse gradients, and a captured step has dense ones"
    elif getattr(optimizer, "_multi_precision", False) and any(
        each.element_size() == 2 for each in trained
    ):
        fault = "multi_precision keeps master weights, which a captured step does not share"
    else:
        return
    raise TranspileError(f"cannot capture this optimizer: {fault}. {EAGER_WAY_OUT}")


def tensor_in(optimizer: Any, slot: Slot) -> Any:
    """It is made as the first `step()` would make it, and so from a `set_state_dict()` too."""
    if slot.parameter.name not in optimizer._accumulators.get(slot.kind, ()):
        # The copy has the same state, but takes a group's settings for its own.
        maker = copy.copy(optimizer)
        maker.helper = paddle.base.layer_helper.LayerHelper(type(optimizer).__name__)
        own = [slot.parameter]
        with paddle.no_grad():
            maker._create_accumulators(
                paddle.base.framework.default_main_program().global_block(),
                own if slot.group is None else slot.group | {"params": own},
            )
    return optimizer._accumulators[slot.kind][slot.parameter.name]


def take_away(optimizer: Any, slot: Slot) -> Any:
    """For state that is sharded. What would take the rest for the whole raises from now on."""
    tensor = tensor_in(optimizer, slot)
    del optimizer._accumulators[slot.kind][slot.parameter.name]
    vars(optimizer).update(dict.fromkeys([_SHARDED, "state_dict", "step"], _refuse_whole_state))
    return tensor


def _refuse_whole_state(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a compiled step has sharded this optimizer's state, so no rank has all of it. Update "
        "through that step, and call save_checkpoint(step.plan, folder) on every rank to save it."
    )
