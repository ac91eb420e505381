"""The calls that generalized tensor parallelism needs around the building of a model."""

from megatron.core.process_groups_config import ProcessGroupCollection, resolve_gtp_remat_group
from megatron.core.tensor_parallel import gtp_api
from megatron.core.transformer import MegatronModule, TransformerConfig

from train.job import Job
from train_models.upstream.modules import give_sharded_weights_gradients_of_their_shape


def is_active(config: TransformerConfig) -> bool:
    return bool(config.gtp_weight_remat_size > 1 or config.expert_gtp_weight_remat_size > 1)


def prepare(job: Job, config: TransformerConfig) -> None:
    if not is_active(config):
        return
    give_sharded_weights_gradients_of_their_shape()
    gtp_api.configure_gtp_remat_from_recipe(
        fp4=bool(config.fp4),
        fp8=bool(config.fp8),
        fp8_recipe=config.fp8_recipe,
        calculate_per_token_loss=config.calculate_per_token_loss,
        reduce_scatter_with_fp32_accumulation=job.megatron.gtp_remat_reduce_scatter_with_fp32_accumulation,
    )
    groups = ProcessGroupCollection.use_mpu_process_groups()
    for is_expert, collectives in (
        (False, config.gtp_remat_nccl_ub),
        (True, config.gtp_expert_remat_nccl_ub),
    ):
        if collectives:
            group = resolve_gtp_remat_group(groups, is_expert=is_expert)
            gtp_api.register_gtp_symm_pool(group, collectives=collectives)


def finish(model: list[MegatronModule], config: TransformerConfig) -> None:
    if is_active(config):
        gtp_api.move_gtp_weights_to_symm_pool(model)
        gtp_api.classify_gtp_remat_chains(
            model,
            cuda_graph_impl=config.cuda_graph_impl,
            cuda_graph_modules=config.cuda_graph_modules,
            moe_shared_expert_overlap=config.moe_shared_expert_overlap,
        )


def release(config: TransformerConfig) -> None:
    if is_active(config):
        gtp_api.deregister_and_clear_gtp_symm_pools()
