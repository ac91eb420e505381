"""MXFP8, NVFP4 and Hopper's FP8 formats on any device: quantize two matrices, then multiply them."""

import torch
from torch import Tensor

from train_kernels.formats import kernels, reference
from train_kernels.formats.spec import E2M1, E4M3, E5M2, MXFP8, NVFP4, Element, Format, Quantized

__all__ = ["E2M1", "E4M3", "E5M2", "MXFP8", "NVFP4", "Element", "Format", "Quantized", "matmul", "quantize"]


def quantize(x: Tensor, fmt: Format, axis: int, multiplier: Tensor | None = None) -> Quantized:
    """Quantize a BF16 or FP32 matrix for a product that reduces over `axis`.

    A ragged last block is filled up with zeros. Stochastic rounding draws one number from the device's
    default generator, so it follows seeds, checkpoints and CUDA graphs. `multiplier` replaces the scale
    that per-tensor scaling would derive from `x`, as delayed scaling does.
    """
    if x.dim() != 2 or axis not in (0, 1):
        raise ValueError(f"expected a matrix and axis 0 or 1, got shape {tuple(x.shape)} and axis {axis}")
    if x.dtype not in (torch.bfloat16, torch.float32):
        raise ValueError(f"only BF16 and FP32 can hold quantized values exactly, got {x.dtype}")
    if multiplier is not None and fmt.scaling != "tensor":
        raise ValueError(f"only per-tensor scaling takes a multiplier, got {fmt.scaling!r} scaling")
    # Drawn even for an expert without tokens, so that the ranks' generators stay in step.
    seed = torch.randint(2**32, (), device=x.device) if fmt.stochastic else None
    if x.numel() == 0:
        return Quantized(x.new_empty(fmt.quantized_shape(x.shape[0], x.shape[1], axis)))
    if x.is_cuda and fmt.scaling in ("mx", "nv"):
        return kernels.quantize(x, fmt, axis, seed)
    return reference.quantize(x, fmt, axis, seed, multiplier)


def matmul(a: Quantized, b: Quantized, addend: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`a @ b + addend`, accumulated in FP32 and rounded once, to the dtype of `out` or else of `a`.

    `addend` is a bias, or `out` itself to accumulate.
    """
    left, right = a.values, b.values
    if out is None:
        out = left.new_empty(left.shape[0], right.shape[1])
    if left.numel() == 0 or right.numel() == 0:
        return out.zero_() if addend is None else out.copy_(addend)
    if (a.scale is None) != (b.scale is None):
        raise ValueError("either both operands have a tensor scale, or neither")
    if not left.is_cuda:
        reference.finish_product(left.float() @ right.float(), a.scale, b.scale, addend, out)
    elif a.scale is None and addend is None and out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    else:
        product = left @ right if left.dtype == torch.float32 else torch.mm(left, right, torch.float32)
        finish = kernels.finish_product if out.is_contiguous() else reference.finish_product
        finish(product, a.scale, b.scale, addend, out)
    return out
