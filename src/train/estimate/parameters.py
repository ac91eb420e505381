"""Count a model's parameters, block by block."""

from dataclasses import dataclass

from train.config.megatron_fields import Fields
from train.job import Job

_MAMBA_TAPS = 4


@dataclass(frozen=True)
class Block:
    """The parameters of one block, with the norm in front of it."""

    matrices: int  # Every token passes through these.
    others: int  # Norms, biases and Mamba's small tensors.
    expert: int = 0  # The matrices of one routed expert.
    expert_biases: int = 0


@dataclass(frozen=True)
class Parameters:
    total: int
    active: int


def norm_size(m: Fields, width: int) -> int:
    return width * (2 if m.normalization == "LayerNorm" else 1)


def _attention(m: Fields) -> Block:
    hidden, heads = m.hidden_size, m.num_attention_heads
    others = norm_size(m, hidden) + hidden * m.add_bias_linear
    if m.multi_latent_attention:
        queries = heads * (m.qk_head_dim + m.qk_pos_emb_head_dim)
        matrices = m.q_lora_rank * (hidden + queries) if m.q_lora_rank else hidden * queries
        matrices += hidden * (m.kv_lora_rank + m.qk_pos_emb_head_dim)
        matrices += heads * (m.kv_lora_rank * (m.qk_head_dim + m.v_head_dim) + m.v_head_dim * hidden)
        return Block(matrices, others + m.qk_layernorm * norm_size(m, (m.q_lora_rank or 0) + m.kv_lora_rank))
    projected = m.kv_channels * (heads * (1 + m.attention_output_gate) + 2 * m.num_query_groups)
    others += m.qk_layernorm * 2 * norm_size(m, m.kv_channels) + projected * (
        m.add_qkv_bias or m.add_bias_linear
    )
    return Block(hidden * (projected + heads * m.kv_channels), others)


def _feed_forward(m: Fields, outer: int, inner: int) -> tuple[int, int]:
    """Its weights and its biases."""
    first = inner * (2 if m.gated_linear_unit else 1)
    return outer * (first + inner), (first + outer) * bool(m.add_bias_linear and inner)


def _mlp(m: Fields) -> Block:
    matrices, biases = _feed_forward(m, m.hidden_size, m.ffn_hidden_size)
    return Block(matrices, biases + norm_size(m, m.hidden_size))


def _moe(m: Fields) -> Block:
    hidden, latent, experts = m.hidden_size, m.moe_latent_size or 0, m.num_moe_experts or 0
    shared, biases = _feed_forward(m, hidden, m.moe_shared_expert_intermediate_size or 0)
    biases += (experts + (latent + hidden) * bool(latent)) * m.add_bias_linear
    matrices = shared + hidden * (experts + 2 * latent + bool(shared and m.moe_shared_expert_gate))
    expert = _feed_forward(m, latent or hidden, m.moe_ffn_hidden_size or 0)
    return Block(matrices, biases + norm_size(m, hidden), *expert)


def mamba_heads(m: Fields) -> int:
    return int(m.mamba_num_heads or 2 * m.hidden_size // m.mamba_head_dim)


def _mamba(m: Fields) -> Block:
    heads, states = mamba_heads(m), 2 * m.mamba_num_groups * m.mamba_state_dim
    inner = heads * m.mamba_head_dim
    convolution = (inner + states) * (_MAMBA_TAPS + 1)
    others = norm_size(m, m.hidden_size) + convolution + 3 * heads + inner
    return Block(m.hidden_size * (3 * inner + states + heads), others)


def block(m: Fields, name: str) -> Block:
    return {"attn": _attention, "mlp": _mlp, "moe": _moe, "mamba": _mamba}[name](m)


def count_parameters(job: Job, with_mtp: bool = False) -> Parameters:
    """Without vocabulary padding. The active count includes the embeddings."""
    m, model = job.megatron, job.config.model
    tables = 1 if model.share_embeddings_and_output_weights else 2
    shared = tables * model.vocab_size * m.hidden_size + norm_size(m, m.hidden_size)
    layers = job.layers
    if with_mtp and m.mtp_num_layers:
        copies = 1 if m.mtp_use_repeated_layer else m.mtp_num_layers
        layers += job.prediction_layers * copies
        shared += copies * (2 * m.hidden_size**2 + 3 * norm_size(m, m.hidden_size))
    blocks = [block(m, name) for layer in layers for name in layer]
    shared += sum(each.matrices + each.others for each in blocks)
    per_expert = sum(each.expert + each.expert_biases for each in blocks)
    return Parameters(shared + per_expert * (m.num_moe_experts or 0), shared + per_expert * m.moe_router_topk)
