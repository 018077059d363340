"""What becomes of each field of a `DistributedStrategy`."""

import enum
from collections.abc import Iterator
from typing import Any

from ...errors import TranspileError
from ...runtime.launch import say_once


class Fate(enum.Enum):
    CARRIED_OUT = "carried out"
    IGNORED = "ignored"  # it cannot change what a collective job computes
    REFUSED = "refused"  # unless it has its default value


def _listing(fate: Fate, group: str, names: str) -> dict[str, Fate]:
    return {f"{group}.{name}".lstrip("."): fate for name in names.split()}


# A group that is listed itself stands for all its fields.
FIELDS = {
    **_listing(
        Fate.CARRIED_OUT,
        "",
        """amp dgc fp16_allreduce fuse_all_reduce_ops fuse_grad_size_in_MB gradient_merge lamb lars
        localsgd nccl_comm_num recompute sharding sync_batch_norm""",
    ),
    **_listing(
        Fate.IGNORED,
        "",
        """a_sync a_sync_configs calc_comm_same_stream conv_workspace_size_limit
        cudnn_batchnorm_spatial_persistent cudnn_exhaustive_search elastic find_unused_parameters
        fs_client_param fuse_grad_merge fuse_grad_size_in_num fuse_grad_size_in_TFLOPS
        hierarchical_allreduce_inter_nranks last_comm_group_size_MB split_data sync_nccl_allreduce
        use_hierarchical_allreduce without_graph_optimization""",
    ),
    **_listing(
        Fate.REFUSED,
        "",
        """adam_d2sum adaptive_localsgd adaptive_localsgd_configs asp auto auto_search
        downpour_table_param heter_ccl_mode is_fl_ps_mode mode pipeline pipeline_configs qat
        qat_configs semi_auto tensor_parallel tensor_parallel_configs
        trainer_desc_configs with_coordinator""",
    ),
    **_listing(
        Fate.CARRIED_OUT,
        "amp_configs",
        """custom_black_list custom_black_varnames custom_white_list decr_every_n_nan_or_inf
        decr_ratio incr_every_n_steps incr_ratio init_loss_scaling use_dynamic_loss_scaling
        use_fp16_guard use_pure_fp16""",
    ),
    **_listing(Fate.REFUSED, "amp_configs", "use_optimizer_fp16 use_pure_bf16"),
    **_listing(
        Fate.IGNORED,
        "build_strategy",
        """allow_cuda_graph_capture cache_runtime_context debug_graphviz_path enable_addto
        enable_auto_fusion enable_backward_optimizer_op_deps enable_inplace
        enable_sequential_execution fix_op_run_order fuse_all_optimizer_ops fuse_bn_act_ops
        fuse_bn_add_act_ops fuse_broadcast_ops fuse_dot_product_attention fuse_elewise_add_act_ops
        fuse_gemm_epilogue fuse_relu_depthwise_conv fuse_resunit fused_attention fused_feedforward
        reduce_strategy""",
    ),
    **_listing(Fate.CARRIED_OUT, "dgc_configs", "rampup_begin_step sparsity"),
    **_listing(Fate.IGNORED, "dgc_configs", "rampup_step"),
    **_listing(
        Fate.IGNORED,
        "execution_strategy",
        "num_iteration_per_drop_scope num_threads use_thread_barrier",
    ),
    **_listing(Fate.REFUSED, "execution_strategy", "num_iteration_per_run"),
    **_listing(Fate.CARRIED_OUT, "gradient_merge_configs", "k_steps"),
    **_listing(Fate.REFUSED, "gradient_merge_configs", "avg"),
    **_listing(Fate.IGNORED, "gradient_scale_configs", "scale_gradient"),
    **_listing(Fate.REFUSED, "gradient_scale_configs", "scale_strategy"),
    **_listing(
        Fate.IGNORED,
        "hybrid_configs",
        """cp_configs cp_mp_configs cp_sharding_configs default_comm_group_configs dp_configs
        dp_cp_configs dp_degree dp_sep_configs enable_optimizer_timer ep_configs
        moe_sharding_configs mp_configs pp_configs pp_tp_configs sep_configs sharding_configs
        sharding_degree split_norm_comm""",
    ),
    **_listing(
        Fate.REFUSED,
        "hybrid_configs",
        "cp_degree cp_sharding_degree ep_degree moe_sharding_degree mp_degree pp_degree sep_degree",
    ),
    **_listing(Fate.CARRIED_OUT, "lamb_configs", "exclude_from_weight_decay lamb_weight_decay"),
    **_listing(
        Fate.CARRIED_OUT,
        "lars_configs",
        "epsilon exclude_from_weight_decay lars_coeff lars_weight_decay",
    ),
    **_listing(Fate.CARRIED_OUT, "localsgd_configs", "begin_step k_steps"),
    **_listing(Fate.CARRIED_OUT, "recompute_configs", "checkpoints"),
    **_listing(
        Fate.IGNORED,
        "recompute_configs",
        "checkpoint_shape enable_offload enable_tuning refined_ops_patterns",
    ),
    **_listing(Fate.CARRIED_OUT, "sharding_configs", "gradient_merge_acc_step"),
    **_listing(
        Fate.IGNORED,
        "sharding_configs",
        """_dp_as_optimizer_sharding dp_degree enable_tuning hybrid_dp optimize_cast
        optimize_offload pp_allreduce_in_optimize segment_anchors segment_broadcast_MB
        sharding_degree sharding_segment_strategy stage use_calc_stream""",
    ),
    **_listing(Fate.REFUSED, "sharding_configs", "mp_degree pp_degree"),
}

_WAYS_OUT = {
    "adaptive_localsgd": "Use localsgd, with a fixed k_steps.",
    "gradient_merge_configs.avg": "Leave it True, and multiply the loss by k_steps.",
    "gradient_scale_configs.scale_strategy": 'Leave it "avg", and scale the loss instead.',
}


# Of those that are carried out for a static program. All others are refused, with their way out.
_IN_DYGRAPH = {
    **_listing(Fate.CARRIED_OUT, "", "fuse_grad_size_in_MB"),
    **_listing(Fate.IGNORED, "", "fuse_all_reduce_ops nccl_comm_num recompute recompute_configs"),
}
_DYGRAPH_WAY_OUT = (
    "Turn it off, or train through the compile() of a rewriter that does it: docs/fleet.md lists "
    "one for each field."
)


def fate_of(field: str) -> Fate | None:
    """`field` is a path, such as "amp_configs.incr_ratio"."""
    while field and field not in FIELDS:
        field = field.rpartition(".")[0]
    return FIELDS.get(field)


def check_fields(strategy: Any, in_dygraph: bool = False) -> None:
    """Refuse or log those that were changed and are not carried out. This takes the protobuf."""
    ignored = []
    for field, value in _changes(strategy):
        switch = field.partition(".")[0].removesuffix("_configs")
        is_idle = "_configs." in field and not getattr(strategy, switch, True)
        fate, way_out = fate_of(field), _WAYS_OUT.get(field, "Leave it at its default.")
        if in_dygraph and fate is Fate.CARRIED_OUT:
            fate = _IN_DYGRAPH.get(field.partition(".")[0], Fate.REFUSED)
            way_out = _DYGRAPH_WAY_OUT
        if is_idle:
            ignored.append(f"{field} ({switch} is off)")
        elif fate is Fate.IGNORED:
            ignored.append(field)
        elif fate is not Fate.CARRIED_OUT:
            shown = f" = {value!r}" if isinstance(value, int | float | str) else ""
            does = "changes" if fate else "is not known to us, and may change"
            raise TranspileError(
                f"strategy.{field}{shown} {does} what the job computes, and paddle-collective does "
                f"not carry it out{' in dygraph mode' * in_dygraph}. {way_out}"
            )
    if ignored:
        names = ", ".join(ignored)
        say_once(
            f"these fields of the strategy cannot change the result, and are ignored: {names}."
        )


def _changes(message: Any, group: str = "") -> Iterator[tuple[str, Any]]:
    defaults = type(message)()
    for field, value in message.ListFields():
        if hasattr(value, "ListFields"):
            yield from _changes(value, f"{group}{field.name}.")
        elif value != getattr(defaults, field.name):
            yield group + field.name, value
