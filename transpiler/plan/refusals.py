"""The words for what a plan does not serve."""

from ..analysis.roles import Role
from ..errors import TranspileError
from .spec import Capability, Spec

_REFUSALS = {
    Capability.JOIN: "join() cannot serve {}. Give every rank as many batches.",
    Capability.ELASTIC: "min_ranks cannot serve {}. Leave out one of the two.",
    Capability.GPU: "{} does not run on a GPU. Train on the CPU, or choose another.",
    Capability.PADDLE_OPS: (
        "{} needs our own ops, but this job uses Paddle's collective ops. Use GradAllReduce with "
        "no compression and a rank for each device, or train on the CPU or a GPU with "
        'backend="auto".'
    ),
}


def require(spec: Spec, capability: Capability, obstacle: str | None = None) -> None:
    """`obstacle` is one that the caller has found outside the spec."""
    codec, backend = spec.codec, spec.backend
    if capability not in spec.serves:
        obstacle = spec.rewriter
    elif capability is Capability.ELASTIC:
        obstacle = _obstacle_to_elastic(spec)
    elif capability is Capability.JOIN and spec.min_ranks:
        obstacle = "a job with min_ranks"
    elif codec and capability is not Capability.GPU:
        obstacle = f"{spec.rewriter} with compression={codec.name!r}"
    elif capability is Capability.PADDLE_OPS and spec.threads > 1:
        obstacle = f"{spec.rewriter} with {spec.threads} threads in one process"
    elif capability is Capability.JOIN and (backend.library or backend.on_gpu):
        obstacle = f"the backend {spec.backend_name}"
    elif capability is Capability.JOIN and spec.batch_norms and spec.accumulate_steps > 1:
        obstacle = "sync_batch_norm together with accumulate_steps"
    if obstacle:
        raise TranspileError(_REFUSALS[capability].format(obstacle))


def _obstacle_to_elastic(spec: Spec) -> str | None:
    if spec.backend.library or spec.backend.on_gpu:
        return f"the backend {spec.backend_name}"
    if spec.batch_norms:
        return "sync_batch_norm"
    for name in spec.state.with_role(Role.DISTRIBUTED):
        return f"`{name}`, which has is_distributed set"
    return None


def require_backend(spec: Spec) -> None:
    if spec.min_ranks:
        require(spec, Capability.ELASTIC)
    if spec.backend.library:
        require(spec, Capability.PADDLE_OPS)
    if spec.backend.on_gpu:
        require(spec, Capability.GPU)
    if spec.batch_norms and (spec.backend.library or spec.backend.on_gpu):
        raise TranspileError(
            f"sync_batch_norm needs our own ops on the CPU, not the backend {spec.backend_name}. "
            'Train there with backend="auto", or leave it off: each replica then normalises by its '
            "own share of the batch."
        )
    if spec.backend.on_gpu and spec.sparse:
        raise TranspileError(
            f"the gradient of `{spec.sparse[0]}` is sparse. On a GPU, Paddle adds up its rows in "
            "no fixed order, so the replicas would drift apart. Build the embedding with "
            "sparse=False."
        )


def require_static_collectives(spec: Spec) -> None:
    """In the main program."""
    if spec.backend.library:
        fault = "could deadlock with Paddle's own collective ops"
    elif spec.backend.on_gpu:
        fault = "runs only on the CPU"
    elif spec.min_ranks:
        fault = "cannot follow the members of a job with min_ranks"
    elif spec.threads > 1:
        fault = f"joins ranks, and would leave out the other {spec.threads - 1} threads of each"
    else:
        return
    raise TranspileError(
        f"a static collective in this training program {fault}. Fetch the value, and pass it to "
        "paddle_collective.ops.Communicator."
    )
