"""Build this rank's model, its data-parallel wrapper, its optimizer and the learning-rate schedule."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.distributed.fsdp.src.megatron_fsdp import experimental as fsdp_v2
from megatron.core.fp8_utils import correct_amax_history_if_needed
from megatron.core.full_cuda_graph import get_shared_capture_stream
from megatron.core.optimizer import (
    MegatronOptimizer,
    get_megatron_optimizer,
    get_mup_config_overrides,
    get_standard_config_overrides,
)
from megatron.core.optimizer.layer_wise_optimizer import configure_ddp_for_layer_wise_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.module import Float16Module

from train.config.targets import extend_python_path
from train.engine import configs, gtp, quantization, ranks
from train.engine.loss_terms import attach_terms
from train.engine.parameter_groups import apply_groups, assign_groups, group_overrides
from train.engine.user_optimizer import install_optimizer
from train.job import Job
from train.traits.kernels import Kernel
from train_models.builder import build_chunks
from train_models.documents import mask_documents
from train_models.fused import fuse_model, fuse_optimizer
from train_models.initialize import initial_values, initialize
from train_models.upstream.checkpoint import optimizer_shards, publish_weights
from train_models.upstream.documents import give_attention_graphs
from train_models.upstream.initial_weights import without_host_copies
from train_models.upstream.modules import leave_mambas_decoding_cache_empty, reduce_the_embedding_last
from train_models.upstream.muon import enable_emerging_optimizers
from train_models.z_loss import add_z_loss


def build_model(job: Job) -> list[MegatronModule]:
    """The bare model chunks, one for each virtual stage, with their first weights."""
    extend_python_path(job.config.python_path)
    config = configs.transformer_config(job)
    gtp.prepare(job, config)
    on_meta = config.init_model_with_meta_device
    ours = config.perform_initialization and not on_meta  # See `deferred_initialization` for the others.
    with (
        torch.device("meta") if on_meta else nullcontext(),
        without_host_copies() if ours and (config.fp8_param or config.fp4_param) else nullcontext(),
    ):
        chunks = build_chunks(config, configs.architecture(job))
    for chunk in chunks:
        attach_terms(job, chunk)
        for parameter in chunk.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        if not on_meta:
            chunk.to(ranks.device(job))
        if ours:
            initialize(chunk, job.config.seed, ranks.device(job))
        if job.config.optim.z_loss and chunk.post_process:
            add_z_loss(chunk, job.config.optim.z_loss, ranks.device(job))
        fuse_model(chunk, job.config.kernels.use or ())
        if job.config.data.mask_documents:
            by_our_kernel = Kernel.ATTENTION in (job.config.kernels.use or ())
            mask_documents(chunk, job.config.data.max_documents, by_our_kernel=by_our_kernel)
        if job.plain_yarn:
            give_attention_graphs(chunk, "rotary_pos_emb", partial(_yarn_angles, chunk))
    assign_groups(job, chunks)
    if job.emulated:
        quantization.start_emulating(job, chunks)
    return chunks


def deferred_initialization(job: Job, chunks: list[MegatronModule]) -> Callable[[list[Any], Any], None]:
    """Weights on the meta device exist only once FSDP has sharded them.

    Takes the bare chunks. The result takes the wrapped ones and their optimizer, and draws each shard.
    """
    config = chunks[0].config
    if not (config.init_model_with_meta_device and config.perform_initialization):
        return lambda model, optimizer: None
    values = [initial_values(chunk, job.config.seed, ranks.device(job)) for chunk in chunks]

    def draw_shards(model: list[Any], optimizer: Any) -> None:
        for wrapped, draws in zip(model, values, strict=True):
            for name, shard in optimizer_shards(wrapped, optimizer).items():
                if name in draws:  # Rounded, as under any other layout, whose main weights copy the model's.
                    shard.write_weights(shard.slice_of(draws[name]()).to(config.params_dtype).float())
        publish_weights(model, optimizer)

    return draw_shards


def _yarn_angles(chunk: MegatronModule, length: int, rows: int) -> torch.Tensor:
    """Without them, Megatron would capture a layer that turns nothing."""
    angles: torch.Tensor = chunk.rotary_pos_emb(length)[0]
    return angles


@contextmanager
def _on_capture_stream(config: TransformerConfig) -> Iterator[None]:
    """DDP's gradient hooks run on the stream that made them, which must be one that a graph can capture."""
    if config.cuda_graph_impl == "none":
        yield
        return
    per_layer = config.cuda_graph_impl == "transformer_engine"
    stream = torch.cuda.Stream() if per_layer else get_shared_capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def _with_ddp(job: Job, chunks: list[MegatronModule], ddp: Any, groups: Any) -> list[MegatronModule]:
    lay_out = configure_ddp_for_layer_wise_optimizer(
        chunks,
        ddp,
        use_layer_wise_distributed_optimizer=job.megatron.use_layer_wise_distributed_optimizer,
        layer_wise_param_layout=job.megatron.layer_wise_param_layout,
    )
    wrapped = []
    for index, chunk in enumerate(chunks):
        # Later chunks and stages reduce off the critical path, so they need no buckets.
        one_bucket = index > 0 or job.megatron.overlap_param_gather_with_optimizer_step
        layout = lay_out and lay_out(
            [parameter for parameter in chunk.parameters() if parameter.requires_grad],
            None if one_bucket or groups.pp.rank() > 0 else ddp.bucket_size,
            groups.intra_dp_cp.size(),
            ddp,
            expert_data_parallel_world_size=groups.intra_expt_dp.size(),
        )
        wrapped.append(
            DistributedDataParallel(
                chunk.config, ddp, chunk, one_bucket, pg_collection=groups, full_param_layout=layout
            )
        )
    return wrapped


def _with_fsdp(job: Job, chunks: list[MegatronModule], ddp: Any, groups: Any) -> list[MegatronModule]:
    context: AbstractContextManager[Any] = nullcontext()
    if ddp.megatron_fsdp_version == 2:
        # By default it prefetches each module once, in the order in which they were built.
        repeats = job.megatron.mtp_use_repeated_layer and (job.megatron.mtp_num_layers or 0) > 1
        policy = fsdp_v2.RuntimePolicy(
            prefetch_order=fsdp_v2.PrefetchOrder.RECORDED if repeats else fsdp_v2.PrefetchOrder.REGISTRATION,
            use_symmetric_memory=ddp.nccl_ub,
            overlap_outer_communication=ddp.overlap_outer_communication,
        )
        context = fsdp_v2.fully_shard_context(fsdp_v2.FsdpContext(runtime_policy=policy))
    for chunk in chunks:
        leave_mambas_decoding_cache_empty(chunk)
    with context:
        device = ranks.device(job)
        wrapped = [
            FullyShardedDataParallel(c.config, ddp, c, device=device, pg_collection=groups) for c in chunks
        ]
    m = job.megatron
    if ddp.megatron_fsdp_version == 1 and m.overlap_moe_expert_parallel_comm and m.mtp_num_layers:
        for chunk in wrapped:
            reduce_the_embedding_last(chunk)
    return wrapped


def distribute(job: Job, chunks: list[MegatronModule]) -> list[MegatronModule]:
    config, ddp = chunks[0].config, configs.ddp_config(job)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    parameters = sum(parameter.numel() for chunk in chunks for parameter in chunk.parameters())
    ddp.resolve_bucket_size(num_parameters=parameters, data_parallel_size=groups.dp_cp.size())
    if config.bf16:
        chunks = [Float16Module(config, chunk) for chunk in chunks]
    correct_amax_history_if_needed(chunks)
    with _on_capture_stream(config):
        wrapped = (_with_fsdp if ddp.use_megatron_fsdp else _with_ddp)(job, chunks, ddp, groups)
    gtp.finish(wrapped, config)

    def for_each_chunk(method: str) -> Any:
        methods = [getattr(chunk, method) for chunk in wrapped]
        return methods if len(methods) > 1 else methods[0]

    config.finalize_model_grads_func = finalize_model_grads
    if ddp.overlap_grad_reduce or ddp.use_megatron_fsdp:
        config.no_sync_func = for_each_chunk("no_sync")
    if ddp.overlap_grad_reduce:
        config.grad_sync_func = for_each_chunk("start_grad_sync")
    if ddp.overlap_param_gather and ddp.align_param_gather:
        config.param_sync_func = for_each_chunk("start_param_sync")
    return wrapped


def build_optimizer(job: Job, model: list[MegatronModule]) -> MegatronOptimizer:
    if job.optimizer_traits.library:
        enable_emerging_optimizers()
    gloo = job.config.engine.gloo_groups and job.gpus > 1
    config = configs.optimizer_config(job)
    overrides = get_standard_config_overrides(config)
    if job.megatron.use_mup:  # The model scales its own weights and logits, but not their learning rates.
        overrides |= get_mup_config_overrides(config, model[0].config.mup_width_mult, config.optimizer)
    overrides |= group_overrides(job, model)
    optimizer = get_megatron_optimizer(config, model, overrides, use_gloo_process_groups=gloo)
    install_optimizer(job, optimizer)
    apply_groups(job, optimizer)
    fuse_optimizer(optimizer, job.config.kernels.use or ())
    model[0].config.grad_scale_func = optimizer.scale_loss
    return optimizer
