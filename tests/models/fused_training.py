"""Train small models with and without our kernels, on CPU ranks or a GPU, and measure the difference."""

import importlib
import tempfile
import traceback
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.full_cuda_graph import FullCudaGraphWrapper, get_shared_capture_stream
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from train_models.builder import Architecture, build_chunks
from train_models.fused import fuse_model, fuse_optimizer, mean_token_loss
from train_models.initialize import initialize

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
WIDTH, LENGTH, VOCABULARY, MICROBATCHES, STEPS = (256, 256, 512, 2, 5) if GPU else (32, 16, 64, 2, 3)
KERNELS = frozenset({"experts", "head", "mlp", "adam"})

DENSE = {"num_query_groups": 2, "qk_layernorm": True}
MOE = {
    "num_moe_experts": 8,
    "moe_router_topk": 3,
    "moe_ffn_hidden_size": WIDTH // 2,
    "moe_token_dispatcher_type": "alltoall",
    "moe_grouped_gemm": GPU,
    "moe_permute_fusion": GPU,
    "moe_router_dtype": "fp32",
    "moe_aux_loss_coeff": 0.01,
}
MLA = {
    "multi_latent_attention": True,
    "q_lora_rank": WIDTH // 2,
    "kv_lora_rank": WIDTH // 2,
    "qk_layernorm": True,
}
DEEPSEEK = (
    MOE
    | MLA
    | {
        "moe_layer_freq": [0, 1],
        "moe_shared_expert_intermediate_size": WIDTH,
        "mtp_num_layers": 2,
    }
    | ({} if GPU else {"qk_head_dim": 8, "qk_pos_emb_head_dim": 8, "v_head_dim": 8})
)
SQUARED_RELU = {"gated_linear_unit": False, "activation_func": "squared_relu", "moe_latent_size": WIDTH // 2}
FP8 = {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
DELAYED_SCALES = FP8 | {"fp8_recipe": "delayed"}
BLOCKS = FP8 | {"fp8_recipe": "blockwise"}
TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
EP = {"expert_model_parallel_size": 2}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 3000}
LEAN = KERNELS | {"all_to_all"}
SHARED = {"moe_shared_expert_overlap": True}
# In BF16, rounding would send some tokens of many layers to other experts. There, all take all.
ALL_TAKE_ALL = {"moe_router_topk": 8} if GPU else {}
BIASED = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
EP_OVERLAP = {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True}
BF16_GRADIENTS = {"grad_reduce_in_fp32": False}
DELAYED = BF16_GRADIENTS | {"overlap_grad_reduce": True, "delay_wgrad_compute": True}
PRECISION_AWARE = {"use_precision_aware_optimizer": True} | dict.fromkeys(
    ("main_grads_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"), torch.bfloat16
)


def flex(backend):
    return {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": backend}


@dataclass
class Case:
    config: dict
    ddp: dict = field(default_factory=dict)
    tied: bool = False
    promise: bool = True
    pattern: str | None = None
    kernels: frozenset = KERNELS
    graph: bool = False
    optimizer: dict = field(default_factory=dict)
    starved: bool = False  # No token goes to the experts of the second rank.


CASES = {
    "dense": Case(DENSE, tied=True),
    "unpromised": Case(DENSE, promise=False),
    "moe": Case(MOE),
    "deepseek": Case(DEEPSEEK | SHARED | ALL_TAKE_ALL),
    "dropped tokens": Case(MOE | {"moe_expert_capacity_factor": 0.7}),
    "latent": Case(MOE | SQUARED_RELU | {"mtp_num_layers": 1}, pattern="*E/*E"),
    "recompute": Case(MOE | {"recompute_granularity": "selective", "recompute_modules": ["moe"]}),
    # Two ranks
    "overlapped dp": Case(MOE, ddp=OVERLAP, tied=True),
    "tp": Case(DENSE | {"tensor_model_parallel_size": 2}, tied=True),
    "ep": Case(MOE | EP, ddp=OVERLAP),
    "one expert each": Case(
        MOE | EP | {"num_moe_experts": 2, "moe_router_topk": 1, "moe_router_pre_softmax": True}
    ),
    "allgather": Case(MOE | EP | {"moe_token_dispatcher_type": "allgather"}),
    "etp": Case(DEEPSEEK | TP),
    "tp and ep": Case(DEEPSEEK | TP | EP | {"expert_tensor_parallel_size": 1}),
    "cp": Case(DEEPSEEK | {"context_parallel_size": 2, "calculate_per_token_loss": True}),
    "pp": Case(DENSE | {"pipeline_model_parallel_size": 2}, tied=True),
    "once per rank": Case(MOE | EP, ddp=OVERLAP, kernels=LEAN),
    "once with shared": Case(
        DEEPSEEK | TP | EP | ALL_TAKE_ALL | SHARED | {"expert_tensor_parallel_size": 1}, kernels=LEAN
    ),
    "once with drops": Case(MOE | EP | {"moe_expert_capacity_factor": 0.7}, kernels=LEAN),
    "once to one rank": Case(MOE | EP | BIASED, kernels=LEAN, starved=True),
    "hybridep": Case(MOE | EP | flex("hybridep") | BIASED, starved=True),
    "deepep": Case(MOE | EP | flex("deepep")),
    "tied mtp": Case(DENSE | {"pipeline_model_parallel_size": 2, "mtp_num_layers": 1}, tied=True),
    # A GPU
    "fp8 copies": Case(DEEPSEEK | FP8),
    "fp8 parameters": Case(DEEPSEEK | FP8 | {"fp8_param": True}),
    "fp8 head": Case(DENSE | FP8 | {"fp8_param": True}, tied=True, kernels=KERNELS | {"fp8_head"}),
    "fp8 delayed": Case(DENSE | DELAYED_SCALES | {"fp8_param": True}),
    "fp8 delayed experts": Case(MOE | DELAYED_SCALES | {"fp8_param": True}),
    "fp8 delayed graph to all": Case(MOE | DELAYED_SCALES | ALL_TAKE_ALL, graph=True),
    "fp8 blocks": Case(MOE | BLOCKS),
    "fp8 block parameters": Case(MOE | BLOCKS | {"fp8_param": True}, graph=True),
    "fp8 dense blocks": Case(DENSE | BLOCKS | {"fp8_param": True}, graph=True),
    "precision-aware": Case(MOE, ddp=BF16_GRADIENTS, optimizer=PRECISION_AWARE),
    "fp8 precision-aware": Case(
        MOE | FP8 | {"fp8_param": True}, ddp=BF16_GRADIENTS, optimizer=PRECISION_AWARE
    ),
    "rope": Case(DENSE | {"fused_single_qkv_rope": True}, kernels=frozenset({"qk_norm_rope"})),
    "attention": Case(DENSE | {"kv_channels": 128}, kernels=frozenset({"attention"}), graph=True),
    "mla": Case(MLA | {"apply_rope_fusion": True}, kernels=frozenset({"attention", "mla_rope"})),
    "graph": Case(MOE, graph=True),
    "fp8 graph": Case(MOE | FP8 | {"fp8_param": True}, graph=True),
    # Two ranks on a GPU
    "ep overlap": Case(
        MOE | EP | EP_OVERLAP | {"mtp_num_layers": 1} | ALL_TAKE_ALL, ddp=DELAYED, kernels=LEAN - {"mlp"}
    ),
    "fp8 ep overlap": Case(MOE | EP | EP_OVERLAP | FP8 | {"fp8_param": True}, ddp=DELAYED, kernels=LEAN),
    "fp8 blocks once": Case(MOE | EP | BLOCKS | {"fp8_param": True}, ddp=OVERLAP, kernels=LEAN),
    "fp8 blocks tp": Case(DENSE | TP | BLOCKS),
    "fp8 blocks overlap": Case(
        MOE | EP | EP_OVERLAP | BLOCKS | {"moe_shared_expert_intermediate_size": WIDTH},
        ddp=DELAYED,
        kernels=LEAN,
    ),
    "fp8 hybridep": Case(MOE | EP | FP8 | flex("hybridep") | EP_OVERLAP, ddp=DELAYED),
    "ncclep": Case(MOE | EP | flex("ncclep")),
    "fp8 to one rank": Case(MOE | EP | FP8 | BIASED, kernels=LEAN, starved=True),
    "fp8 delayed once": Case(MOE | EP | DELAYED_SCALES | {"fp8_param": True}, ddp=OVERLAP, kernels=LEAN),
    "fp8 delayed once to all": Case(MOE | EP | DELAYED_SCALES | ALL_TAKE_ALL, kernels=LEAN),
    "precision-aware ep": Case(MOE | EP, ddp=BF16_GRADIENTS, optimizer=PRECISION_AWARE, kernels=LEAN),
    "sorted to one rank": Case(MOE | EP | BIASED, starved=True),
    "fp8 delayed to one rank": Case(MOE | EP | DELAYED_SCALES | BIASED, kernels=LEAN, starved=True),
    "fp8 blocks to one rank": Case(MOE | EP | BLOCKS | BIASED, kernels=LEAN, starved=True),
    "overlap to one rank": Case(
        MOE | EP | EP_OVERLAP | BIASED, ddp=DELAYED, optimizer=PRECISION_AWARE, kernels=LEAN, starved=True
    ),
    "fp8 overlap to one rank": Case(
        MOE | EP | EP_OVERLAP | FP8 | BIASED | {"fp8_param": True}, ddp=DELAYED, kernels=LEAN, starved=True
    ),
    "fp8 hybridep to one rank": Case(MOE | EP | FP8 | flex("hybridep") | BIASED, starved=True),
    "deepep to one rank": Case(MOE | EP | flex("deepep") | BIASED, starved=True),
    "ncclep to one rank": Case(MOE | EP | flex("ncclep") | BIASED, starved=True),
}


def transformer_config(case):
    from megatron.core.activations import squared_relu

    fields = {
        "num_layers": 2,
        "hidden_size": WIDTH,
        "ffn_hidden_size": 2 * WIDTH,
        "num_attention_heads": 4,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.02 if GPU else 0.1,
        "transformer_impl": "transformer_engine" if GPU else "local",
        "gradient_accumulation_fusion": GPU,
        "bf16": GPU,
    } | case.config
    dtype = torch.bfloat16 if fields["bf16"] else torch.float32
    fields["activation_func"] = squared_relu if "activation_func" in fields else F.silu
    kind = MLATransformerConfig if "multi_latent_attention" in fields else TransformerConfig
    return kind(**fields, params_dtype=dtype, pipeline_dtype=dtype)


def assert_experts_lie_together(chunk):
    """Without the distributed optimizer they stay where they are, and one descriptor must reach them all."""
    for layer in chunk.modules():
        if isinstance(layer, MoELayer):
            assert len({weight.untyped_storage().data_ptr() for weight in layer.experts.parameters()}) == 2


def build(case, kernels):
    config = transformer_config(case)
    config.fused_single_qkv_rope &= bool(kernels)
    torch.manual_seed(1)
    tensor_parallel.model_parallel_cuda_manual_seed(1, te_rng_tracker=GPU, force_reset_rng=True)
    (chunk,) = build_chunks(
        config, Architecture(VOCABULARY, LENGTH, case.tied, "rope", 1e4, None, case.pattern)
    )
    chunk.to(DEVICE)
    if case is not CASES["tied mtp"]:  # Megatron cannot list that model's tensors, so it draws them itself.
        initialize(chunk, seed=1, device=torch.device(DEVICE))
    for name, bias in chunk.named_buffers():
        if case.starved and name.endswith("router.expert_bias"):
            bias[len(bias) // 2 :] = -10
    fuse_model(chunk, kernels)
    if "experts" in kernels and not config.fp8_param:
        assert_experts_lie_together(chunk)
    ddp = {
        "use_distributed_optimizer": True,
        "grad_reduce_in_fp32": True,
        "fp8_param_gather": config.fp8_param,
    }
    chunk = Float16Module(config, chunk) if config.bf16 else chunk
    torch.cuda.synchronize()  # The other stream would copy weights that are not drawn yet.
    with torch.cuda.stream(get_shared_capture_stream() if case.graph else None):  # where its hooks will run
        model = DistributedDataParallel(config, DistributedDataParallelConfig(**ddp | case.ddp), chunk)
    torch.cuda.synchronize()
    settings = {"lr": 1e-3, "adam_eps": 1e-4, "clip_grad": 0.5, "use_distributed_optimizer": True}
    settings |= {"bf16": config.bf16, "params_dtype": config.params_dtype, "fp8_recipe": config.fp8_recipe}
    optimizer = get_megatron_optimizer(OptimizerConfig(**settings, **case.optimizer), [model])
    fuse_optimizer(optimizer, kernels)
    config.finalize_model_grads_func, config.grad_scale_func = finalize_model_grads, optimizer.scale_loss
    if case.ddp.get("overlap_grad_reduce"):
        config.no_sync_func = model.no_sync
    return model, optimizer


def batches():
    """A few frequent tokens make the routing skewed. Some of the loss is masked."""
    replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    generator = torch.Generator().manual_seed(replica)
    length = LENGTH // parallel_state.get_context_parallel_world_size()
    while True:
        tokens = (VOCABULARY ** torch.rand(3, length + 1, generator=generator) ** 2).long() - 1
        mask = (torch.rand(3, length, generator=generator) > 0.2).float()
        batch = {"tokens": tokens[:, :-1], "labels": tokens[:, 1:], "loss_mask": mask}
        yield {key: value.contiguous().to(DEVICE) for key, value in batch.items()}


def masked_sum(mask, losses):
    total = (losses * mask).sum()
    return total, mask.sum().int(), {"loss": total.detach() / mask.sum()}


def forward_step(promise, data, model, return_schedule_plan=False):
    batch = next(data)
    tokens, mask = batch["tokens"], batch["loss_mask"]
    positions = torch.arange(tokens.shape[1], device=DEVICE).expand_as(tokens)
    run = model.build_schedule_plan if return_schedule_plan else model
    call = partial(run, tokens, positions, None, labels=batch["labels"], loss_mask=mask)
    if not promise:
        return call(), partial(masked_sum, mask)
    with mean_token_loss(mask, MICROBATCHES):
        return call(), partial(masked_sum, mask)


def train(case, kernels):
    destroy_moe_metrics_tracker()
    MTPLossLoggingHelper.tracker.clear()
    model, optimizer = build(case, kernels)
    schedule, data, losses, norms, first_grads = get_forward_backward_func(), batches(), [], [], None
    if case.graph and kernels:
        schedule = FullCudaGraphWrapper(schedule, cuda_graph_warmup_steps=2)
    # Stock's delayed scales start at one, under which small gradients vanish. A first pass sets them.
    for step in range(-1 if case.config.get("fp8_recipe") == "delayed" else 0, STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        results = schedule(
            forward_step_func=partial(forward_step, case.promise),
            data_iterator=data,
            model=[model],
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=3,
            forward_only=False,
        )
        if step < 0:
            continue
        first_grads = first_grads or [parameter.main_grad.clone() for parameter in model.parameters()]
        losses += [result["loss"].item() for result in results]
        norms.append(float(optimizer.step()[1]))
    if case.graph and kernels:
        schedule.reset_cuda_graph()
    if case.ddp.get("overlap_param_gather"):
        model.disable_forward_pre_hook()
    predicted = MTPLossLoggingHelper.tracker.get("correct_values", torch.zeros(1)).tolist()
    return model, optimizer, {"losses": losses, "norms": norms, "predicted": predicted, "grads": first_grads}


def distance(ours, theirs):
    ours, theirs = (torch.as_tensor(values).detach().double() for values in (ours, theirs))
    return ((ours - theirs).norm() / theirs.norm().clamp(min=1e-30)).item()


def weights(model):
    return torch.cat([parameter.detach().float().flatten() for parameter in model.parameters()])


def experts_had_tokens(model, grads):
    names = (name for name, _ in model.named_parameters())
    return any(grad.any() for name, grad in zip(names, grads, strict=True) if ".experts." in name)


def crosses_checkpoint(source, target):
    """Save one, load the other, and measure what is left between them."""
    folder = [tempfile.TemporaryDirectory() if dist.get_rank() == 0 else None]
    path = [folder[0] and folder[0].name]
    dist.broadcast_object_list(path)
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    dist_checkpointing.save(source.module.sharded_state_dict(metadata=metadata), path[0])
    for parameter in target.parameters():
        parameter.data.copy_(torch.ones(parameter.shape, dtype=parameter.dtype, device=DEVICE))
    loaded = dist_checkpointing.load(target.module.sharded_state_dict(metadata=metadata), path[0])
    target.module.load_state_dict(loaded)
    dist.barrier()
    return distance(weights(target), weights(source))


def compare(name):
    case = CASES[name]
    if backend := case.config.get("moe_flex_dispatcher_backend"):
        importlib.import_module(
            f"train_models.standins.{'nccl_ep' if backend == 'ncclep' else 'deep_ep'}"
        ).install()
    config = transformer_config(case)
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        context_parallel_size=config.context_parallel_size,
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
    )
    (stock, _, theirs), (fused, _, ours) = train(case, frozenset()), train(case, case.kernels)
    distances = {key: distance(ours[key], theirs[key]) for key in ("losses", "norms", "predicted")}
    distances["grads"] = max(map(distance, ours["grads"], theirs["grads"]))
    distances["weights"] = distance(weights(fused), weights(stock))
    if name in ("ep", "fp8 parameters"):
        distances["checkpoint"] = max(crosses_checkpoint(fused, stock), crosses_checkpoint(stock, fused))
    worst = torch.tensor(list(distances.values()), device=DEVICE).nan_to_num(1e9)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if case.starved:
        fed = [None] * dist.get_world_size()
        dist.all_gather_object(fed, experts_had_tokens(stock, theirs["grads"]))
        assert fed == [True, False], "the routing is not what the case says"
    return dict(zip(distances, worst.tolist(), strict=True))


def compare_all(names):
    """A case that fails does not hide the others."""
    if not GPU:
        from train_models.upstream import cpu

        cpu.install()
    torch.compiler.set_stance("force_eager")
    dist.init_process_group("nccl" if GPU else "gloo")
    outcomes = {}
    for name in names:
        try:
            outcomes[name] = compare(name)
        except Exception:
            outcomes[name] = {"error": traceback.format_exc()}
        print(name, outcomes[name], flush=True)
    return outcomes
