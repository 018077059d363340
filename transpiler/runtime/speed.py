"""Chooses a plan's kernels, and tunes the process for it."""

import warnings

from ...ops.loader import BuildError, has_onednn
from ...ops.process import tune_process
from ...ops.settings import wants_tuning
from ..ir.own_ops import load_ops
from ..ir.pir.cache_key import remember_cache_keys
from ..rewrite.kernels import Kernels
from .plan import Plan


def speed_up(plan: Plan) -> None:
    if not plan.is_for_cpu:
        return
    plan.tuning, is_wanted = tune_process(plan.spec.threads), wants_tuning()
    if not (is_wanted or plan.key):
        return
    try:
        load_ops()
    except BuildError as error:  # a program that is left as it was can do without
        warnings.warn(
            f"paddle-collective: this job runs on Paddle's slower kernels. {error}", stacklevel=1
        )
        return
    if is_wanted:
        remember_cache_keys()
    # Replicas must update alike, however each is tuned.
    if not plan.spec.backend.library:
        plan.kernels = Kernels(update=True, convolution=is_wanted and has_onednn(), bias=is_wanted)
