"""The parallel sizes must fit the GPUs, the batch, the sequence and every weight that they split."""

import math
from collections.abc import Iterator
from dataclasses import asdict

from train.checks.problem import Remedy, conflict, error
from train.checks.terms import Problems, divisors, is_stated, needs, off, reset, round_up
from train.job import Job
from train.traits.blocks import BLOCKS
from train.traits.blocks.mamba import mamba_heads

TP, PP, VPP = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
)
CP, EP, ETP, GTP = (
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "gtp_weight_remat_size",
)
_FIELDS = {"tp": TP, "pp": PP, "cp": CP, "ep": EP, "etp": ETP, "gtp": GTP}


def expert_tp(job: Job) -> int:
    return job.config.parallel.etp or job.config.parallel.tp


def expert_gtp(job: Job) -> int:
    shards = job.megatron.expert_tensor_parallel_num_weight_shards
    return max(shards // expert_tp(job), 1) if shards else int(job.megatron.expert_gtp_weight_remat_size)


def uses_gtp(job: Job) -> bool:
    return max(job.config.parallel.gtp, expert_gtp(job)) > 1


def no_gtp(job: Job) -> Remedy:
    shards = ("tensor_parallel_num_weight_shards", "expert_tensor_parallel_num_weight_shards")
    return reset(
        job, *(name for name in (GTP, "expert_gtp_weight_remat_size", *shards) if is_stated(job, name))
    )


def _world(job: Job, **changed: int) -> int:
    """The fewest ranks that hold one copy of the model."""
    size = asdict(job.config.parallel) | {"etp": expert_tp(job)} | changed
    dense, experts = size["tp"] * size["cp"] * size["gtp"], size["ep"] * size["etp"] * expert_gtp(job)
    return int(size["pp"] * math.lcm(dense, experts))


def resized(job: Job, **changed: int) -> Remedy:
    """Other sizes, with the changes that those need in turn."""
    size = asdict(job.config.parallel) | {"gpus": job.gpus} | changed
    remedy: dict[str, object] = {_FIELDS.get(name, name): value for name, value in changed.items()}
    step = job.micro_batch_size * max(size["gpus"] // (size["tp"] * size["pp"] * size["cp"]), 1)
    if job.global_batch_size % step:
        remedy["global_batch_size"] = round_up(job.global_batch_size, step)
    if size["tp"] == 1 and job.megatron.sequence_parallel and is_stated(job, "sequence_parallel"):
        remedy["sequence_parallel"] = False
    return remedy


def world_divides(job: Job) -> Problems:
    world, parallel = _world(job), job.config.parallel
    if job.gpus % world == 0:
        return
    sizes = {name: getattr(parallel, name) or 1 for name in ("ep", "pp", "gtp", "cp", "tp")}
    factor = world // job.gpus if world % job.gpus == 0 else 0
    smaller = [{name: size // factor} for name, size in sizes.items() if factor and size % factor == 0]
    remedies = [resized(job, **sizes) for sizes in smaller if job.gpus % _world(job, **sizes) == 0]
    whole_nodes = world if job.config.hw.local else math.lcm(world, job.config.hw.gpus_per_node)
    rule = "TP x CP x GTP x PP"
    if job.megatron.num_moe_experts:
        rule += " and of EP x ETP x PP"
    keys = ["gpus", *(field for name, field in _FIELDS.items() if (getattr(parallel, name) or 1) > 1)]
    message = f"gpus must be a multiple of {rule}, here of {world}."
    yield conflict(keys, message, *remedies, resized(job, gpus=round_up(job.gpus, whole_nodes)))


def batch_divides(job: Job) -> Problems:
    replicas, batch = job.data_parallel_size, job.global_batch_size
    step = job.micro_batch_size * replicas
    if batch % step and job.gpus % _world(job) == 0:
        smaller = math.gcd(batch // replicas, job.micro_batch_size) if batch % replicas == 0 else None
        yield conflict(
            ["global_batch_size", "micro_batch_size", "gpus"],
            f"The global batch must be a multiple of {step}: the micro-batch on each of {replicas} "
            "data-parallel ranks.",
            {"micro_batch_size": smaller} if smaller else {},
            {"global_batch_size": round_up(batch, step)},
        )


def sequence_divides(job: Job) -> Problems:
    parallel = job.config.parallel
    by_tp = parallel.tp if job.megatron.sequence_parallel else 1
    step = math.lcm(2 * parallel.cp if parallel.cp > 1 else 1, parallel.cp * by_tp)
    if job.seq_length % step:
        keys, reasons, smaller = ["seq_length"], [], []
        if parallel.cp > 1:
            keys.append(CP)
            reasons.append("context parallelism gives each rank two pieces")
            smaller.append(resized(job, cp=1))
        if by_tp > 1:
            keys += [TP, "sequence_parallel"]
            reasons.append("sequence parallelism splits it over TP")
        message = f"seq_length must be a multiple of {step}: {', and '.join(reasons)}."
        yield conflict(keys, message, {"seq_length": round_up(job.seq_length, step)}, *smaller)


def blocks(job: Job) -> set[str]:
    """The kinds of block that the model has, MTP's included."""
    return {block for layer in job.layers + job.mtp_layers for block in layer}


def _split_by_tp(job: Job) -> Iterator[tuple[str, int]]:
    m, kinds = job.megatron, blocks(job)
    yield "num_attention_heads", m.num_attention_heads  # Megatron asks this even without attention.
    for name in (name for kind, block in BLOCKS.items() if kind in kinds for name in block.split_by_tp):
        yield name, getattr(m, name) or 0
    if m.mtp_num_layers:
        yield "hidden_size", m.hidden_size


def _splits_attention(job: Job, tp: int) -> bool:
    """Ranks may share a query group, and then split the fused projection by its rows."""
    m = job.megatron
    rows = (m.num_attention_heads + 2 * m.num_query_groups) * m.kv_channels
    return bool(m.num_query_groups % tp == 0 or (tp % m.num_query_groups == 0 and rows % tp == 0))


def weights_divide(job: Job) -> Problems:
    m, tp, sizes = job.megatron, job.config.parallel.tp, dict(_split_by_tp(job))
    fits = (n for n in divisors(tp) if _splits_attention(job, n) and not any(s % n for s in sizes.values()))
    smaller = resized(job, tp=next(fits))
    if uneven := [name for name, size in sizes.items() if size % tp]:
        message = f"Tensor parallelism splits {' and '.join(uneven)}, so TP must divide each."
        yield conflict([TP, *uneven], message, smaller)
    elif not _splits_attention(job, tp):
        message = "TP must divide num_query_groups, or be a multiple of it that divides the QKV projection."
        yield conflict([TP, "num_query_groups"], message, smaller)
    if not m.num_moe_experts:
        return
    if m.num_moe_experts % m.expert_model_parallel_size:
        fewer = math.gcd(m.num_moe_experts, m.expert_model_parallel_size)
        yield conflict([EP, "num_moe_experts"], "EP must divide the number of experts.", {EP: fewer})
    if m.moe_ffn_hidden_size % expert_tp(job):
        fewer = math.gcd(m.moe_ffn_hidden_size, expert_tp(job))
        yield conflict([ETP, "moe_ffn_hidden_size"], "ETP must divide an expert's width.", {ETP: fewer})


def sequence_parallelism_fits(job: Job) -> Problems:
    m = job.megatron
    yield from needs(job, "sequence_parallel", m.tensor_model_parallel_size > 1, "TP above 1", TP)
    if m.tensor_model_parallel_size > 1 and "moe" in blocks(job) and not m.sequence_parallel:
        message = "Under tensor parallelism, MoE layers train only with sequence parallelism."
        yield conflict(["sequence_parallel", TP], message, {"sequence_parallel": True}, resized(job, tp=1))


def context_parallelism_fits(job: Job) -> Problems:
    m, tp, cp = job.megatron, job.config.parallel.tp, job.config.parallel.cp
    if cp == 1:
        return
    kinds = m.cp_comm_type if isinstance(m.cp_comm_type, list) else [m.cp_comm_type or "p2p"]
    levels = m.hierarchical_context_parallel_sizes
    if isinstance(m.cp_comm_type, list) and len(kinds) != m.num_layers:
        yield error(["cp_comm_type"], "A list of cp_comm_type has one item a layer.", off("cp_comm_type"))
    if ("a2a+p2p" in kinds or levels) and (len(levels or ()) != 2 or math.prod(levels or ()) != cp):
        name = "hierarchical_context_parallel_sizes"
        message = f"cp_comm_type=a2a+p2p needs two {name} whose product is CP."
        yield error([name, "cp_comm_type", CP], message, off(name, "cp_comm_type"))
    exchanged = cp if "a2a" in kinds else levels[0] if levels and "a2a+p2p" in kinds else 1
    if max(m.num_query_groups // tp, 1) % exchanged:
        message = f"An all-to-all splits each rank's query groups {exchanged} ways, and they do not divide."
        yield error(["cp_comm_type", CP, "num_query_groups", TP], message, {"cp_comm_type": "p2p"})
    # The portable attention gathers all keys, and so does document masking.
    by_te = m.transformer_impl != "local" and not job.config.data.mask_documents
    if by_te and m.window_size and set(kinds) - {"a2a", "all_gather"}:
        message = "A sliding window works with cp_comm_type a2a or all_gather only."
        yield error(["window_size", "cp_comm_type", CP], message, {"cp_comm_type": "all_gather"})
    if by_te and m.softmax_type != "vanilla" and set(kinds) != {"a2a"}:
        message = "Under context parallelism, an attention sink works with cp_comm_type=a2a only."
        fix: Remedy = resized(job, cp=1) if max(m.num_query_groups // tp, 1) % cp else {"cp_comm_type": "a2a"}
        yield error(["softmax_type", "cp_comm_type", CP], message, fix)
    if "mamba" in blocks(job):
        heads, groups = max(mamba_heads(m) // tp, 1), max(m.mamba_num_groups // tp, 1)
        fewer = next(n for n in divisors(cp) if heads % n == 0 and (groups % n == 0 or n % groups == 0))
        if fewer < cp:
            message = f"CP must split a rank's {heads} Mamba heads and {groups} groups evenly."
            yield conflict([CP, "mamba_num_heads", "mamba_num_groups"], message, resized(job, cp=fewer))


RULES = (
    world_divides,
    batch_divides,
    sequence_divides,
    weights_divide,
    sequence_parallelism_fits,
    context_parallelism_fits,
)
