"""Where our kernels enter Megatron's modules and optimizer, and read Transformer Engine's FP8 tensors."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from megatron.core.optimizer import optimizer as optimizer_module
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from train_kernels.blockwise import Operands
from train_kernels.delayed import DelayedScale
from train_kernels.fp8 import Fp8Matrix

RELIES_ON = {
    "megatron.core.transformer.moe.moe_layer:MoELayer.routed_experts_compute": (
        "hands the dispatcher's token counts to the experts unread, so a layout can take their place"
    ),
    "megatron.core.transformer.moe.token_dispatcher:MoEAlltoAllTokenDispatcher": (
        "our dispatchers replace its sort by expert, and use the counts and splits that it keeps"
    ),
    "megatron.core.transformer.moe.token_dispatcher:_HybridEPManager": "pads each expert to its pad_multiple",
    "megatron.core.transformer.moe.token_dispatcher:_NCCLEPManager.dispatch": "pads to its alignment",
    "megatron.core.transformer.moe.token_dispatcher:_DeepepManager.dispatch": "keeps each token's routes",
    "megatron.core.models.gpt.fine_grained_callables:build_transformer_layer_callables": (
        "passes tokens between a dispatcher's steps unread, so they can be envelopes"
    ),
    "megatron.core.pipeline_parallel.utils:ScheduleNode": "calls its forward_func, and copies no tensor",
    "transformer_engine.pytorch.module.grouped_linear:GroupedLinear.backward_dw": (
        "shows how DDP hears of a delayed weight gradient"
    ),
    "transformer_engine.pytorch.module.grouped_linear:GroupedLinear._get_quantizers": (
        "shows where each expert's magnitudes lie in the history of delayed scaling"
    ),
    "transformer_engine.pytorch.optimizers.fused_adam:FusedAdam.step": (
        "shows the state of the precision-aware optimizer"
    ),
    "megatron.core.transformer.moe.experts:TEGroupedMLP.forward": "is replaced; its parameters stay",
    "megatron.core.transformer.mlp:MLP.forward": "is replaced; its parameters stay",
    "megatron.core.models.gpt.gpt_model:GPTModel._postprocess": "passes the logits to the loss untouched",
    "megatron.core.models.hybrid.hybrid_model:HybridModel.forward": "passes the logits to the loss untouched",
    "megatron.core.transformer.multi_token_prediction:process_mtp_loss": (
        "passes the logits to the loss untouched, and sets the token weights that the fused head predicts"
    ),
    "megatron.core.pipeline_parallel.schedules:forward_step_calc_loss": (
        "sets the token weights that the fused head predicts"
    ),
    "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel._make_backward_post_hook": (
        "ignores the gradient of a parameter marked grad_added_to_main_grad"
    ),
    "megatron.core.optimizer.optimizer:ChainedOptimizer.step": "clips through a function that we intercept",
    "megatron.core.optimizer.optimizer:MixedPrecisionOptimizer.step_with_ready_grads": (
        "copies to the model straight after the inner step, which has then done it already"
    ),
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._copy_main_params_to_model_params": (
        "shows where each shard lies in the model's buffer"
    ),
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._get_fp8_params_and_shard_fp32_from_fp8": (  # noqa: E501
        "lists FP8 parameters alike on every rank"
    ),
    "transformer_engine.pytorch.module.linear:Linear._get_quantizers": (
        "shows which delayed scale is the input's and the gradient's"
    ),
    "transformer_engine.pytorch.tensor.storage.float8_tensor_storage:Float8TensorStorage": (
        "holds data, transpose and scale"
    ),
    "transformer_engine.pytorch.tensor.storage.float8_blockwise_tensor_storage:Float8BlockwiseQTensorStorage": (  # noqa: E501
        "holds the data and the scales of both directions"
    ),
    "transformer_engine.pytorch.tensor.float8_blockwise_tensor:Float8BlockQuantizer": (
        "gives the shapes of the data and the scales that we make for it"
    ),
    "transformer_engine.pytorch.module.grouped_linear:GroupedLinear.forward": (
        "shows how a graph skips a weight's quantization"
    ),
}


def replace_method(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """For this one object. Its parameters, state dict and hooks stay Megatron's."""
    setattr(owner, name, replacement)


def retype(dispatcher: Any, kind: type) -> None:
    """`MoELayer` picks its dispatcher's class itself."""
    dispatcher.__class__ = kind


def pad_experts_to(dispatcher: Any, multiple: int) -> None:
    """Have HybridEP or NCCL EP pad each expert's rows. Megatron asks only for what its own GEMMs need."""
    manager = dispatcher._comm_manager
    if hasattr(manager, "alignment"):
        manager.alignment = multiple
        return
    fixed = property(lambda _: multiple, lambda _, ignored: None)  # Under FP8, every dispatch sets it.
    retype(manager, type(type(manager).__name__, (type(manager),), {"pad_multiple": fixed}))


def deepep_routes(dispatcher: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The local experts of each token that has arrived, their probabilities, and each expert's count."""
    manager = dispatcher._comm_manager
    return manager.dispatched_indices, manager.dispatched_probs, manager.tokens_per_expert


def around_post_process(plan: Any, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Under EP overlap, the head and the loss are a node of a plan, which runs no hook of the model."""
    node, forward = plan.post_process, plan.post_process.forward_func

    def inside(*inputs: Tensor) -> Any:
        with context():
            return forward(*inputs)

    node.forward_func = inside


def waits_for_backward_dw(weight: Tensor) -> bool:
    """Whether DDP expects this gradient only when its layer announces it."""
    return getattr(weight, "skip_backward_post_hook", False)


def announce_weight_gradients(linear: Any) -> None:
    linear._trigger_wgrad_accumulation_and_reduce_hooks()


def gradient_dtype(config: Any) -> torch.dtype:
    return torch.float8_e5m2 if config.fp8 == "hybrid" else torch.float8_e4m3fn


def fp8_is_on(config: Any) -> bool:
    """False in the layers that an FP8 recipe keeps in BF16."""
    if not config.fp8:
        return False
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    return FP8GlobalStateManager.is_fp8_enabled()


def graph_skips_quantizing() -> Tensor | None:
    """While a layer's graph is captured: the device flag that is set on all but a step's first microbatch."""
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    if not FP8GlobalStateManager.fp8_graph_capturing():
        return None
    return FP8GlobalStateManager.quantization_state.skip_fp8_weight_update_tensor


def is_fp8(parameter: Tensor) -> bool:
    return hasattr(parameter, "_scale_inv") or _in_blocks(parameter)


def _in_blocks(parameter: Tensor) -> bool:
    return hasattr(parameter, "_rowwise_scale_inv")


def is_scaled_by_its_maximum(parameter: Any) -> bool:
    quantizer = parameter._get_quantizer()
    plain = type(quantizer).__name__ == "Float8CurrentScalingQuantizer"
    return plain and not (quantizer.force_pow_2_scales or quantizer.amax_epsilon)


def delayed_scale_of_weight(parameter: Any) -> DelayedScale | None:
    quantizer = parameter._get_quantizer()
    if type(quantizer).__name__ != "Float8Quantizer":
        return None
    return DelayedScale(quantizer.scale, quantizer.amax, torch.float8_e4m3fn)


def fp8_parts(parameter: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Its bytes, their transpose, and the scales of each. Megatron refreshes them in place after a step."""
    if _in_blocks(parameter):
        parameter.update_usage(rowwise_usage=True, columnwise_usage=True)
        data = parameter._rowwise_data, parameter._columnwise_data
        return *data, parameter._rowwise_scale_inv, parameter._columnwise_scale_inv
    if parameter._transpose is None or parameter._transpose_invalid:
        parameter.update_usage(rowwise_usage=True, columnwise_usage=True)
    return parameter._data, parameter._transpose, parameter._scale_inv, parameter._scale_inv


def join_weights(parameters: Sequence[Any]) -> None:
    """Move them into one array. Allocated one by one, they can lie further apart than a descriptor spans.

    The distributed optimizer moves them again, into its own buffer, but leaves the transposes of FP8.
    """
    if not is_fp8(parameters[0]):
        for parameter, view in zip(parameters, torch.stack([p.data for p in parameters]), strict=True):
            parameter.data = view
        return
    in_blocks = _in_blocks(parameters[0])
    joined = torch.stack([each._rowwise_data if in_blocks else each._data for each in parameters])
    for parameter, view, transposed in zip(parameters, joined, joined.mT.contiguous(), strict=True):
        if in_blocks:
            parameter._rowwise_data, parameter._columnwise_data = view, transposed
            parameter._create_columnwise()
        else:
            parameter._data, parameter._transpose = view, transposed
            parameter._create_transpose()


def fp8_scale(parameter: Any) -> Tensor:
    return parameter._scale_inv


def delayed_scale(linear: Any, dtype: torch.dtype, *, of_gradient: bool) -> DelayedScale:
    """That of a linear layer's input, or of its output's gradient."""
    if not of_gradient:
        linear.init_fp8_metadata()  # The layer's first forward pass would make the scales too late.
    quantizer = linear.quantizers["scaling_bwd" if of_gradient else "scaling_fwd"][0]
    return DelayedScale(quantizer.scale, quantizer.amax, dtype)


def delayed_amaxes(linear: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Where a grouped layer notes the largest magnitudes of its experts' inputs, and of their gradients.

    This also enrols it for the updates of its weights' scales, as its own forward pass would.
    """
    linear.prepare_forward(tokens, num_gemms=linear.num_gemms)
    linear.end_forward()
    forward, backward = (linear.fp8_meta[name].amax_history[0] for name in ("scaling_fwd", "scaling_bwd"))
    return forward.view(linear.num_gemms, -1)[:, 0], backward.view(linear.num_gemms, -1)[:, 0]


def transpose_fp8(data: Tensor) -> Tensor:
    from transformer_engine.pytorch.constants import DType
    from transformer_engine_torch import fp8_transpose

    return fp8_transpose(data.view(torch.uint8), DType.kFloat8E4M3, out=None).view(data.dtype)


def _te_dtype(data: Tensor) -> Any:
    from transformer_engine.pytorch.constants import DType

    return DType.kFloat8E4M3 if data.dtype == torch.float8_e4m3fn else DType.kFloat8E5M2


def as_te_tensor(quantized: Fp8Matrix, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """A tensor that Transformer Engine's linear layers take as it is, as input or as gradient."""
    from transformer_engine.pytorch.tensor.float8_tensor import Float8CurrentScalingQuantizer, Float8Tensor

    kind = _te_dtype(quantized.data)
    return Float8Tensor(
        shape=shape,
        dtype=dtype,
        device=quantized.data.device,
        data=quantized.data.view(torch.uint8).view(*shape),
        data_transpose=quantized.transposed.view(torch.uint8).view(shape[-1], *shape[:-1]),
        fp8_scale_inv=quantized.scale,
        fp8_dtype=kind,
        quantizer=Float8CurrentScalingQuantizer(kind, quantized.data.device),
    )


def as_te_blocks(blocks: Operands, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """The same under block scaling. FP8 has rows and columns in multiples of 8, so no scale needs padding."""
    from transformer_engine.pytorch import Float8BlockQuantizer, Float8BlockwiseQTensor

    kind = _te_dtype(blocks.data)
    return Float8BlockwiseQTensor(
        shape=shape,
        dtype=dtype,
        device=blocks.data.device,
        rowwise_data=blocks.data.view(torch.uint8).view(*shape),
        rowwise_scale_inv=blocks.scales,
        columnwise_data=blocks.transposed.view(torch.uint8).view(shape[-1], *shape[:-1]),
        columnwise_scale_inv=blocks.transposed_scales,
        fp8_dtype=kind,
        quantizer=Float8BlockQuantizer(kind, rowwise=True, columnwise=True, block_scaling_dim=1),
        is_2D_scaled=False,
    )


def model_shards(optimizer: Any) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each parameter below FP32: itself, this rank's FP32 shard, and that shard's place in the model."""
    groups = zip(optimizer.model_float16_groups, optimizer.shard_fp32_from_float16_groups, strict=True)
    for parameters, shards in groups:
        for parameter, shard in zip(parameters, shards, strict=True):
            span = optimizer._get_model_param_range_map(parameter)["gbuf_world_in_bucket"]
            buffer, _, bucket = optimizer.model_param_gbuf_map[parameter]
            data = optimizer.buffers[buffer].buckets[bucket].param_data
            yield parameter, shard, data.view(-1)[span.start : span.end]


def fp8_parameters(optimizer: Any) -> list[Tensor]:
    """All of them, whether or not this rank holds a shard."""
    return optimizer._get_fp8_params_and_shard_fp32_from_fp8()[0]


def copy_to_model_unless(optimizer: Any, already_done: Callable[[], bool]) -> None:
    copy = optimizer._copy_main_params_to_model_params
    optimizer._copy_main_params_to_model_params = lambda: None if already_done() else copy()


_clippers: WeakIdKeyDictionary = WeakIdKeyDictionary()


def offer_clipping(parameter: Tensor, take: Callable[[list[Tensor], float, Any], bool]) -> None:
    """Ask the method `take` before clipping a list that starts with `parameter`; True means it will."""
    _intercept_clipping()
    _clippers[parameter] = weakref.WeakMethod(take)


@functools.cache
def _intercept_clipping() -> None:
    clip = optimizer_module.clip_grad_by_total_norm_fp32

    def clip_or_defer(parameters: list[Tensor], max_norm: float, total_norm: Any, **options: Any) -> None:
        take = _clippers[parameters[0]]() if parameters[0] in _clippers else None
        if take is None or not take(parameters, max_norm, total_norm):
            clip(parameters, max_norm, total_norm, **options)

    optimizer_module.clip_grad_by_total_norm_fp32 = clip_or_defer
