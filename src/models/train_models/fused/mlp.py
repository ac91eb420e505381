"""Dense SwiGLU blocks. In BF16 the activation is not kept; in FP8 it is quantized on the way."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    reduce_from_tensor_model_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from train_kernels import fp8
from train_kernels.activation import activate, activate_backward
from train_kernels.block_activation import activate_to_blocks
from train_kernels.delayed import DelayedScale, swiglu_to_fp8
from train_kernels.mlp import swiglu_and_project
from train_models.upstream import fused as upstream


def dense_mlps(module: nn.Module) -> Iterator[MLP]:
    """Shared experts count too, unless they are gated or the dispatcher runs them piece by piece."""
    if type(module) is MLP:
        yield module
    elif isinstance(module, MoELayer):
        shared = module.shared_experts
        if shared is not None and not (module.shared_expert_overlap or shared.use_shared_expert_gate):
            yield shared
    else:
        for child in module.children():
            yield from dense_mlps(child)


def fuse_mlp(mlp: MLP) -> None:
    upstream.replace_method(mlp, "forward", partial(_with_bias if type(mlp) is MLP else _forward, mlp))


def _with_bias(mlp: MLP, tokens: Tensor, **_: Any) -> tuple[Tensor, None]:
    return _forward(mlp, tokens), None


def _forward(mlp: MLP, tokens: Tensor) -> Tensor:
    hidden, _ = mlp.linear_fc1(tokens)
    if upstream.fp8_is_on(mlp.config):
        activated = _SwigluToFp8.apply(hidden, mlp)
        out, _ = mlp.linear_fc2(activated)
        activated.update_usage(rowwise_usage=False, columnwise_usage=True)  # all that backward needs
        return out

    ensure_params_ready([mlp.linear_fc2.weight])
    out = swiglu_and_project(hidden.flatten(0, -2), mlp.linear_fc2.weight).unflatten(0, hidden.shape[:-1])
    if mlp.config.sequence_parallel:
        return reduce_scatter_to_sequence_parallel_region(out, group=mlp.tp_group)
    return (
        out if mlp.tp_group.size() == 1 else reduce_from_tensor_model_parallel_region(out, group=mlp.tp_group)
    )


def _delayed(hidden: Tensor, scale: DelayedScale, grad: Tensor | None = None) -> fp8.Fp8Matrix:
    data, inverse = swiglu_to_fp8(hidden, scale, grad)
    return fp8.Fp8Matrix(data, upstream.transpose_fp8(data), inverse)


class _SwigluToFp8(torch.autograd.Function):
    """SwiGLU with a quantized result, which Transformer Engine's layers on both sides take as it is."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, mlp: MLP) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.mlp, rows, dtype = mlp, hidden.flatten(0, -2), torch.float8_e4m3fn
        shape = (*hidden.shape[:-1], hidden.shape[-1] // 2)
        if mlp.config.fp8_recipe == "blockwise":
            return upstream.as_te_blocks(activate_to_blocks(rows, True, dtype)[0], shape, hidden.dtype)
        if mlp.config.fp8_recipe == "delayed":
            quantized = _delayed(rows, upstream.delayed_scale(mlp.linear_fc2, dtype, of_gradient=False))
        else:
            quantized = fp8.quantize(*activate(rows, True), dtype)
        return upstream.as_te_tensor(quantized, shape, hidden.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (hidden,), mlp, dtype = ctx.saved_tensors, ctx.mlp, upstream.gradient_dtype(ctx.mlp.config)
        rows, grad = hidden.flatten(0, -2), grad.contiguous().flatten(0, -2)
        if mlp.config.fp8_recipe == "blockwise":
            blocks, _ = activate_to_blocks(rows, True, dtype, grad=grad)
            return upstream.as_te_blocks(blocks, hidden.shape, hidden.dtype), None
        if mlp.config.fp8_recipe == "delayed":
            quantized = _delayed(rows, upstream.delayed_scale(mlp.linear_fc1, dtype, of_gradient=True), grad)
        else:
            grad_rows, amax, _ = activate_backward(grad, rows, True)
            quantized = fp8.quantize(grad_rows, amax, dtype)
        return upstream.as_te_tensor(quantized, hidden.shape, hidden.dtype), None
