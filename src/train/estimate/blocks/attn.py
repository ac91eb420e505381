"""The costs of softmax attention."""

from collections.abc import Iterator

from train.estimate.blocks import base
from train.estimate.blocks.base import BlockCosts, Op, Saved, Tensor, Traffic
from train.estimate.rates import Rates
from train.estimate.shards import ModelPart, RankShape
from train.traits.blocks import attn
from train.traits.kernels import Kernel

# Over the queries and keys, for splitting the projection, for RoPE and for a norm on each.
_SPLIT_PASSES, _ROPE_PASSES, _NORM_PASSES = 2, 4, 7
_ROPE_LAUNCHES, _NORM_LAUNCHES = 8, 8
_GATE_PASSES, _GATE_LAUNCHES = 8, 3  # A product of two tensors forward, and two gradients backward.
# Two FLOPs forward and five backward, where the scores are computed again (Dao, 2023, FlashAttention-2).
_FLOPS_PER_MULTIPLY_ADD = 7
_CORE_PASSES, _CORE_LAUNCHES = 10, 12  # In each step of a context-parallel ring.
_OUR_CORE_PASSES = 7  # Before and after its loop. The loop's own loads hide behind its products.
_RING_LAUNCH_GROWTH = 1.5  # An allowance: a longer ring also has more partial results to merge.


def _core(s: RankShape, part: ModelPart, inputs: float, output: float, *recomputed_by: str) -> list[Tensor]:
    """Widths are for one token. The output projection shares the output, except under delayed scaling."""
    m, by_core = s.m, ("core_attn",)
    in_fp8 = part.quantized and m.fp8_dot_product_attention and "core_attn" not in s.recomputed
    tensors = [
        Tensor(s.tokens * inputs, 1 if in_fp8 else s.value_bytes, recomputed_by, by_core),
        Tensor(s.tokens * output, s.value_bytes, (), ("attn_proj",)),
        Tensor(s.tokens * m.num_attention_heads / s.tp, 4, by_core, by_core),
    ]
    if part.quantized and s.precision.delayed:
        tensors.append(Tensor(s.tokens * output, 1, (), ("attn_proj",)))
    if m.attention_backend == "unfused":
        scores = s.tokens * s.job.seq_length * m.num_attention_heads / s.tp
        tensors.append(Tensor(scores, s.value_bytes, by_core, by_core))
    return tensors


def _saved(s: RankShape, part: ModelPart) -> Saved:
    m, size = s.m, s.value_bytes
    if m.multi_latent_attention:
        return _latent_saved(s, part)
    queries = m.num_attention_heads * m.kv_channels / s.tp
    keys = max(m.num_query_groups / s.tp, 1) * m.kv_channels
    tensors = base.normed_input(s, part, offloaded_by=("qkv_linear",))
    tensors += _core(s, part, queries + 2 * keys, queries)
    if m.qk_layernorm:  # The fused kernel keeps the whole projection, and two norms keep their inputs.
        tensors.append(Tensor(s.tokens * (queries + keys * (2 if m.fused_single_qkv_rope else 1)), size))
    if m.attention_output_gate:  # The gate, and the gated output that the projection reads.
        tensors += [
            Tensor(s.tokens * queries, size),
            Tensor(s.tokens * queries, s.input_bytes(part.quantized)),
        ]
    # The queries' gradient is summed in FP32. cuDNN takes that of keys and values for each query head.
    for_each_head = keys < queries and Kernel.ATTENTION not in s.kernels
    gradients = (2 * queries + 2 * keys) * size + queries * (4 + 2 * size * for_each_head)
    return Saved(tensors, s.tokens * gradients + base.gathered(s))


def _latent_saved(s: RankShape, part: ModelPart) -> Saved:
    m, size, narrow = s.m, s.value_bytes, s.input_bytes(part.quantized)
    heads, hidden = m.num_attention_heads / s.tp, s.own_tokens * m.hidden_size
    queries, values = heads * (m.qk_head_dim + m.qk_pos_emb_head_dim), heads * m.v_head_dim
    latents = s.own_tokens * ((m.q_lora_rank or 0) + m.kv_lora_rank)
    readers = 2 if part.quantized and not m.mla_down_proj_fusion else 1  # Each quantizes its own copy.
    tensors = [
        Tensor(hidden, size, (), ("attn_norm",)),
        Tensor(hidden * readers, narrow, ("layernorm",), ("qkv_linear",)),
        Tensor(latents, size, (), ("qkv_linear",)),
        Tensor(latents, narrow, ("mla_up_proj",), ("qkv_linear",)),
        *_core(s, part, 2 * queries + values, values, "mla_up_proj"),
    ]
    return Saved(tensors, s.tokens * ((2 * queries + 2 * values) * size + 4 * queries) + base.gathered(s))


def _ops(s: RankShape, rates: Rates, part: ModelPart) -> Iterator[Op]:
    m, size = s.m, s.value_bytes
    yield from base.norm_and_residual(s)
    for matrix in s.weights(part).matrices:
        recomputed_by = ["mla_up_proj"] if matrix.name.endswith("_up") else []
        yield base.linear(s, rates, matrix, *recomputed_by)
    heads = s.tokens * m.num_attention_heads / s.tp
    if m.multi_latent_attention:
        queries = keys = heads * (m.qk_head_dim + m.qk_pos_emb_head_dim)
    else:
        queries, keys = heads * m.kv_channels, s.tokens * max(m.num_query_groups / s.tp, 1) * m.kv_channels
    normed = m.qk_layernorm and not (m.multi_latent_attention or m.fused_single_qkv_rope)
    rotated = s.job.config.model.position_embedding_type == "rope"
    passes = _SPLIT_PASSES + _ROPE_PASSES * rotated + _NORM_PASSES * normed
    ours = bool({Kernel.QK_NORM_ROPE, Kernel.MLA_ROPE} & set(s.kernels))
    launches: float = _ROPE_LAUNCHES + _NORM_LAUNCHES * normed
    yield Op(0, (queries + keys) * size * passes, launches, ("mla_up_proj",), ours=ours)
    if m.attention_output_gate:
        yield Op(0, _GATE_PASSES * queries * size, _GATE_LAUNCHES)
    flops = _FLOPS_PER_MULTIPLY_ADD * s.tokens * attn.TRAITS.mixing(m, s.job.seq_length) / s.tp
    dtype = "fp8" if part.quantized and m.fp8_dot_product_attention else "bf16" if size == 2 else "fp32"
    launches = _CORE_LAUNCHES * s.cp**_RING_LAUNCH_GROWTH
    ours = Kernel.ATTENTION in s.kernels
    moved = (_OUR_CORE_PASSES if ours else _CORE_PASSES) * queries * size * s.cp
    yield Op(rates.attend(flops, dtype), moved, launches, ("core_attn",), ours=ours)


def _traffic(s: RankShape, rates: Rates, part: ModelPart, math: float) -> Traffic:
    m = s.m
    width = 2 * max(m.num_query_groups / s.tp, 1) * m.kv_channels
    if m.multi_latent_attention:
        width = m.num_attention_heads * (m.qk_head_dim + m.qk_pos_emb_head_dim + m.v_head_dim) / s.tp
    size, near = s.tokens * width * s.value_bytes, rates.neighbours(s.cp, s.tp) == s.cp
    # Keys and values go round the ring in both passes, and their gradients in the second.
    ring = 3 * (s.cp - 1) * rates.send(size * near, size * (not near))
    tensor = base.tensor_parallel(s, rates, part, math, m.tp_comm_overlap)
    return Traffic(tensor, rates.exposed(ring, math / 2))


COSTS = BlockCosts(_saved, _ops, _traffic)
