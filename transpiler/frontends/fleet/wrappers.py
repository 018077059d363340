"""The strategies that Paddle carries out in one process, each by an optimizer of its own."""

import math
from typing import Any

import paddle
from paddle.incubate.optimizer import LarsMomentumOptimizer, RecomputeOptimizer

from ...errors import TranspileError
from ...runtime.launch import say_once
from .job import cluster

_SMALLEST_UNDER_DGC = 16384  # fleet sends tensors with fewer values whole


def before_minimize(optimizer: Any, strategy: Any) -> list[str]:
    """The switches that come too late for a program in which the optimizer has minimized."""
    switches = [name for name in ("amp", "lamb", "lars") if getattr(strategy, name)]
    return switches + ["dgc"] * _clips_under_dgc(optimizer, strategy)


def wrapped(optimizer: Any, strategy: Any) -> list[Any]:
    """The optimizer that updates, and then those around it. `strategy` is the protobuf."""
    for switch, kind in (("lamb", "Adam"), ("lars", "Momentum"), ("dgc", "Momentum")):
        if getattr(strategy, switch) and not isinstance(optimizer, getattr(paddle.optimizer, kind)):
            raise TranspileError(
                f"strategy.{switch} works on paddle.optimizer.{kind}, not on "
                f"{type(optimizer).__name__}. Change the optimizer, or turn {switch} off."
            )
    is_pir = isinstance(paddle.static.default_main_program(), paddle.pir.Program)
    if strategy.amp and is_pir:
        raise TranspileError(
            "strategy.amp needs Paddle's own static.amp, which does not train a PIR program. Turn "
            "it off, or use Paddle 2.6.2."
        )
    if _clips_under_dgc(optimizer, strategy):
        optimizer._grad_clip = _ClipBeforeDgc(optimizer._grad_clip.clip_norm)
    if strategy.lamb:
        optimizer = _lamb(optimizer, strategy.lamb_configs)
    if strategy.lars:
        optimizer = _lars(optimizer, strategy.lars_configs)
    layers = [optimizer]
    if strategy.recompute:
        if is_pir or not (checkpoints := list(strategy.recompute_configs.checkpoints)):
            why = "Paddle has none for PIR" if is_pir else "it lists no checkpoints"
            say_once(
                f"strategy.recompute is ignored: {why}. The result is the same, in more memory."
            )
        else:
            layers.append(RecomputeOptimizer(optimizer))
            layers[-1]._set_checkpoints(checkpoints)
            layers[-1].inner_opt = optimizer  # by which amp finds whom to tell of an overflow
    if strategy.amp:
        layers.append(_amp(layers[-1], strategy.amp_configs))
    return layers


def _clips_under_dgc(optimizer: Any, strategy: Any) -> bool:
    clip = getattr(optimizer, "_grad_clip", None)
    return bool(strategy.dgc) and isinstance(clip, paddle.nn.ClipGradByNorm)


class _ClipBeforeDgc(paddle.nn.ClipGradByNorm):  # type: ignore[misc]
    """Fleet clips a rank's 1/W of a large gradient at limit / sqrt(W). Ours is the whole of it."""

    def __call__(self, params_grads: Any) -> Any:
        clipped = []
        for parameter, gradient in params_grads:
            is_large = math.prod(parameter.shape) >= _SMALLEST_UNDER_DGC
            limit = self.clip_norm * math.sqrt(cluster().size if is_large else 1)
            clipped += paddle.nn.ClipGradByNorm(limit)([(parameter, gradient)])
        return clipped


def _lamb(adam: Any, configs: Any) -> Any:
    endings = tuple(configs.exclude_from_weight_decay)
    return paddle.optimizer.Lamb(
        adam._learning_rate,
        configs.lamb_weight_decay,
        adam._beta1,
        adam._beta2,
        adam._epsilon,
        adam._parameter_list,
        adam._grad_clip,
        exclude_from_weight_decay_fn=lambda parameter: parameter.name.endswith(endings),
        name=adam._name,
    )


def _lars(momentum: Any, configs: Any) -> Any:
    return LarsMomentumOptimizer(
        momentum._learning_rate,
        momentum._momentum,
        configs.lars_coeff,
        configs.lars_weight_decay,
        momentum._parameter_list,
        momentum.regularization,
        momentum._grad_clip,
        momentum._name,
        list(configs.exclude_from_weight_decay),
        configs.epsilon,
    )


def _amp(optimizer: Any, configs: Any) -> Any:
    lists = (configs.custom_white_list, configs.custom_black_list, configs.custom_black_varnames)
    same = """init_loss_scaling incr_every_n_steps decr_every_n_nan_or_inf incr_ratio decr_ratio
        use_dynamic_loss_scaling use_pure_fp16 use_fp16_guard""".split()  # noqa: SIM905
    # Paddle takes its later `decorate` for a call with keywords.
    return paddle.static.amp.decorate(
        optimizer,
        paddle.static.amp.AutoMixedPrecisionLists(*map(set, lists)),
        *(getattr(configs, name) for name in same),
    )
