# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The backward pass of causal attention: a pass before the main loop, its launch, and a pass after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from train_kernels.attention.blocks import SUM_WIDTH
from train_kernels.attention.documents import Documents, visible_reference
from train_kernels.attention.loop import BODY, KEYS, LOG2_E, QUERIES, TAIL, attention_backward_loop
from train_kernels.launch import kernel_for, multiprocessors

Gradients = tuple[Tensor, Tensor, Tensor]
_BAND = 8  # groups of heads that run side by side, and share the L2 cache
# The loading warp brings three idle ones. At 168 registers for all twelve, the eight can take 240 each.
_WARPS, _REGISTERS = 8, 168


def heads_first(tensor: Tensor) -> Tensor:
    return tensor.permute(1, 2, 0, 3)


def attention_backward_reference(
    grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, log_sums: Tensor, scale: float,
    documents: Documents | None = None,
) -> Gradients:  # fmt: skip
    dtype, groups = torch.promote_types(grad.dtype, torch.float32), keys.shape[2]
    # [batch, groups, heads of a group, sequence, channels]
    g, q, k, v, o = (
        heads_first(t.to(dtype)).unflatten(1, (groups, -1)) for t in (grad, queries, keys, values, out)
    )
    visible = visible_reference(len(queries), documents, q.device).unsqueeze(1)
    probabilities = (q @ k.mT * scale - log_sums.view(*q.shape[:-1], 1)).exp().where(visible, 0)
    grad_scores = probabilities * (g @ v.mT - (g * o).sum(-1, keepdim=True)) * scale
    results = (grad_scores @ k).flatten(1, 2), (grad_scores.mT @ q).sum(2), (probabilities.mT @ g).sum(2)
    grad_queries, grad_keys, grad_values = (t.permute(2, 0, 1, 3).to(grad.dtype) for t in results)
    return grad_queries, grad_keys, grad_values


@triton.jit
def _block_of_queries(length):
    """This program's number among the blocks, its tokens, their rows, and which of them exist."""
    head, token = tl.program_id(0), tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    block = head.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    return block, token, token.to(tl.int64)[:, None] * tl.num_programs(0) + head, token < length


@triton.jit
def _attention_backward_start(out, grad, log_sums, statistics, query_sums, length, WIDTH: tl.constexpr):
    block, token, row, exists = _block_of_queries(length)
    at, inside = row * BODY + tl.arange(0, BODY)[None, :], exists[:, None]
    products = tl.load(out + at, inside, 0.0).to(tl.float32) * tl.load(grad + at, inside, 0.0).to(tl.float32)
    log_sum = tl.load(log_sums + tl.program_id(0).to(tl.int64) * length + token, exists, 0.0)
    statistics += block * 2 * QUERIES + tl.arange(0, QUERIES)
    tl.store(statistics, log_sum * LOG2_E)
    tl.store(statistics + QUERIES, tl.sum(products, 1))
    for column in tl.static_range(0, WIDTH, TAIL):
        tl.store(query_sums + (block * WIDTH + column) * QUERIES + tl.arange(0, QUERIES * TAIL), 0.0)


@triton.jit
def _attention_backward_finish(query_sums, grad_queries, scale, length, WIDTH: tl.constexpr):
    block, _, row, exists = _block_of_queries(length)
    for column in tl.static_range(0, WIDTH, TAIL):
        sums = tl.load(query_sums + (block * WIDTH + column) * QUERIES + tl.arange(0, QUERIES * TAIL))
        by_thread = (sums * scale).to(tl.bfloat16).reshape(TAIL // 8, 4, 8, 4, 2, 2)
        at = row * WIDTH + column + tl.arange(0, TAIL)[None, :]
        by_token = by_thread.permute(1, 4, 2, 0, 3, 5).reshape(QUERIES, TAIL)
        tl.store(grad_queries + at, by_token, exists[:, None])


def _blocks_of(heads: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(heads.flatten(1), [rows, columns], NVMMASharedLayout(128, 16))


def _body_and_tail(heads: Tensor, rows: int) -> list[TensorDescriptor]:
    return [_blocks_of(heads, rows, columns.value) for columns in (BODY, TAIL)]


def _runs_of(floats: Tensor, *shape: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(floats, list(shape), NVMMASharedLayout(0, 32, len(shape)))


def _shares(group: int, programs: int, device: torch.device) -> int:
    """Into how many programs a group's heads go, so that the longest walk does not outlast the rest."""
    enough = 1.9 * multiprocessors(device)
    return next((n for n in range(1, group) if group % n == 0 and programs * n >= enough), group)


@kernel_for(attention_backward_reference)
def attention_backward(
    grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, log_sums: Tensor, scale: float,
    documents: Documents | None = None,
) -> Gradients:  # fmt: skip
    """The gradients of queries, keys and values. `log_sums` are [batch, heads, sequence], in FP32."""
    grad, queries, keys, values, out, log_sums = (
        tensor.contiguous() for tensor in (grad, queries, keys, values, out, log_sums)
    )
    (length, batch, heads, width), groups = queries.shape, keys.shape[2]
    grid = batch * heads, triton.cdiv(length, QUERIES.value)
    programs = batch * groups * triton.cdiv(length, KEYS.value)
    shares = _shares(heads // groups, programs, grad.device)

    statistics = log_sums.new_empty(grid[0] * grid[1] * 2 * QUERIES.value)
    sums = log_sums.new_empty(grid[0] * grid[1] * QUERIES.value * width).view(-1, SUM_WIDTH.value)
    grad_keys, grad_values = (t.new_empty(length, batch, groups, shares, t.shape[3]) for t in (keys, values))
    _attention_backward_start[grid](out, grad, log_sums, statistics, sums, length, width, num_warps=8)
    attention_backward_loop[(programs * shares,)](
        *_body_and_tail(queries, QUERIES.value), *_body_and_tail(keys, KEYS.value),
        _blocks_of(values, KEYS.value, BODY.value), _blocks_of(grad, QUERIES.value, BODY.value),
        _runs_of(statistics, 2 * QUERIES.value),
        *(_runs_of(sums, (QUERIES * part // SUM_WIDTH).value, SUM_WIDTH.value) for part in (BODY, TAIL)),
        *_body_and_tail(grad_keys, KEYS.value), _blocks_of(grad_values, KEYS.value, BODY.value),
        documents.ends if documents else None, scale, grid[1], batch * groups * shares, groups * shares,
        shares, _BAND, multiprocessors(grad.device), heads // groups // shares, width,
        num_warps=_WARPS, maxnreg=_REGISTERS,
    )  # fmt: skip
    grad_queries = torch.empty_like(queries)
    _attention_backward_finish[grid](sums, grad_queries, scale, length, width)
    if shares == 1:
        return grad_queries, grad_keys.squeeze(3), grad_values.squeeze(3)
    return grad_queries, grad_keys.sum(3), grad_values.sum(3)
