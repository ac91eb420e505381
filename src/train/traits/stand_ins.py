"""What a preflight can stand in for. The code of each is in `train_models.standins`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StandIn:
    """Plain code in the place of a library call, or of an instruction that this GPU lacks."""

    install: str  # The function that a worker calls. Named, since it imports torch.
    what: str  # What runs in place of what.
    covers: tuple[str, ...]  # Patterns of the settings that run over it.
    unread: tuple[str, ...] = ()  # Patterns of the settings that only the real thing reads.


_DISPATCHER = (
    "moe_token_dispatcher_type", "moe_flex_dispatcher_backend", "moe_expert_rank_capacity_factor",
    "moe_dispatch_fwd_dtype", "moe_combine_bwd_dtype",
)  # fmt: skip

STAND_INS = {
    "deepep": StandIn(
        "train_models.standins.deep_ep:install",
        "plain collectives for DeepEP's dispatch and combine",
        _DISPATCHER,
        ("moe_flex_dispatcher_num_sms",),
    ),
    "hybridep": StandIn(
        "train_models.standins.deep_ep:install",
        "plain collectives for HybridEP's dispatch and combine",
        _DISPATCHER,
        (
            "moe_flex_dispatcher_num_sms", "moe_hybridep_num_*", "moe_hybridep_routing_map_mode",
            "moe_permute_fusion_into_hybridep", "env.NVLINK_DOMAIN_SIZE", "env.USE_MNNVL", "env.NUM_OF_*",
        ),
    ),
    "ncclep": StandIn(
        "train_models.standins.nccl_ep:install",
        "plain collectives for NCCL EP's dispatch and combine",
        _DISPATCHER,
        ("moe_flex_dispatcher_num_sms", "env.NCCL_EP_*", "env.NVTE_EP_*"),
    ),
    "grouped_gemm": StandIn(
        "train_models.standins.grouped_gemm:install",
        "masked products for the grouped GEMM that reads its sizes on the GPU",
        ("moe_use_grouped_tensor", "use_transformer_engine_op_fuser", "env.NVTE_GROUPED_LINEAR_*"),
    ),
    "formats": StandIn(
        "train_models.standins.formats:install",
        "exact emulation for Blackwell's MXFP8 and NVFP4 kernels",
        (
            "precision.name", "fp8", "fp8_recipe", "fp4", "fp4_recipe", "fp8_output_proj",
            "fp8_dot_product_attention", "use_fused_mla_*", "use_grouped_gemm_for_shared_expert",
            "moe_use_grouped_tensor", "use_transformer_engine_op_fuser", "env.NVTE_DPA_FP8_*",
            "env.NVTE_CUTEDSL_*",
        ),
        (
            "env.CUDNNFE_*", "env.NVTE_CUDNN_MXFP8_*", "env.NVTE_MXFP8_*", "env.NVTE_USE_FAST_MATH",
        ),
    ),
    "attention": StandIn(
        "train_models.standins.attention:install",
        "rounding around BF16 attention for Blackwell's FP8 attention",
        ("fp8_dot_product_attention", "env.NVTE_DPA_FP8_*"),
    ),
    "norm": StandIn(
        "train_models.standins.norm:install",
        "an addition after cuDNN's norm, for the one that cuDNN 9.21 fuses",
        ("fused_residual_rmsnorm",),
    ),
    "mamba": StandIn(
        "train_models.standins.mamba:install",
        "our own scan for cuDNN's Mamba kernels",
        ("mamba_kernel_backend",),
    ),
}  # fmt: skip
