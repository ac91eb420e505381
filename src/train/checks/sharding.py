"""DDP, FSDP, GTP and the optimizer must agree on who holds what."""

import math

from train.checks.layout import CP, GTP, PP, TP, expert_tp, uses_gtp
from train.checks.problem import conflict
from train.checks.terms import Problems, excludes, needs, off, requires
from train.job import Job

_FSDP, _SHARDED = "use_megatron_fsdp", "use_distributed_optimizer"
_INSTANCES, _AWARE = "num_distributed_optimizer_instances", "use_precision_aware_optimizer"


def buckets_are_sound(job: Job) -> Problems:
    m = job.megatron
    sharded = m.use_distributed_optimizer or m.use_megatron_fsdp or m.use_layer_wise_distributed_optimizer
    yield from needs(job, "overlap_param_gather", sharded, "a sharded optimizer", _SHARDED)
    yield from excludes(job, "num_buckets", "bucket_size")
    yield from excludes(
        job, "average_in_collective", "calculate_per_token_loss", "reduce_scatter_with_fp32_accumulation"
    )
    for name in ("reduce_scatter_with_fp32_accumulation", "gtp_remat_reduce_scatter_with_fp32_accumulation"):
        yield from needs(job, name, not m.grad_reduce_in_fp32, "gradients in BF16", "grad_reduce_in_fp32")
    yield from excludes(job, "reduce_scatter_with_fp32_accumulation", _INSTANCES, _FSDP)
    yield from requires(job, "reduce_scatter_with_fp32_accumulation", _SHARDED)
    yield from excludes(job, "param_name_patterns_for_fp32_local_accumulation", "grad_reduce_in_fp32")


def replicas_divide(job: Job) -> Problems:
    m, parallel = job.megatron, job.config.parallel
    dense = job.data_parallel_size * parallel.cp
    experts = max(job.gpus // (parallel.pp * parallel.ep * expert_tp(job)), 1)
    yield from needs(
        job, _INSTANCES, m.use_distributed_optimizer or m.use_megatron_fsdp, "a sharded optimizer", _SHARDED
    )
    own = m.expert_num_distributed_optimizer_instances
    if dense % (count := getattr(m, _INSTANCES)) or experts % (own or count):
        message = f"The instances must divide the {dense} data-parallel ranks, and the experts' {experts}."
        remedy = {_INSTANCES: math.gcd(count, dense, experts), **(off(f"expert_{_INSTANCES}") if own else {})}
        yield conflict([_INSTANCES, "gpus"], message, remedy)


def fsdp_is_sound(job: Job) -> Problems:
    m = job.megatron
    if not m.use_megatron_fsdp:
        return
    yield from needs(job, _FSDP, job.config.parallel.pp == 1, "PP 1", PP)
    yield from needs(job, _FSDP, job.optimizer_traits.elementwise, "Adam or SGD", "optimizer")
    yield from excludes(
        job, _FSDP, GTP, "expert_gtp_weight_remat_size", "embedding_min_norm", "average_in_collective"
    )
    strategy = "data_parallel_sharding_strategy"
    yield from needs(
        job,
        "init_model_with_meta_device",
        getattr(m, strategy) != "no_shard",
        "something to be sharded",
        strategy,
    )
    yield from needs(
        job, "outer_dp_sharding_strategy", getattr(m, _INSTANCES) > 1, f"{_INSTANCES} above 1", _INSTANCES
    )
    if m.grad_reduce_in_fp32:
        dtypes = ("megatron_fsdp_main_grads_dtype", "megatron_fsdp_grad_comm_dtype")
        if m.megatron_fsdp_main_grads_dtype != "float32" or m.megatron_fsdp_grad_comm_dtype not in (
            None,
            "float32",
        ):
            message = "grad_reduce_in_fp32 contradicts FSDP's own gradient dtypes."
            yield conflict(["grad_reduce_in_fp32", *dtypes], message, {"grad_reduce_in_fp32": False})
    if m.use_distributed_optimizer != (first := m.megatron_fsdp_version == 1):
        message = "FSDP version 1 uses the distributed optimizer, and version 2 does not."
        yield conflict([_SHARDED, _FSDP, "megatron_fsdp_version"], message, {_SHARDED: first})
    if first and m.mtp_num_layers and "grads" in m.data_parallel_sharding_strategy:
        why = "a model without MTP, since under FSDP each head would overwrite the other's gradient"
        yield from needs(job, "gradient_accumulation_fusion", False, why, _FSDP)
    if not first:
        yield from _second_version_is_sound(job)
    elif m.use_precision_aware_optimizer != m.megatron_fsdp_use_decoupled_grad:
        name = "megatron_fsdp_use_decoupled_grad"
        message = "The precision-aware optimizer, and no other, reads FSDP's decoupled gradients."
        yield conflict([name, _AWARE], message, {name: m.use_precision_aware_optimizer})


def _second_version_is_sound(job: Job) -> Problems:
    m, version = job.megatron, "megatron_fsdp_version"
    lacks = """fp4 gradient_accumulation_fusion mtp_detach_heads num_buckets fsdp_manual_registration
        fsdp_db_use_persist_buf_on_alloc_fail megatron_fsdp_use_decoupled_grad
        megatron_fsdp_max_pool_double_buffer megatron_fsdp_enable_fine_grained_param_gather"""
    yield from excludes(job, version, TP, CP, *lacks.split())
    yield from needs(job, version, not m.fp8 or job.precision == "fp8_mx", "BF16 or MXFP8", "fp8_recipe")
    if m.calculate_per_token_loss:
        yield from excludes(job, version, _INSTANCES)


def gtp_is_sound(job: Job) -> Problems:
    m = job.megatron
    spellings = (
        ("tensor_parallel_num_weight_shards", job.config.parallel.tp, GTP),
        ("expert_tensor_parallel_num_weight_shards", expert_tp(job), "expert_gtp_weight_remat_size"),
    )
    for shards, split, remat in spellings:
        if getattr(m, shards) not in (None, product := split * getattr(m, remat)):
            message = f"{shards} must be the tensor-parallel size, {split}, times {remat}."
            yield conflict([shards, remat, TP], message, {shards: product})
    if uses_gtp(job):
        for name in ("average_in_collective", _INSTANCES):
            yield from needs(job, name, False, "a layout without GTP", GTP)
        for name in ("gtp_remat_nccl_ub", "gtp_expert_remat_nccl_ub"):
            yield from excludes(job, name, "disable_symmetric_registration")
    if not m.num_moe_experts:
        yield from excludes(job, GTP, "use_transformer_engine_op_fuser")


def optimizer_is_sound(job: Job) -> Problems:
    m = job.megatron
    yield from needs(job, _AWARE, job.optimizer_traits.precision_aware, "Adam", "optimizer")
    yield from needs(
        job, _AWARE, m.use_distributed_optimizer or m.use_megatron_fsdp, "a sharded optimizer", _SHARDED
    )
    in_bf16 = m.main_grads_dtype == "float32" or not m.grad_reduce_in_fp32
    yield from needs(job, "main_grads_dtype", in_bf16, "gradients reduced in BF16", "grad_reduce_in_fp32")
    yield from requires(
        job, "optimizer_cpu_offload", _AWARE, "decoupled_weight_decay", "optimizer_offload_fraction"
    )
    if not job.precision_traits.delayed:
        yield from excludes(job, "optimizer_cpu_offload", "fp8_param_gather")
    yield from requires(job, "embedding_min_norm", _SHARDED)
    yield from excludes(job, "embedding_min_norm", _AWARE)
    yield from requires(job, "muon_split_qkv_per_head", "muon_split_qkv")
    yield from requires(job, "muon_split_mla_qkv", "muon_split_qkv")
    if not job.optimizer_traits.distributed:
        yield from needs(job, _SHARDED, m.use_megatron_fsdp, "an optimizer other than SGD", "optimizer")


RULES = (buckets_are_sound, replicas_divide, fsdp_is_sound, gtp_is_sound, optimizer_is_sound)
