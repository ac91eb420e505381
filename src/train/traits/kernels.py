"""Our kernels, each with the reasons for which it may not apply. `train_models.fused` installs them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

from train.config.keys import spell
from train.config.megatron_fields import Fields

Reasons = Iterator[str]
_ROW_BYTES = 16  # Hopper's copy engine moves rows of whole 16-byte units.
_SCALE_BLOCK = 128  # The values that share a scale in fp8_sc.
_GLUON_RELEASE = (3, 6)  # Gluon is experimental, and its names change between releases of Triton.


@dataclass(frozen=True)
class Facts:
    """What an obstacle may read of a job, or of a draft."""

    m: Fields
    get: Callable[[str], Any]  # a key's value, or None where nobody has set it
    blocks: frozenset[str]  # those of the model's layers, by their names in `traits.blocks`

    @property
    def on_gpu(self) -> bool:
        return self.get("hw.capability") is not None

    def set_among(self, *names: str) -> Reasons:
        """Each of these fields needs Megatron's own code where it is set."""
        for name in names:
            if value := getattr(self.m, name):
                yield f"{name}={spell(value)} needs Megatron's own code"


def is_hopper(capability: float | None) -> bool:
    return 9 <= (capability or 0) < 10


def is_our_recipe(variant: str | None) -> bool:
    """`recipe=fast` and its own variants, which also take kernels that have run only over a stand-in."""
    return str(variant).partition("_")[0] == "fast"


def _weights_are_plain(job: Facts) -> Reasons:
    """Kernels that read a weight themselves need it whole, and its gradient buffer at hand."""
    yield from job.set_among("use_megatron_fsdp", "fp16", "batch_invariant_mode")
    if job.m.gtp_weight_remat_size > 1 or job.m.expert_gtp_weight_remat_size > 1:
        yield "GTP shards the weights"
    if any(isinstance(group, dict) and group.get("frozen") for group in job.get("optim.groups").values()):
        yield "optim.groups freezes weights"


def _replaces_linear_layers(job: Facts) -> Reasons:
    m = job.m
    yield from _weights_are_plain(job)
    if job.get("model.layer_spec"):
        yield "model.layer_spec chooses the modules"
    if m.fp8 or m.fp4:
        if job.get("precision.emulate"):
            yield "the precision is emulated"
        elif m.fp4 or m.fp8_recipe not in ("tensorwise", "delayed", "blockwise"):
            yield "its FP8 is that of precision=fp8_cs or fp8_ds or fp8_sc"
    if _in_blocks(job) and str(job.get("env.NVTE_FP8_BLOCK_SCALING_FP32_SCALES")) == "1":
        yield "its blocks' scales are powers of two"
    yield from job.set_among(
        "add_bias_linear",
        "activation_func_clamp_value",
        "activation_func_tanh_clamp_scale",
        "activation_func_fp8_input_store",
        "glu_linear_offset",
        "use_te_activation_func",
        "use_transformer_engine_op_fuser",
        "cpu_offloading",
        "fine_grained_activation_offloading",
        "fp8_recipe_attrs",
        "quant_recipe",
    )


def _is_swiglu(m: Fields) -> bool:
    return m.activation_func == "silu" and m.gated_linear_unit


def _in_blocks(job: Facts) -> bool:
    return bool(job.m.fp8) and job.m.fp8_recipe == "blockwise"


def _experts(job: Facts) -> Reasons:
    m = job.m
    if not m.num_moe_experts:
        yield "the model has no experts"
        return
    if job.on_gpu and not (m.bf16 and is_hopper(job.get("hw.capability"))):
        yield "its tiles are made for Hopper, in BF16 or FP8"
    if m.moe_token_dispatcher_type == "flex" and m.moe_flex_dispatcher_backend == "deepepv2":
        yield "it has not run behind DeepEP version 2"
    if not (_is_swiglu(m) or (m.activation_func == "squared_relu" and not m.gated_linear_unit)):
        yield "the activation is neither SwiGLU nor squared ReLU"
    inner = (m.moe_ffn_hidden_size or m.ffn_hidden_size or 0) // max(m.expert_tensor_parallel_size or 1, 1)
    unit = _SCALE_BLOCK if _in_blocks(job) else _ROW_BYTES
    if job.on_gpu and (inner % unit or (m.moe_latent_size or m.hidden_size or 0) % unit):
        yield f"an expert's widths are not multiples of {unit}"
    if m.fp8 and m.recompute_granularity == "selective" and "moe_act" in (m.recompute_modules or ()):
        yield "in FP8 it keeps the activation that recompute_modules=[moe_act] would drop"
    yield from _replaces_linear_layers(job)
    if m.fp8 and m.fp8_recipe == "delayed":
        if not m.moe_grouped_gemm:
            yield "under delayed scaling it needs moe_grouped_gemm"
        if m.recompute_granularity:
            yield "recomputation needs delayed scales of earlier steps"
    yield from job.set_among(
        "moe_mlp_glu_interleave_size",
        "moe_use_grouped_tensor",
        "moe_single_grouped_weight",
        "moe_pad_expert_input_to_capacity",
        "moe_apply_probs_on_input",
        "moe_paged_stash",
        "moe_megakernel_backend",
        "moe_virtual_expert_load_balance",
        "moe_ep_invariant_combine",
        "moe_training_matches_inference",
        "moe_shortcut_connection",
        "moe_expert_rank_capacity_factor",
        "moe_ncclep_zero_copy",
        "overlap_dispatch_backward_with_experts_wgrad",
    )


def _experts_by_name_only(job: Facts) -> Reasons:
    if _in_blocks(job) and not is_our_recipe(job.get("recipe")):
        yield (
            "in fp8_sc it gains by fewer copies and launches, which has been measured only under "
            "expert parallelism, so it needs recipe=fast or its name in kernels.use"
        )
    if job.m.moe_token_dispatcher_type == "flex" and not is_our_recipe(job.get("recipe")):
        yield (
            f"behind {job.m.moe_flex_dispatcher_backend} it has run only over a stand-in, "
            "so it needs recipe=fast, its name in kernels.use, or dispatch=alltoall"
        )


def _all_to_all(job: Facts) -> Reasons:
    m = job.m
    if m.moe_token_dispatcher_type != "alltoall" or m.expert_model_parallel_size == 1:
        yield "it is the exchange of dispatch=alltoall under expert parallelism"
    if (m.expert_tensor_parallel_size or m.tensor_model_parallel_size) > 1:
        yield "under parallel.etp, Megatron's exchange sends less between nodes"
    if m.cuda_graph_impl == "local":
        yield "its backward pass reads tables whose memory a local graph may have used again"
    yield from job.set_among("moe_router_padding_for_quantization")
    yield from _experts(job)


def _mlp(job: Facts) -> Reasons:
    if not _is_swiglu(job.m):
        yield "the activation is not SwiGLU"
    yield from _replaces_linear_layers(job)
    if _in_blocks(job):
        dense = job.m.ffn_hidden_size if "mlp" in job.blocks else None
        widths = filter(None, (dense, job.m.moe_shared_expert_intermediate_size))
        if any(width % (_SCALE_BLOCK * job.m.tensor_model_parallel_size) for width in widths):
            yield f"a rank's share of its width is not a multiple of {_SCALE_BLOCK}"
    if job.m.fp8 and not job.m.fp8_wgrad:
        yield "fp8_wgrad=false needs the activation in BF16"
    if job.m.fp8 and job.m.fp8_recipe == "delayed" and job.m.recompute_granularity:
        yield "recomputation needs delayed scales of earlier steps"
    if not job.m.fp8 or job.m.first_last_layers_bf16:  # In FP8, Transformer Engine takes those gradients.
        yield from job.set_among("delay_wgrad_compute")
    yield from job.set_among(
        "tp_comm_overlap",
        "symmetric_ar_type",
        "use_grouped_gemm_for_dense_mlp",
        "use_grouped_gemm_for_shared_expert",
        "moe_shared_expert_glu_interleave_size",
    )


def _without_dense_mlp(job: Facts) -> Reasons:
    m = job.m
    plain_shared = m.moe_shared_expert_intermediate_size and not (
        m.moe_shared_expert_overlap or m.moe_shared_expert_gate
    )
    if "mlp" not in job.blocks and not ("moe" in job.blocks and plain_shared):
        yield "the model has no dense MLP, and no shared expert that runs as one"


def _head(job: Facts) -> Reasons:
    yield from _weights_are_plain(job)
    yield from job.set_among(
        "fp8_output_proj",
        "use_mup",
        "mtp_kl_loss_weight",
        "mtp_loss_early_backward",
        "defer_embedding_wgrad_compute",
        "reuse_grad_buf_for_mxfp8_param_ag",
        "loss_scale",
        "moe_expert_rank_capacity_factor",
    )


def _fp8_head(job: Facts) -> Reasons:
    yield from _head(job)
    if not job.m.fp8 or job.get("precision.emulate"):
        yield "it needs a native FP8 precision"
    if not is_hopper(job.get("hw.capability")):
        yield "its tiles are made for Hopper"
    share = job.get("model.make_vocab_size_divisible_by") / job.m.tensor_model_parallel_size
    if share % _ROW_BYTES:
        yield f"model.make_vocab_size_divisible_by must be a multiple of {_ROW_BYTES} x parallel.tp"


def _adam(job: Facts) -> Reasons:
    m = job.m
    if m.optimizer != "adam" or job.get("optim.optimizer") or not m.decoupled_weight_decay:
        yield "the optimizer is not AdamW"
    if not m.use_distributed_optimizer:
        yield "it is part of the distributed optimizer"
    yield from _weights_are_plain(job)
    if m.use_precision_aware_optimizer:
        if m.main_params_dtype != "float32" or {m.exp_avg_dtype, m.exp_avg_sq_dtype} - {
            "float32",
            "bfloat16",
        }:
            yield "it needs main weights in FP32, and moments in FP32 or BF16"
        if m.fp8_param and m.fp8_recipe == "delayed":
            yield "the precision-aware optimizer quantizes the weights of fp8_ds itself"
    yield from job.set_among(
        "use_layer_wise_distributed_optimizer",
        "optimizer_cpu_offload",
        "optimizer_cuda_graph",
        "embedding_min_norm",
        "reuse_grad_buf_for_mxfp8_param_ag",
    )


def _muon(job: Facts) -> Reasons:
    if job.m.optimizer != "muon":
        yield "the optimizer is not Muon"
    if not job.m.decoupled_weight_decay:
        yield "its weight decay is decoupled"
    yield from _weights_are_plain(job)
    yield from job.set_among("muon_use_syrk")


def _qk_norm_rope(job: Facts) -> Reasons:
    """It enters through `fused_single_qkv_rope`, under which Megatron fails wherever that does not fit."""
    m = job.m
    rotary = job.get("model.position_embedding_type") == "rope"
    if m.multi_latent_attention or not (m.qk_layernorm and rotary and m.normalization == "RMSNorm"):
        yield "the attention has no RMSNorm on queries and keys before RoPE"
    if m.transformer_impl != "transformer_engine":
        yield "it needs Transformer Engine"
    if (m.num_query_groups or m.num_attention_heads or 0) < m.tensor_model_parallel_size:
        yield "a query group is split between ranks"
    if job.get("model.rope_type") == "yarn" and not m.multi_latent_attention:
        yield "YaRN scales the queries and keys"
    if job.get("megatron.fused_single_qkv_rope") is False:
        yield "fused_single_qkv_rope=false"
    if m.rotary_percent != 1:
        yield "RoPE turns only a part of each head"
    channels = m.kv_channels or 0
    if channels & (channels - 1):
        yield "kv_channels is not a power of two"
    yield from job.set_among(
        "qk_l2_norm",
        "rotary_interleaved",
        "no_rope_freq",
        "attention_output_gate",
        "flash_decode",
        "test_mode",
    )


def _attention(job: Facts) -> Reasons:
    m = job.m
    if not (m.bf16 and is_hopper(job.get("hw.capability"))):
        yield "it is written for Hopper, in BF16"
    if m.transformer_impl != "transformer_engine" or m.attention_backend not in ("auto", "fused"):
        yield "it takes the place of Transformer Engine's cuDNN attention"
    if "*" not in str(job.get("model.hybrid_layer_pattern") or "*"):
        yield "the model has no attention"
    latent = m.multi_latent_attention
    widths = (m.qk_head_dim + m.qk_pos_emb_head_dim, m.v_head_dim) if latent else (m.kv_channels,) * 2
    if widths not in ((128, 128), (192, 128)):
        yield "it needs heads of 128 channels, or MLA's 192 and 128"
    if m.context_parallel_size > 1:
        yield "context parallelism needs Transformer Engine's own attention"
    if m.deterministic_mode or str(job.get("env.NVTE_ALLOW_NONDETERMINISTIC_ALGO")) == "0":
        yield "the order of its sums varies from run to run"
    if m.softmax_type != "vanilla":
        yield f"softmax_type={m.softmax_type} needs Megatron's own code"
    yield from job.set_among(
        "attention_dropout",
        "qk_clip",
        "log_max_attention_logit",
        "window_size",
        "attn_logit_softcapping",
        "fp8_dot_product_attention",
        "fp8_multi_head_attention",
        "fp8_recipe_attrs",
        "quant_recipe",
        "cpu_offloading",
    )


def _mla_rope(job: Facts) -> Reasons:
    if not (job.m.multi_latent_attention and job.m.apply_rope_fusion):
        yield "it serves MLA under apply_rope_fusion"


def _quick_start(job: Facts) -> Reasons:
    """No compiling or autotuning. Without bias and dropout, a SwiGLU model would compile only a sum."""
    m = job.m
    if not _is_swiglu(m) or job.get("model.hybrid_layer_pattern") or m.moe_token_dispatcher_type == "flex":
        yield "torch.compile fuses part of this model's layers"
    if m.cross_entropy_loss_fusion and m.cross_entropy_fusion_impl == "native":
        yield "cross_entropy_fusion_impl=native is compiled"
    yield from job.set_among(
        "add_bias_linear",
        "hidden_dropout",
        "attention_output_gate",
        "linear_attention_freq",
        "activation_func_tanh_clamp_scale",
        "enable_mhc_connections",
    )


class Kernel(StrEnum):
    """The names in `kernels.use`, which stored configs keep."""

    ALL_TO_ALL = auto()
    EXPERTS = auto()
    HEAD = auto()
    FP8_HEAD = auto()
    MLP = auto()
    ADAM = auto()
    MUON = auto()
    ATTENTION = auto()
    QK_NORM_ROPE = auto()
    MLA_ROPE = auto()
    QUICK_START = auto()


@dataclass(frozen=True)
class KernelTraits:
    """The conditions under which a kernel can be used."""

    obstacles: Callable[[Facts], Reasons]
    # Why it is used only where it is asked for by name, though it would work.
    reservations: Callable[[Facts], Reasons] = lambda job: iter(())
    # Whether the job has the part that it would speed up. If not, the plan gives no reason for its absence.
    has_work: Callable[[Facts], object] = lambda job: True
    part_of: str | None = None  # The kernel that must be in use too.
    opt_in: bool = False  # It is used only where it is asked for.
    uses_gluon: Callable[[Facts], bool] = lambda job: False  # Each node then checks its release of Triton.

    def triton_obstacle(self, job: Facts, installed: tuple[int, ...] | None) -> str | None:
        if self.uses_gluon(job) and installed and installed != _GLUON_RELEASE:
            return "it is written for Triton {}.{}, and {}.{} is installed".format(
                *_GLUON_RELEASE, *installed
            )
        return None


KERNELS: dict[str, KernelTraits] = {
    Kernel.ALL_TO_ALL: KernelTraits(
        _all_to_all, has_work=lambda job: job.m.expert_model_parallel_size > 1, part_of=Kernel.EXPERTS
    ),
    Kernel.EXPERTS: KernelTraits(
        _experts, _experts_by_name_only, has_work=lambda job: job.m.num_moe_experts, uses_gluon=_in_blocks
    ),
    Kernel.HEAD: KernelTraits(_head),
    Kernel.FP8_HEAD: KernelTraits(_fp8_head, part_of=Kernel.HEAD, opt_in=True),
    Kernel.MLP: KernelTraits(
        _mlp,
        _without_dense_mlp,
        has_work=lambda job: "mlp" in job.blocks or job.m.moe_shared_expert_intermediate_size,
    ),
    Kernel.ADAM: KernelTraits(_adam, has_work=lambda job: job.m.optimizer == "adam"),
    Kernel.MUON: KernelTraits(_muon, has_work=lambda job: job.m.optimizer == "muon"),
    Kernel.ATTENTION: KernelTraits(_attention, uses_gluon=lambda job: True),
    Kernel.QK_NORM_ROPE: KernelTraits(
        _qk_norm_rope, has_work=lambda job: job.m.qk_layernorm and not job.m.multi_latent_attention
    ),
    Kernel.MLA_ROPE: KernelTraits(_mla_rope, has_work=lambda job: job.m.multi_latent_attention),
    Kernel.QUICK_START: KernelTraits(_quick_start),
}
