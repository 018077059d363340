"""What we know about Paddle's ops by their names, which are as `Op.type` has them."""

from typing import NamedTuple

import paddle

from .graph import Graph, Op, Var


def named(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Ops that may differ between ranks on the same inputs. Besides these, any op with a seed.
VARYING = named(
    """bernoulli binomial dirichlet dropout exponential feed gumbel_softmax load load_combine
    multinomial pdc_static_all_to_all pdc_static_all_to_all_grad pdc_static_all_gather_grad
    pdc_static_all_reduce_grad pdc_static_broadcast_grad pdc_static_reduce_scatter
    pdc_static_nonlinear_reduce_scatter pdc_static_reduce_scatter_grad poisson py_func randint
    random randperm read read_file rrelu seed standard_gamma"""
)
# Quantization's, which keep statistics of the values that they see.
RANGE_TRACKERS = named(
    """fake_quantize_dequantize_moving_average_abs_max fake_quantize_moving_average_abs_max
    fake_quantize_range_abs_max moving_average_abs_max_scale quantize_linear"""
)
COLLECTIVES = named("all_gather all_reduce broadcast")
# The mean may be taken before or after any of these. The backward pass itself uses them.
LINEAR = named(
    """add add_n assign cast concat flip reshape scale split split_with_num squeeze stack
    transpose unsqueeze"""
)
# These turn a gradient into a figure about it, such as the norm that clipping uses.
SUMMARIES = named(
    """all amax amin any frobenius_norm isfinite isinf isnan l1_norm max mean min p_norm shape
    shape64 squared_l2_norm sum"""
)
UNSCALE, UPDATE_LOSS_SCALE = "check_finite_and_unscale", "update_loss_scaling"
# These work in place on all gradients at once, and mix none with another.
LOSS_SCALING = frozenset({UNSCALE, UPDATE_LOSS_SCALE})
# Only their first input counts, even if their output is among the others.
ASSIGNMENTS = named("assign assign_out")
# The results of these and of their gradient ops have memory of their own. Any other op's may lie in
# that of an input: a reshape's does, but so does what einsum keeps for its gradient.
MAKE_NEW_MEMORY = named(
    """add add_n batch_norm conv2d conv2d_transpose conv3d depthwise_conv2d divide embedding
    group_norm layer_norm linear linear_v2 lookup_table lookup_table_v2 matmul matmul_v2 mul
    multiply sign squared_l2_norm subtract"""
)
LOOKUP_GRADIENTS = named("embedding_grad lookup_table_grad lookup_table_v2_grad")
SAVES = named("save save_combine")
PRODUCTS = named("multiply")  # of each value
MOMENTUM = named("momentum merged_momentum")
SUM, SQUARED_NORM, SCALE, SIGN, CONSTANT = "add_n", "squared_l2_norm", "scale", "sign", "full"
# These attributes say where an op stands or runs, or are meant to differ between ranks.
WITHOUT_EFFECT = named("op_role origin_id place_type seed")

_OPTIMIZERS = {"sgd": "sgd", "momentum": "momentum", "adam": "adam", "adamw": "adam"}
# Their settings that we do not carry out, with the values that ask for nothing.
_UNUSED = {"rescale_grad": 1, "amsgrad": False, "use_global_beta_pow": False, "lr_ratio": 1}


class Settings(NamedTuple):
    beta1: float = 0  # or the momentum
    beta2: float = 0
    epsilon: float = 0
    l1: float = 0  # these two add to the gradient
    l2: float = 0
    shrink: float = 0  # AdamW's decay

    def __str__(self) -> str:
        return ", ".join(f"{name}={value:.7g}" for name, value in self._asdict().items() if value)


class Optimizer(NamedTuple):
    """The op that updates one parameter."""

    op: Op
    kind: str  # "sgd", "momentum", "nesterov" or "adam"
    settings: Settings
    parameter: Var
    gradient: Var  # as it is given
    moments: list[Var]
    powers: list[Var]  # of Adam's betas
    rate: Var
    skip: Var | None


def kind_of_optimizer(op: Op) -> str | None:
    return _OPTIMIZERS.get(op.type)


def class_of_optimizer(op: Op) -> str:
    if op.type.startswith("merged_"):
        return "an optimizer with use_multi_tensor=True"
    classes = {each.lower(): each for each in paddle.optimizer.__all__}
    return str(classes.get(op.type, "another optimizer"))


def read_optimizer(graph: Graph, op: Op) -> Optimizer:
    """For an op of a known kind. A ValueError has the setting that we cannot carry out."""
    slots, given = graph.describe(op)
    kind, settings = _OPTIMIZERS[op.type], Settings()
    for setting, unused in _UNUSED.items():
        if given.get(setting, unused) != unused:
            raise ValueError(f"{setting}={given[setting]}")
    if kind == "adam":
        for setting in Settings._fields[:3]:
            if given.get(setting) is None:
                raise ValueError(f"a tensor for {setting}")
        shrink = given["coeff"] if given.get("with_decay") else 0
        settings = Settings(given["beta1"], given["beta2"], given["epsilon"], shrink=shrink)
    elif kind == "momentum":
        decays = given.get("regularization_method") == "l2_decay"
        settings = Settings(given["mu"], l2=given["regularization_coeff"] if decays else 0)
        kind = "nesterov" if given["use_nesterov"] else kind

    def some(*names: str) -> list[Var]:
        return [var for name in names for var in slots.get(name, ())]

    [parameter, gradient, rate] = some("param", "grad", "learningrate")
    moments, powers = some("velocity", "moment1", "moment2"), some("beta1pow", "beta2pow")
    skip = next(iter(some("skipupdate")), None)
    return Optimizer(op, kind, settings, parameter, gradient, moments, powers, rate, skip)


def unscaled_by(graph: Graph, op: Op) -> tuple[list[Var], Var]:
    """The gradients and the loss scale of an UNSCALE op."""
    slots = graph.describe(op)[0]
    return slots["x"], slots["scale"][0]


def factor_of(graph: Graph, op: Op) -> float | None:
    """Of a SCALE op that adds nothing, if it is known."""
    settings = graph.describe(op)[1]
    return None if settings["bias"] else settings.get("scale")


def ids_of(graph: Graph, op: Op) -> Var:
    """For one of the LOOKUP_GRADIENTS."""
    slots = graph.describe(op)[0]
    return (slots.get("ids") or slots["x"])[0]


def output_axis(op: Op) -> int | None:
    """For a product with a matrix or a filter, the axis of that which its outputs lie along."""
    if "conv" in op.type:
        return 0
    return -1 if "mul" in op.type or "linear" in op.type else None
