"""The experts' GEMMs in block-scaled FP8. Every width is a multiple of the block.

The loop is written in Gluon, whose names change between releases of Triton. It is imported only when it runs.
"""

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from train_kernels import grouped_gemm
from train_kernels.blockwise import BLOCK, spread_reference
from train_kernels.launch import Stack, kernel_for
from train_kernels.layout import ExpertLayout

_BLOCKS_EACH = 4  # For a program that does not stay to the end: as much as in the other GEMMs.


def multiply_reference(
    rows: Tensor, weights: Stack, layout: ExpertLayout, dtype: torch.dtype,
    *, scales: tuple[Tensor, Stack], shares_gpu: bool = False,
) -> Tensor:  # fmt: skip
    pairs = zip(weights.tensors, scales[1].tensors, strict=True)
    wide = torch.stack([weight.float() * spread_reference(own, weight) for weight, own in pairs])
    rows = rows.float() * scales[0].T.repeat_interleave(BLOCK, 1)
    return grouped_gemm.multiply_reference(rows, Stack.of(wide.unbind()), layout, dtype, transpose=True)


@kernel_for(multiply_reference)
def multiply(
    rows: Tensor, weights: Stack, layout: ExpertLayout, dtype: torch.dtype,
    *, scales: tuple[Tensor, Stack], shares_gpu: bool = False,
) -> Tensor:  # fmt: skip
    """`rows @ weight.T`."""
    from train_kernels.block_loop import Buffers, GemmProblem, blocks_across, launch

    (width, depth), row_scales = weights.base.shape, scales[0].view(-1)
    out = rows.new_empty(len(rows), width, dtype=dtype)
    blocks, of_weights = blocks_across(width, False), grouped_gemm.scale_arguments(scales)[1:]
    programs = grouped_gemm.programs_for(
        out.numel() // (blocks * BLOCK**2), _BLOCKS_EACH // blocks if shares_gpu else None, rows.device
    )
    launch(
        programs, Buffers(rows, weights.descriptor(BLOCK, BLOCK), row_scales, row_scales),
        GemmProblem(out, layout.used_rows, layout.tile_expert, weights.index, len(rows), *of_weights),
        depth, width, False, *scales[1].base.stride(),
    )  # fmt: skip
    return out


def add_weight_gradients_reference(
    grad: Tensor,
    inputs: Tensor,
    totals: Stack,
    layout: ExpertLayout,
    grad_scales: Tensor,
    input_scales: Tensor,
) -> None:
    grouped_gemm.add_weight_gradients_reference(grad, inputs, totals, layout, grad_scales, input_scales)


@kernel_for(add_weight_gradients_reference)
def add_weight_gradients(
    grad: Tensor,
    inputs: Tensor,
    totals: Stack,
    layout: ExpertLayout,
    grad_scales: Tensor,
    input_scales: Tensor,
) -> None:
    """Add each expert's `grad.T @ inputs` to its total. Both come transposed, tile by tile."""
    from train_kernels.block_loop import Buffers, GemmProblem, launch

    tiles = len(totals.tensors) * totals.base.numel() // BLOCK**2
    right = TensorDescriptor.from_tensor(inputs, [1, BLOCK, BLOCK])
    launch(
        grouped_gemm.programs_for(tiles, _BLOCKS_EACH, grad.device),
        Buffers(grad.flatten(0, 1), right, grad_scales.view(-1), input_scales.view(-1)),
        GemmProblem(totals.base, tiles, layout.starts, totals.index, totals.stride, 0, 0, 0),
        *totals.base.shape, True, 0, 0,
    )  # fmt: skip
