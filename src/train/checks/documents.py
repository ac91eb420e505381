"""Document masking must be honoured by every layer."""

import math

from train.checks.layout import CP, TP, blocks
from train.checks.problem import conflict, error, warning
from train.checks.terms import Problems, needs
from train.job import Job
from train.traits.blocks import BLOCKS
from train.traits.kernels import is_hopper

_MASK, _MOST = "data.mask_documents", "data.max_documents"
_REPEATABLE_SCORES = 2**30  # Documents x heads x length x length. The workspace has 128 bytes for each.


def layers_honour_the_mask(job: Job) -> Problems:
    m, data, parallel = job.megatron, job.config.data, job.config.parallel
    if data.max_documents and not (data.mask_documents and m.cuda_graph_impl != "none"):
        message = f"{_MOST} does nothing without {_MASK} and CUDA graphs."
        yield conflict([_MOST, _MASK, "graphs.impl"], message, {_MOST: None})
    if not data.mask_documents:
        return
    if not job.task.has_documents:
        yield error([_MASK], f"{job.task.title} has one sequence in each row.", {_MASK: False})
    for block in (BLOCKS[name] for name in sorted(blocks(job)) if BLOCKS[name].carries_state):
        message = f"A {block.title} layer would carry its state from one document into the next."
        yield error([_MASK, "model.hybrid_layer_pattern"], message, {_MASK: False})
    for name in ("fp8_dot_product_attention", "fp8_multi_head_attention", "use_fused_mla_kv_rope_quant"):
        yield from needs(job, name, False, "attention over whole rows", _MASK)
    if parallel.cp == 1:
        return
    if m.num_attention_heads % (parallel.tp * parallel.cp):
        message = (
            "With document masking, context-parallel ranks share out the heads: TP x CP must divide them."
        )
        yield conflict([CP, TP, "num_attention_heads", _MASK], message, {CP: 1})
    why = "each head on one rank, which masking under CP does not keep"
    if m.softmax_type != "vanilla":  # It is part of the architecture, so the layout gives way.
        yield conflict([CP, "softmax_type", _MASK], f"Attention sinks need {why}.", {CP: 1})
    for name in ("qk_clip", "log_max_attention_logit"):
        yield from needs(job, name, False, why, CP)
    for name in ("cp_comm_type", "hierarchical_context_parallel_sizes"):
        yield from needs(job, name, False, "Transformer Engine's own context parallelism", _MASK)


def repeatable_attention_has_room(job: Job) -> Problems:
    """Transformer Engine takes every document for a whole row, and refuses cuDNN from a certain size on."""
    m, data = job.megatron, job.config.data
    repeats = job.env.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"
    by_cudnn = m.transformer_impl != "local" and m.attention_backend == "fused"
    if not (data.mask_documents and repeats and by_cudnn and is_hopper(job.config.hw.capability)):
        return
    heads = m.num_attention_heads // (m.tensor_model_parallel_size * m.context_parallel_size)
    too_many = math.ceil(_REPEATABLE_SCORES / (max(heads, 1) * job.seq_length**2))
    keys = [_MASK, "deterministic_mode", "env.NVTE_ALLOW_NONDETERMINISTIC_ALGO", "seq_length"]
    message = f"On Hopper, cuDNN's repeatable attention cannot take a micro-batch of {too_many} documents."
    if (data.max_documents or job.micro_batch_size) >= too_many:
        yield error(keys, message, {_MASK: False})
    elif not data.max_documents:
        yield warning(keys, f"{message} The run would stop at the first that has so many.")


RULES = (layers_honour_the_mask, repeatable_attention_has_room)
