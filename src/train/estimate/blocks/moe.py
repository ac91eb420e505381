"""The costs of a mixture of experts."""

from collections.abc import Iterator

from train.estimate.blocks import base
from train.estimate.blocks.base import EXPERT_TILE, BlockCosts, Op, Saved, Tensor, Traffic
from train.estimate.rates import Rates
from train.estimate.shards import Matrix, ModelPart, RankShape
from train.estimate.state import gradient_bytes
from train.traits.kernels import Kernel

# Our GEMMs gather the tokens of experts as small as this: `train_kernels.activation_gemm.gathering_pays`.
GATHERED_WIDTH, GATHERED_ROWS = 1024, 1536
_ROUTER_BYTES = 120  # For each token and expert: thirty passes over FP32 scores and masks.
_ROUTER_LAUNCHES, _FUSED_ROUTER_LAUNCHES = 60, 25
# Over the routed tokens: permuting and its reverse; a flex dispatcher's; each further sorting or padding.
_PERMUTE_PASSES, _FLEX_PASSES, _REORDER_PASSES = 4, 6, 8
_DISPATCH_LAUNCHES = 50
_BACKWARD_SHARE = 0.6  # Of an activation's traffic.
_ROUTING_TABLES, _LOCAL_ROUTING_TABLES = 5, 3  # Kept in 32 bits for each token and expert.


def _experts(s: RankShape, part: ModelPart) -> Saved:
    m, size, narrow = s.m, s.value_bytes, s.input_bytes(part.quantized)
    ours, capacity = Kernel.EXPERTS in s.kernels, m.moe_expert_rank_capacity_factor or 1
    rows = s.expert_rows + s.local_experts * EXPERT_TILE * ours
    # A paged stash packs the rows that were used, out of buffers that have the rank's whole capacity.
    stored = rows * (m.moe_paged_stash_buffer_size_factor_cuda if m.moe_paged_stash else capacity)
    outer, inner = m.moe_latent_size or m.hidden_size, m.moe_ffn_hidden_size / s.etp
    first = inner * (2 if m.gated_linear_unit else 1)
    tokens_stay = ours and s.ep * s.etp == 1 and m.cuda_graph_impl != "local" and not part.quantized
    gathers = tokens_stay and inner <= GATHERED_WIDTH and rows < GATHERED_ROWS * s.local_experts
    op_fuser = m.use_transformer_engine_op_fuser
    tensors = [
        Tensor(stored * outer * (not gathers), narrow, ("moe",), ("expert_fc1", "fused_group_mlp")),
        Tensor(stored * first, size, ("moe",), ("moe_act", "fused_group_mlp")),
    ]
    if part.quantized or not ours:
        tensors.append(Tensor(stored * inner, narrow, ("moe", "moe_act"), ("fused_group_mlp",)))
    if not (ours or op_fuser or m.bias_activation_fusion or m.use_fused_weighted_squared_relu):
        tensors.append(Tensor(stored * first, size, ("moe", "moe_act"), ("moe_act",)))

    # The copies of the routed tokens that are alive at once, on their way to the experts and back.
    exchanged = s.ep * s.etp > 1
    if ours:
        copies = 1 + 3 * exchanged
    elif s.dispatcher == "flex":
        copies = 2
    else:
        copies = 3 + exchanged + part.quantized
    working = rows * capacity * max(copies * outer + inner * ours, outer + first + inner) * size
    staged = rows * capacity * ((outer + inner) * narrow + first * size) * m.moe_paged_stash
    return Saved(tensors, working + staged)


def _saved(s: RankShape, part: ModelPart) -> Saved:
    m, hidden, narrow = s.m, s.own_tokens * s.m.hidden_size, s.input_bytes(part.quantized)
    experts = _experts(s, part)
    tables = _LOCAL_ROUTING_TABLES if Kernel.EXPERTS in s.kernels and s.ep * s.etp == 1 else _ROUTING_TABLES
    tensors = [
        Tensor(hidden, s.value_bytes, (), ("mlp_norm",)),
        Tensor(hidden, s.value_bytes, ("layernorm",)),
        Tensor(s.own_tokens * (m.num_moe_experts or 0) * tables, 4, ("moe",)),
        *experts.tensors,
    ]
    if m.moe_latent_size:
        tensors.append(Tensor(s.own_tokens * m.moe_latent_size + hidden * part.quantized, narrow, ("moe",)))
    working = experts.working + 2 * s.hidden_bytes
    if m.moe_shared_expert_intermediate_size:
        shared = base.feed_forward(s, part, m.moe_shared_expert_intermediate_size, "moe", "shared_experts")
        tensors, working = tensors + shared.tensors, max(working, shared.working)
    return Saved(tensors, working)


def _moved_by_our_gemms(s: RankShape, matrix: Matrix) -> float:
    """They load while they multiply, which leaves the sum of the weight gradient, and the quantizing.

    That reads each value once, since its maximum comes with it, and writes it in two layouts.
    """
    values = matrix.tokens * (matrix.inputs + matrix.outputs)
    quantizing = values * (s.value_bytes + 2 * s.input_bytes(True)) if matrix.quantized else 0
    if matrix.quantized and Kernel.ALL_TO_ALL in s.kernels:  # The tokens and their gradient arrive in FP8.
        quantizing -= matrix.tokens * (s.m.moe_latent_size or s.m.hidden_size) * (s.value_bytes - 1)
    return 2 * matrix.size * gradient_bytes(s) + quantizing


def _our_passes(s: RankShape, part: ModelPart) -> float:
    """Over the routed tokens. In FP8, quantizing does the permuting on its way."""
    if s.dispatcher in ("flex", "allgather") or (s.ep * s.etp > 1 and Kernel.ALL_TO_ALL not in s.kernels):
        return _FLEX_PASSES if s.dispatcher == "flex" else _PERMUTE_PASSES + _REORDER_PASSES
    at_the_experts = _PERMUTE_PASSES / 2 if part.quantized else _PERMUTE_PASSES
    if s.ep == 1:
        return at_the_experts
    # Each of the four exchanges is written and read, and under FP8 two of them are half as large.
    return (
        at_the_experts
        + (5 if part.quantized else 8) * _reached(s.ep, s.m.moe_router_topk) / s.m.moe_router_topk
    )


def _activation(s: RankShape, part: ModelPart) -> Op:
    """In our GEMMs' epilogues, its forward pass hides behind the products."""
    op = base.activation(s, s.expert_rows * s.m.moe_ffn_hidden_size / s.etp, "moe", "moe_act")
    if Kernel.EXPERTS not in s.kernels:
        return op
    in_blocks = part.quantized and s.precision.scaling != "tensor"
    return op._replace(moved=op.moved * (1 if in_blocks else _BACKWARD_SHARE), ours=True)


def _ops(s: RankShape, rates: Rates, part: ModelPart) -> Iterator[Op]:
    m, ours = s.m, Kernel.EXPERTS in s.kernels
    before = list(base.norm_and_residual(s))
    for matrix in s.weights(part).matrices:
        if matrix.routed:
            linear = base.linear(s, rates, matrix, "moe")
            yield linear._replace(moved=_moved_by_our_gemms(s, matrix), ours=True) if ours else linear
        elif matrix.name.startswith("fc"):
            before.append(base.linear(s, rates, matrix, "moe", "shared_experts"))
        else:
            before.append(base.linear(s, rates, matrix, "moe"))
    if shared := m.moe_shared_expert_intermediate_size:
        before.append(base.activation(s, s.tokens * shared / s.tp, "moe", "shared_experts"))
    launches = _FUSED_ROUTER_LAUNCHES if m.moe_router_fusion else _ROUTER_LAUNCHES
    before.append(Op(0, _ROUTER_BYTES * s.own_tokens * (m.num_moe_experts or 0), launches, ("moe",)))
    yield from (op._replace(scope="moe_router") for op in before)

    yield _activation(s, part)
    if ours:
        passes = _our_passes(s, part)
    elif s.dispatcher == "flex":
        passes = _FLEX_PASSES
    else:
        padded = part.quantized and not m.moe_router_padding_for_quantization
        passes = _PERMUTE_PASSES + _REORDER_PASSES * ((s.local_experts > 1) + padded)
    routed = s.expert_rows * (m.moe_latent_size or m.hidden_size) * s.value_bytes
    moved = passes * routed * (1 if m.moe_permute_fusion or ours else 2)
    only_ours = Kernel.ALL_TO_ALL in s.kernels or (ours and s.ep * s.etp == 1)
    yield Op(0, moved, _DISPATCH_LAUNCHES, ("moe",), ours=only_ours)


def _reached(places: float, routes: int) -> float:
    """How many of so many equally likely places a token's routes go to."""
    return places * (1 - (1 - 1 / places) ** routes)


def _exchanges(s: RankShape, rates: Rates, part: ModelPart) -> float:
    """Four of them: dispatch and combine, forward and backward."""
    m, routes = s.m, s.m.moe_router_topk
    tokens = s.own_tokens * (m.moe_latent_size or m.hidden_size) * s.value_bytes
    if s.dispatcher == "allgather":
        return 4 * rates.gather(tokens * s.ep * s.etp, s.ep * s.etp, 1)
    near = rates.neighbours(s.ep, s.etp)
    domains = s.ep / near
    if s.dispatcher == "flex":  # A token crosses to a domain once, and to a GPU once.
        groups = m.moe_router_group_topk if (m.moe_router_num_groups or 0) >= domains else None
        nvlink, network = _reached(s.ep, routes), _reached(domains, min(routes, groups or routes))
    else:
        copies = _reached(s.ep, routes) if Kernel.ALL_TO_ALL in s.kernels else routes
        nvlink, network = copies / domains, copies
    exchange = rates.send(tokens * nvlink * (1 - 1 / near), tokens * network * (1 - 1 / domains))
    halved = (m.moe_dispatch_fwd_dtype != "bf16") + (m.moe_combine_bwd_dtype != "bf16")
    if Kernel.ALL_TO_ALL in s.kernels and part.quantized:
        halved = 2
    return (4 - halved / 2) * exchange + 4 * rates.gather(tokens * routes * s.etp, s.etp, 1)


def _traffic(s: RankShape, rates: Rates, part: ModelPart, math: float) -> Traffic:
    tensor = base.tensor_parallel(s, rates, part, math) if s.m.moe_shared_expert_intermediate_size else 0
    return Traffic(tensor, expert=_exchanges(s, rates, part))


COSTS = BlockCosts(_saved, _ops, _traffic)
