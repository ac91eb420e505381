# mypy: allow-untyped-defs
"""MXFP8 and NVFP4 as Triton kernels, equal bit for bit to `reference`.

They round with integer and FP32 arithmetic alone, so they need no FP8 or FP4 instruction.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.formats.reference import hadamard_matrix
from train_kernels.formats.spec import Format, Quantized

_FP32_MAX = tl.constexpr(3.4028234663852886e38)


def quantize(x: Tensor, fmt: Format, axis: int, seed: Tensor | None = None) -> Quantized:
    """See `train_kernels.formats.quantize`."""
    x = x.contiguous()
    out = x.new_empty(fmt.quantized_shape(x.shape[0], x.shape[1], axis))
    height, width = fmt.block_shape(axis)
    tile_rows, tile_columns = max(height, 16), 128
    grid = (triton.cdiv(out.shape[0], tile_rows) * triton.cdiv(out.shape[1], tile_columns),)
    tiling = {
        "hadamard_ptr": hadamard_matrix(x.device, x.dtype) if fmt.hadamard else None,
        "rows": x.shape[0],
        "columns": x.shape[1],
        "AXIS": axis,
        "TILE_ROWS": tile_rows,
        "TILE_COLUMNS": tile_columns,
    }
    amax_bits, scale = None, None
    if fmt.scaling == "nv":
        amax_bits, scale = x.new_zeros((), dtype=torch.int32), x.new_empty((), dtype=torch.float32)
        _amax_kernel[(triton.cdiv(grid[0], 8),)](x, amax_bits, **tiling, TILES=8)
    _quantize_kernel[grid](
        x,
        out,
        amax_bits,
        scale,
        seed,
        out.shape[0],
        out.shape[1],
        **tiling,
        HEIGHT=height,
        WIDTH=width,
        MANTISSA_BITS=fmt.element.mantissa_bits,
        MIN_EXPONENT=fmt.element.min_exponent,
        LARGEST=fmt.element.largest,
        enable_fp_fusion=False,
    )
    return Quantized(out, scale)


def finish_product(
    product: Tensor, a_scale: Tensor | None, b_scale: Tensor | None, addend: Tensor | None, out: Tensor
) -> None:
    """See `reference.finish_product`. `addend` is a row, or has the product's shape and may be `out`."""
    rows, columns = product.shape
    addend_stride = columns if addend is not None and addend.dim() == 2 else 0
    _finish_kernel[(rows, triton.cdiv(columns, 1024))](
        product, a_scale, b_scale, addend, out, columns, addend_stride, WIDTH=1024, enable_fp_fusion=False
    )


@triton.jit(do_not_specialize=["rows"])
def _amax_kernel(
    x_ptr, amax_bits_ptr, hadamard_ptr, rows, columns,
    AXIS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    largest = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.int32)
    for i in tl.static_range(TILES):  # several tiles for each atomic operation
        row, column = _positions(tl.program_id(0) * TILES + i, columns, TILE_ROWS, TILE_COLUMNS)
        x = _load(x_ptr, hadamard_ptr, row, column, rows, columns, AXIS)
        largest = tl.maximum(largest, _magnitude_bits(x))
    tl.atomic_max(amax_bits_ptr, tl.max(largest), sem="relaxed")


@triton.jit(do_not_specialize=["out_rows", "rows"])
def _quantize_kernel(
    x_ptr, out_ptr, amax_bits_ptr, scale_ptr, seed_ptr, out_rows, out_columns, hadamard_ptr, rows, columns,
    AXIS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr, LARGEST: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (TILE_ROWS // HEIGHT, HEIGHT, TILE_COLUMNS // WIDTH, WIDTH)
    row, column = _positions(tl.program_id(0), columns, TILE_ROWS, TILE_COLUMNS)
    x = tl.reshape(_load(x_ptr, hadamard_ptr, row, column, rows, columns, AXIS), BLOCKS)
    amax_bits = tl.max(tl.max(_magnitude_bits(x), axis=3, keep_dims=True), axis=1, keep_dims=True)
    amax = amax_bits.to(tl.float32, bitcast=True)

    if amax_bits_ptr is None:
        encode, decode = _mx_scales(amax, LARGEST)
    else:
        tensor_amax = tl.load(amax_bits_ptr).to(tl.float32, bitcast=True)
        encode, decode = _nv_scales(amax, tensor_amax)
        tl.store(scale_ptr, tensor_amax * (1 / (6.0 * 448.0)), mask=tl.program_id(0) == 0)

    position = row * out_columns + column
    noise = None
    if seed_ptr is not None:
        noise = tl.reshape(_uniform_noise(position, tl.load(seed_ptr)), BLOCKS)
    values = _round_to(x * encode, noise, MANTISSA_BITS, MIN_EXPONENT, LARGEST) * decode
    values = tl.reshape(values, (TILE_ROWS, TILE_COLUMNS))
    tl.store(out_ptr + position, values, mask=(row < out_rows) & (column < out_columns))


@triton.jit
def _finish_kernel(
    product_ptr, a_scale_ptr, b_scale_ptr, addend_ptr, out_ptr, columns, addend_stride, WIDTH: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside = column < columns
    result = tl.load(product_ptr + row * columns + column, mask=inside)
    if a_scale_ptr is not None:
        result *= tl.load(a_scale_ptr) * tl.load(b_scale_ptr)
    if addend_ptr is not None:
        result += tl.load(addend_ptr + row * addend_stride + column, mask=inside).to(tl.float32)
    tl.store(out_ptr + row * columns + column, result, mask=inside)


@triton.jit
def _positions(tile, columns, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr):
    across = tl.cdiv(columns, TILE_COLUMNS)
    row = (tile // across).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = (tile % across) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    return row[:, None], column[None, :]


@triton.jit
def _load(x_ptr, hadamard_ptr, row, column, rows, columns, AXIS: tl.constexpr):
    """One tile of 16 or more rows in FP32, rotated if the format asks for it."""
    x = tl.load(x_ptr + row * columns + column, mask=(row < rows) & (column < columns), other=0.0)
    if hadamard_ptr is not None:
        i = tl.arange(0, 16)
        if AXIS == 0:
            transposed = tl.load(hadamard_ptr + i[None, :] * 16 + i[:, None])
            rotated = tl.dot(transposed, x, input_precision="ieee")
        else:
            hadamard = tl.load(hadamard_ptr + i[:, None] * 16 + i[None, :])
            runs = tl.reshape(x, (x.shape[0] * x.shape[1] // 16, 16))
            rotated = tl.reshape(tl.dot(runs, hadamard, input_precision="ieee"), x.shape)
        x = rotated.to(x.dtype)
    return x.to(tl.float32)


@triton.jit
def _magnitude_bits(x):
    # As integers, magnitudes keep their order and NaN is the largest, so a maximum cannot lose it.
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _mx_scales(amax, LARGEST: tl.constexpr):
    bits = _magnitude_bits(amax * (1 / LARGEST))
    # Rounding up carries any mantissa bit into the exponent. 0x400000 is 2^-127, a subnormal.
    exponent = tl.where(bits <= 0x400000, 0, (tl.minimum(bits, 0x7F000000) + 0x7FFFFF) >> 23)
    encode = tl.maximum((254 - exponent) << 23, 0x400000)
    decode = tl.maximum(exponent << 23, 0x400000)
    return encode.to(tl.float32, bitcast=True), decode.to(tl.float32, bitcast=True)


@triton.jit
def _nv_scales(amax, tensor_amax):
    tensor_encode = _at_most(tl.div_rn(6.0 * 448.0, tensor_amax), _FP32_MAX)
    tensor_encode = tl.where(tensor_encode == 0, 1.0, tensor_encode)
    decode = _round_to(amax * (tensor_encode * (1 / 6.0)), None, 3, -6, 448.0)
    encode = _at_most(tl.div_rn(1.0, decode * tl.div_rn(1.0, tensor_encode)), _FP32_MAX)
    return encode, decode


@triton.jit
def _round_to(x, noise, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr, LARGEST: tl.constexpr):
    magnitude = _at_most(tl.abs(x), LARGEST)
    exponent = tl.maximum(_magnitude_bits(magnitude) >> 23, 127 + MIN_EXPONENT) - MANTISSA_BITS
    spacing = (exponent << 23).to(tl.float32, bitcast=True)
    steps = magnitude * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    if noise is None:
        steps = (steps + 8388608.0) - 8388608.0  # at 2^23 FP32 has no fraction left, and ties go to even
    else:
        whole = tl.floor(steps)
        steps = tl.where(noise < steps - whole, whole + 1, whole)
    return tl.where(x < 0, -steps, steps) * spacing


@triton.jit
def _at_most(x, LIMIT: tl.constexpr):
    return tl.where(x > LIMIT, LIMIT, x)  # keeps NaN


@triton.jit
def _uniform_noise(position, seed):
    bits = position.to(tl.uint32) * 0x9E3779B1 + seed.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return ((bits ^ (bits >> 16)) >> 8).to(tl.float32) * (1 / 16777216)
