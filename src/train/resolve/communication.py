"""Derive how gradients, weights and activations travel between ranks."""

from train.resolve.draft import Draft


def derive_fsdp(draft: Draft) -> None:
    m = draft.megatron
    if not m.use_megatron_fsdp:
        return
    draft.derive("data_parallel_sharding_strategy", "optim_grads_params", "FSDP shards everything")
    if draft.on_gpu and draft["gpus"] > 1 and m.data_parallel_sharding_strategy != "no_shard":
        draft.derive("init_model_with_meta_device", True, "under FSDP no rank need hold the whole model")
    if m.megatron_fsdp_version == 2:
        draft.derive("use_distributed_optimizer", False, "FSDP version 2 shards the optimizer itself")
        return
    draft.derive(
        "megatron_fsdp_use_decoupled_grad", m.use_precision_aware_optimizer, "the optimizer reads it"
    )
    draft.derive("fsdp_manual_registration", m.nccl_ub, "it goes with nccl_ub")
    draft.derive("megatron_fsdp_cuda_graph_mode", m.cuda_graph_impl == "full_iteration", "the graph needs it")


def derive_overlap(draft: Draft) -> None:
    m = draft.megatron
    replicated = draft["gpus"] > draft["parallel.tp"] * draft["parallel.pp"]
    draft.derive("overlap_grad_reduce", replicated, "there are data-parallel ranks")
    gathers = m.overlap_grad_reduce and (m.use_distributed_optimizer or m.use_megatron_fsdp)
    draft.derive("overlap_param_gather", gathers, "it goes with overlapped gradient reduction")
    interleaved = draft["parallel.pp"] > 1 and bool(draft["parallel.vpp"])
    draft.derive("overlap_p2p_comm", interleaved, "there are virtual stages")
    draft.derive("batch_p2p_comm", not m.overlap_p2p_comm, "overlapped sends cannot be batched")
    draft.derive("align_param_gather", interleaved and m.overlap_param_gather, "there are virtual stages")

    by_gtp = max(m.gtp_weight_remat_size, m.expert_gtp_weight_remat_size) > 1
    sums = m.use_megatron_fsdp or m.calculate_per_token_loss or m.reduce_scatter_with_fp32_accumulation
    averages = draft.on_gpu and draft["gpus"] > 1 and not (sums or by_gtp)
    draft.derive("average_in_collective", averages, "NCCL divides while it sums")
