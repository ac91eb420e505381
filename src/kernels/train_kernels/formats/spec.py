"""What defines a low-precision number format, and what quantizing to one returns."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Element:
    """A small floating-point type, described by the grid of values it can hold."""

    mantissa_bits: int
    min_exponent: int  # of the smallest normal number; below it the spacing stays constant
    largest: float


E4M3 = Element(mantissa_bits=3, min_exponent=-6, largest=448.0)
E5M2 = Element(mantissa_bits=2, min_exponent=-14, largest=57344.0)
E2M1 = Element(mantissa_bits=1, min_exponent=0, largest=6.0)

# NVFP4 maps a tensor's largest magnitude to the largest element times the largest block scale.
NVFP4_RANGE = E2M1.largest * E4M3.largest

# Transformer Engine's "random" Hadamard transform always flips these rows of the 16x16 matrix.
HADAMARD_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)

Scaling = Literal["mx", "nv", "block", "tensor"]
_BLOCK_LENGTH = {"mx": 32, "nv": 16, "block": 128, "tensor": 1}


@dataclass(frozen=True)
class Format:
    """How one operand of a matrix product is scaled and rounded.

    `scaling` is one of:
      mx      an E8M0 scale for every 32 values, rounded up
      nv      an E4M3 scale for every 16 values, under one FP32 scale
      block   a power-of-two FP32 scale for every 128 values
      tensor  one FP32 scale
    """

    scaling: Scaling
    element: Element
    square: bool = False  # blocks span as many rows as columns, so both axes quantize alike
    hadamard: bool = False  # rotate each run of 16 values along the reduction axis first
    stochastic: bool = False

    def __post_init__(self) -> None:
        if (self.hadamard or self.stochastic) and self.scaling != "nv":
            raise ValueError("the Hadamard transform and stochastic rounding are part of NVFP4 only")

    def block_shape(self, axis: int) -> tuple[int, int]:
        """Rows and columns that share a scale, when the product reduces over `axis`."""
        length = _BLOCK_LENGTH[self.scaling]
        return (length if self.square or axis == 0 else 1, length if self.square or axis == 1 else 1)

    def quantized_shape(self, rows: int, columns: int, axis: int) -> tuple[int, int]:
        """The rotation spreads a ragged last block over all 16 places, so that padding is kept."""
        if not self.hadamard:
            return rows, columns
        return (rows + -rows % 16, columns) if axis == 0 else (rows, columns + -columns % 16)


MXFP8 = Format("mx", E4M3)
NVFP4 = Format("nv", E2M1)


class Quantized(NamedTuple):
    """A quantized matrix, held without loss in the dtype it came in.

    An element times its block scale has at most six significant bits, so BF16 holds it exactly and
    a BF16 GEMM forms the same products as a low-precision one. An FP32 tensor scale would not fit;
    it stays apart and multiplies the FP32 accumulator, as on the hardware.
    """

    values: Tensor
    scale: Tensor | None = None

    def t(self) -> "Quantized":
        return Quantized(self.values.t(), self.scale)

    def dequantize(self) -> Tensor:
        return self.values.float() if self.scale is None else self.values.float() * self.scale
