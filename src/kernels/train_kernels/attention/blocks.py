# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Products and copies of blocks, for eight warps of a Hopper GPU, in Gluon."""

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

SUM_WIDTH = gl.constexpr(256)  # of the rows that `in_thread_order` gives


@builtin
def add_to_global(descriptor, row, buffer, _semantic=None):
    """Gluon has no name yet for the copy engine's reduction."""
    corner = _semantic._convert_to_ir_values([row, 0], require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, corner, buffer.handle
    )


@gluon.constexpr_function
def product_layout(rows, columns):
    down = rows // 16
    return gl.NVMMADistributedLayout([3, 0], [down, 8 // down], [16, columns * down // 8, 16])


@gluon.jit
def zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(ROWS, COLUMNS))


@gluon.jit
def at(buffers, index=0):
    """Hides the index, or the compiler would hold all products' addresses and run out of registers."""
    hidden = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [gl.to_tensor(index)], gl.int32, False, 1)
    return buffers.index(hidden)


@gluon.jit
def start_product(left, right, total=None):
    if total is None:
        started = hopper.warpgroup_mma(
            left, right, zeros(left.shape[0], right.shape[1]), use_acc=False, is_async=True
        )
    else:
        started = hopper.warpgroup_mma(left, right, total, is_async=True)
    return started


@gluon.jit
def flipped(buffer):
    return buffer.permute([1, 0])


@gluon.jit
def as_operand(block):
    """The left side of a product of 128 rows and columns, where it lies in the registers."""
    return gl.convert_layout(block, gl.DotOperandLayout(0, product_layout(128, 128), 2), assert_trivial=True)


@gluon.jit
def in_thread_order(block):
    """A product of 64 rows, with each thread's four neighbouring values side by side."""
    by_thread = block.reshape([4, 2, 8, block.shape[1] // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5])
    return by_thread.reshape([block.numel // SUM_WIDTH, SUM_WIDTH])


@gluon.jit
def round_pairs(block):
    """To BF16. With `.to`, a block that is also widened again would be rounded one value at a time."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [block], gl.bfloat16, True, 2)


@gluon.jit
def multiply_pairs(narrow, wide):
    """`(narrow * wide).to(bfloat16)`, with no register for `narrow` in FP32."""
    return gl.inline_asm_elementwise(
        "{.reg .b32 a, b; shl.b32 a, $1, 16; and.b32 b, $1, 0xffff0000;"
        " mul.f32 a, a, $2; mul.f32 b, b, $3; cvt.rn.bf16x2.f32 $0, b, a;}",
        "=r,r,f,f", [narrow, wide], gl.bfloat16, True, 2,
    )  # fmt: skip


@gluon.jit
def store_to_global(target, row, column, buffer, block):
    buffer.store(block.to(gl.bfloat16))
    hopper.fence_async_shared()
    tma.async_copy_shared_to_global(target, [row, column], buffer)


@gluon.jit
def allocate(descriptor, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(
        descriptor.dtype, _stacked(COUNT, descriptor.block_shape), descriptor.layout
    )


@gluon.constexpr_function
def _stacked(count, shape):
    return [count, *shape]
