# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Split a fused QKV projection, normalize its queries and keys, and rotate them, in one pass each way.

The input is [sequence, batch, groups, heads, channels]: in each group the queries, one key and one value.
Channel `i` is rotated with channel `i + channels / 2`.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.launch import kernel_for

Heads = tuple[Tensor, Tensor, Tensor]
_FORWARD, _BACKWARD = (4, 8, 2), (16, 8, 2)  # tokens, heads and warps of one program


def qk_norm_rope_reference(mixed: Tensor, weights: Tensor, angles: Tensor, eps: float) -> Heads:
    def transform(heads: Tensor, weight: Tensor) -> Tensor:
        wide = heads.to(torch.promote_types(heads.dtype, torch.float32))
        low, high = (F.rms_norm(wide, weight.shape, eps=eps) * weight).chunk(2, -1)
        cos, sin = angles.cos()[:, None, None], angles.sin()[:, None, None]
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(heads.dtype)

    queries, keys, values = mixed[..., :-2, :].flatten(2, 3), mixed[..., -2, :], mixed[..., -1, :]
    return transform(queries, weights[0]), transform(keys, weights[1]), values.contiguous()


@triton.jit
def _qk_norm_rope(
    mixed, weights, cosines, sines, queries, keys, values, grad_mixed, grad_weights, tokens, batch, eps,
    GROUPS: tl.constexpr, QUERIES: tl.constexpr, HALF: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Writes the three outputs or, given `grad_mixed`, reads their gradients."""
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    group, kind = head // (QUERIES + 2), head % (QUERIES + 2) - QUERIES
    is_query, is_value = kind < 0, kind == 1
    channel = tl.arange(0, HALF)[None, :].broadcast_to(HEADS, HALF)
    split = tl.where(is_query, queries, tl.where(is_value, values, keys))
    split += tl.where(is_query, group * QUERIES + kind + QUERIES, group) * (2 * HALF)
    split_stride = tl.where(is_query, GROUPS * QUERIES, GROUPS)
    weight = weights + tl.where(is_query, 0, 1) * (2 * HALF) + channel
    weight_low, weight_high = tl.load(weight).to(tl.float32), tl.load(weight + HALF).to(tl.float32)
    sum_low, sum_high = tl.zeros([HEADS, HALF], tl.float32), tl.zeros([HEADS, HALF], tl.float32)

    for step in range(TOKENS):
        token = tl.program_id(0) * TOKENS + step
        inside = (group < GROUPS) & (token < tokens)
        angle = tl.minimum(token, tokens - 1) // batch * HALF + channel
        cos, sin = tl.load(cosines + angle), tl.load(sines + angle)
        source = (token.to(tl.int64) * (GROUPS * (QUERIES + 2)) + head) * (2 * HALF) + channel
        target = split + token.to(tl.int64) * split_stride * (2 * HALF) + channel
        needed = inside if grad_mixed is None else inside & ~is_value
        low = tl.load(mixed + source, needed, 0.0).to(tl.float32)
        high = tl.load(mixed + source + HALF, needed, 0.0).to(tl.float32)
        if grad_mixed is None:
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
            x, y = low * scale * weight_low, high * scale * weight_high
            tl.store(target, tl.where(is_value, low, x * cos - y * sin), inside)
            tl.store(target + HALF, tl.where(is_value, high, y * cos + x * sin), inside)
        else:
            grad_low = tl.load(target, inside, 0.0).to(tl.float32)
            grad_high = tl.load(target + HALF, inside, 0.0).to(tl.float32)
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
            low, high = low * scale, high * scale
            x, y = grad_low * cos + grad_high * sin, grad_high * cos - grad_low * sin
            sum_low, sum_high = sum_low + x * low, sum_high + y * high
            x, y = x * weight_low, y * weight_high
            along = tl.sum(x * low + y * high, 1, keep_dims=True) / (2 * HALF)
            tl.store(grad_mixed + source, tl.where(is_value, grad_low, (x - low * along) * scale), inside)
            tl.store(
                grad_mixed + source + HALF, tl.where(is_value, grad_high, (y - high * along) * scale), inside
            )

    if grad_mixed is not None:
        partial = grad_weights + (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * (4 * HALF)
        partial += tl.arange(0, HALF)
        for norm in tl.static_range(2):
            own = is_query if norm == 0 else kind == 0
            tl.store(partial + 2 * norm * HALF, tl.sum(tl.where(own, sum_low, 0.0), 0))
            tl.store(partial + (2 * norm + 1) * HALF, tl.sum(tl.where(own, sum_high, 0.0), 0))


def _launch(saved: tuple[Tensor, ...], heads: Heads, eps: float, grad_mixed: Tensor | None = None) -> Any:
    length, batch, groups, per_group, channels = saved[0].shape
    block_tokens, block_heads, warps = _FORWARD if grad_mixed is None else _BACKWARD
    grid = triton.cdiv(length * batch, block_tokens), triton.cdiv(groups * per_group, block_heads)
    partials = None if grad_mixed is None else saved[2].new_empty(grid[0] * grid[1], 2, channels)
    _qk_norm_rope[grid](
        *saved, *heads, grad_mixed, partials, length * batch, batch, eps,
        groups, per_group - 2, channels // 2, block_tokens, block_heads, num_warps=warps,
    )  # fmt: skip
    return partials


class _QkNormRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixed: Tensor, weights: Tensor, angles: Tensor, eps: float) -> Heads:
        length, batch, groups, per_group, channels = mixed.shape
        saved, ctx.eps = (mixed, weights, angles.cos(), angles.sin()), eps
        queries, keys, values = (
            mixed.new_empty(length, batch, groups * heads, channels) for heads in (per_group - 2, 1, 1)
        )
        _launch(saved, (queries, keys, values), eps)
        ctx.save_for_backward(*saved)
        return queries, keys, values

    @staticmethod
    def backward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grad_mixed = torch.empty_like(saved[0])
        grads = queries.contiguous(), keys.contiguous(), values.contiguous()
        return grad_mixed, _launch(saved, grads, ctx.eps, grad_mixed).sum(0).to(saved[1].dtype), None, None


@kernel_for(qk_norm_rope_reference)
def qk_norm_rope(mixed: Tensor, weights: Tensor, angles: Tensor, eps: float) -> Heads:
    """`weights` are [2, channels], for queries and keys. `angles` are [sequence, channels / 2], in FP32."""
    return _QkNormRope.apply(mixed.contiguous(), weights, angles, eps)
