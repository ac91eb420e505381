# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The loop of the experts' GEMMs in block-scaled FP8, in Gluon, for Hopper.

After each 128 terms, a product must leave the tensor cores to be scaled and added. One warp loads, and
two groups of four take half a tile's rows each. They do not wait for one another, so one scales while the
other multiplies. That division of work is DeepGEMM's.

A tile is two blocks wide where the width allows it: with one, the loads are more than the L2 cache delivers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from train_kernels.attention.blocks import allocate, at, flipped
from train_kernels.blockwise import BLOCK

_BLOCK, _HALF = gl.constexpr(BLOCK), gl.constexpr(BLOCK // 2)
_BAND = gl.constexpr(8)  # Tiles are walked in bands of rows, which share their operands in the L2 cache.
_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 32]))
_ROWS, _COLUMNS = (gl.constexpr(gl.SliceLayout(axis, _PRODUCT.value)) for axis in (1, 0))
_WHOLE_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))  # 16 bytes for each thread
# The loading warp brings three idle ones. At 168 registers for all twelve, the eight can take 240 each.
_REGISTERS = 168


class Buffers(NamedTuple):
    """Descriptors of the operands, or their places in shared memory."""

    left: Any
    right: Any
    left_scales: Any
    right_scales: Any


class GemmProblem(NamedTuple):
    """One grouped GEMM: a product of rows with weights, or the weights' gradients."""

    out: Any
    tiles: Any  # of a product, the address of its used rows
    experts: Any  # the expert of each tile of rows; for gradients, each expert's first row
    places: Any  # of each expert's weight, or of its total
    stride: Any  # from one row of the left scales to the next; for gradients, of those places
    scales: Any  # a product's only: the weights', as the base, index and stride of a `Stack`
    scale_places: Any
    scale_stride: Any


@gluon.constexpr_function
def blocks_across(width, gradient):
    """Of one tile. A gradient's registers also hold the columns' scales, which leaves no room for two."""
    return 1 if gradient or width % (2 * BLOCK) else 2


@gluon.constexpr_function
def _stages(blocks):
    """As many as fit in shared memory."""
    return 12 // (1 + blocks)


@gluon.jit
def _tile_count(problem, WIDTH: gl.constexpr, GRADIENT: gl.constexpr):
    ACROSS: gl.constexpr = WIDTH // (_BLOCK * blocks_across(WIDTH, GRADIENT))
    return problem.tiles if GRADIENT else gl.load(problem.tiles) // _BLOCK * ACROSS


@gluon.jit
def _place(tile, down, ACROSS: gl.constexpr):
    band_start = tile // (_BAND * ACROSS) * _BAND
    height, within = gl.minimum(down - band_start, _BAND), tile - band_start * ACROSS
    return band_start + within % height, within // height


@gluon.jit
def _locate(problem, tile, tiles, SIZE: gl.constexpr, WIDTH: gl.constexpr, GRADIENT: gl.constexpr):
    """A tile's expert, row and column, and its steps. SIZE is a product's depth or a gradient's height."""
    COLUMNS: gl.constexpr = _BLOCK * blocks_across(WIDTH, GRADIENT)
    ACROSS: gl.constexpr = WIDTH // COLUMNS
    if GRADIENT:
        expert = tile // (SIZE // _BLOCK * ACROSS)
        i, j = _place(tile % (SIZE // _BLOCK * ACROSS), SIZE // _BLOCK, ACROSS)
        first, last = (
            gl.load(problem.experts + expert) // _BLOCK,
            gl.load(problem.experts + expert + 1) // _BLOCK,
        )
    else:
        i, j = _place(tile, tiles // ACROSS, ACROSS)
        expert, first, last = gl.load(problem.experts + i), gl.to_tensor(0), gl.to_tensor(SIZE // _BLOCK)
    return expert, i * _BLOCK, j * COLUMNS, first, last


@gluon.jit
def _load(source, held, barriers, problem, SIZE: gl.constexpr, WIDTH: gl.constexpr, GRADIENT: gl.constexpr):
    BLOCKS: gl.constexpr = blocks_across(WIDTH, GRADIENT)
    STAGES: gl.constexpr = _stages(BLOCKS)
    tiles, done = _tile_count(problem, WIDTH, GRADIENT), 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        expert, row, column, first, last = _locate(problem, tile, tiles, SIZE, WIDTH, GRADIENT)
        if not GRADIENT:
            matrix = gl.load(problem.places + expert).to(gl.int32)
        for step in range(first, last):
            stage = done % STAGES
            mbarrier.wait(barriers.index(STAGES + stage), (done // STAGES + 1) & 1)
            loaded = barriers.index(stage)
            mbarrier.expect(loaded, _BLOCK * ((1 + BLOCKS) * _BLOCK + (8 if GRADIENT else 4)))
            if GRADIENT:
                left, right, depth = step * SIZE + row, step, gl.to_tensor(0)
                scales = left
                tma.async_copy_global_to_shared(
                    source.right_scales, [step * WIDTH + column], loaded, held.right_scales.index(stage)
                )
            else:
                left, right, depth = row, matrix, step * _BLOCK
                scales = step * problem.stride + row
            tma.async_copy_global_to_shared(
                source.left_scales, [scales], loaded, held.left_scales.index(stage)
            )
            for half in gl.static_range(2):
                corner = [left + half * _HALF, depth]
                tma.async_copy_global_to_shared(
                    source.left, corner, loaded, held.left.index(2 * stage + half)
                )
            for block in gl.static_range(BLOCKS):
                place = [right, column + block * _BLOCK, depth]
                tma.async_copy_global_to_shared(
                    source.right, place, loaded, held.right.index(BLOCKS * stage + block)
                )
            done += 1


@gluon.jit
def _start_product(left, right):
    zeros = gl.zeros([_HALF, _BLOCK], gl.float32, _PRODUCT)
    return hopper.warpgroup_mma(
        left, flipped(right.reshape([_BLOCK, _BLOCK])), zeros, use_acc=False, is_async=True
    )


@gluon.jit
def _block_at(corner, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    rows = gl.arange(0, _HALF, gl.SliceLayout(1, LAYOUT))
    return corner + rows[:, None] * WIDTH + gl.arange(0, _BLOCK, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _store(total, out, WIDTH: gl.constexpr):
    rounded = gl.convert_layout(total.to(out.dtype.element_ty), _WHOLE_LINES)
    gl.store(_block_at(out, WIDTH, _WHOLE_LINES), rounded)


@gluon.jit
def _multiply(
    held, barriers, problem, HALF: gl.constexpr, SIZE: gl.constexpr, WIDTH: gl.constexpr,
    GRADIENT: gl.constexpr, NEXT_COLUMNS: gl.constexpr, NEXT_STEP: gl.constexpr,
):  # fmt: skip
    """`total` is a tile's last block, and `before` the one to its left in a tile of two."""
    BLOCKS: gl.constexpr = blocks_across(WIDTH, GRADIENT)
    STAGES: gl.constexpr = _stages(BLOCKS)
    IN_FP32: gl.constexpr = problem.out.dtype.element_ty == gl.float32
    tiles, stage, phase, previous = _tile_count(problem, WIDTH, GRADIENT), 0, 0, -1
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        expert, row, column, first, last = _locate(problem, tile, tiles, SIZE, WIDTH, GRADIENT)
        corner = (row + HALF * _HALF).to(gl.int64) * WIDTH + column
        if GRADIENT:
            corner += gl.load(problem.places + expert) * problem.stride
        else:
            own = problem.scales + gl.load(problem.scale_places + expert) * problem.scale_stride
            own += column // _BLOCK * NEXT_COLUMNS
            upcoming = gl.load(own), gl.load(own + (BLOCKS - 1) * NEXT_COLUMNS)
        out = problem.out + gl.multiple_of(corner, 8)
        if GRADIENT and not IN_FP32:  # It arrives during the loop.
            so_far = gl.load(_block_at(out, WIDTH, _WHOLE_LINES))

        total = gl.zeros([_HALF, _BLOCK], gl.float32, _PRODUCT)
        before = total
        for step in range(first, last):
            if not GRADIENT:  # A step ahead, so that no product waits for them.
                of_weights, ahead = upcoming, own + gl.minimum(step + 1, last - 1) * NEXT_STEP
                upcoming = gl.load(ahead), gl.load(ahead + (BLOCKS - 1) * NEXT_COLUMNS)
            mbarrier.wait(barriers.index(stage), phase)
            # A read from shared memory would queue behind the product, so these come first.
            of_rows = at(held.left_scales, stage).slice(HALF * _HALF, _HALF).load(_ROWS)
            if GRADIENT:
                of_columns = at(held.right_scales, stage).load(_COLUMNS)
            started = _start_product(at(held.left, 2 * stage + HALF), at(held.right, BLOCKS * stage))
            # A stage is freed a step late, when its scales have been used. Any sooner needs a fence, or the
            # copy engine overwrites them while they are being read.
            gl.thread_barrier()
            mbarrier.arrive(barriers.index(STAGES + previous), pred=previous >= 0)
            product = hopper.warpgroup_mma_wait(0, [started])
            if BLOCKS == 2:
                before += product * (of_rows * of_weights[0])[:, None]
                # Neither waits. They keep the compiler and the assembler from holding both products at once.
                before = hopper.warpgroup_mma_wait(0, [before])
                mbarrier.wait(barriers.index(stage), phase)
                started = _start_product(at(held.left, 2 * stage + HALF), at(held.right, 2 * stage + 1))
                product = hopper.warpgroup_mma_wait(0, [started])
            if GRADIENT:
                total += product * (of_columns[None, :] * of_rows[:, None])
            else:
                total += product * (of_rows * of_weights[1])[:, None]
            previous, wraps = stage, stage == STAGES - 1
            stage, phase = gl.where(wraps, 0, stage + 1), phase ^ wraps

        if GRADIENT and IN_FP32:  # Each sum gets one addition, which nothing waits for.
            gl.atomic_add(_block_at(out, WIDTH, _PRODUCT), total, sem="relaxed")
        elif GRADIENT:
            _store(total + gl.convert_layout(so_far, _PRODUCT).to(gl.float32), out, WIDTH)
        else:
            if BLOCKS == 2:
                _store(before, out, WIDTH)
            _store(total, out + (BLOCKS - 1) * _BLOCK, WIDTH)


@gluon.jit(do_not_specialize=["stride", "scale_stride"])
def block_scaled_loop(
    left, right, left_scales, right_scales, out, tiles, experts, places, stride,
    scales, scale_places, scale_stride,
    SIZE: gl.constexpr, WIDTH: gl.constexpr, GRADIENT: gl.constexpr,
    NEXT_COLUMNS: gl.constexpr, NEXT_STEP: gl.constexpr,  # the strides of a weight's scales
):  # fmt: skip
    BLOCKS: gl.constexpr = blocks_across(WIDTH, GRADIENT)
    STAGES: gl.constexpr = _stages(BLOCKS)
    source, problem = (
        Buffers(left, right, left_scales, right_scales),
        GemmProblem(out, tiles, experts, places, stride, scales, scale_places, scale_stride),
    )
    held = Buffers(
        allocate(left, 2 * STAGES), allocate(right, BLOCKS * STAGES),
        allocate(left_scales, STAGES), allocate(right_scales, STAGES),
    )  # fmt: skip
    # For each stage one that says it is loaded, then one that says both halves are done with it.
    barriers = gl.allocate_shared_memory(gl.int64, [2 * STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=1)
        mbarrier.init(barriers.index(STAGES + stage), count=2)
    hopper.fence_async_shared()
    upper: gl.constexpr = 0
    lower: gl.constexpr = 1
    gl.warp_specialize(
        [
            (_multiply, (held, barriers, problem, upper, SIZE, WIDTH, GRADIENT, NEXT_COLUMNS, NEXT_STEP)),
            (_multiply, (held, barriers, problem, lower, SIZE, WIDTH, GRADIENT, NEXT_COLUMNS, NEXT_STEP)),
            (_load, (source, held, barriers, problem, SIZE, WIDTH, GRADIENT)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def launch(programs: int, operands: Buffers, problem: GemmProblem, *constants: Any) -> None:
    """The left operand is a matrix, and the right one Triton's descriptor of many. Their scales are flat."""
    of_left, of_right = (gl.NVMMASharedLayout(128, 8, rank=rank) for rank in (2, 3))
    right, of_scales = operands.right, gl.NVMMASharedLayout(0, 32, rank=1)
    block_scaled_loop[(programs,)](
        TensorDescriptor.from_tensor(operands.left, [BLOCK // 2, BLOCK], of_left),
        TensorDescriptor(right.base, right.shape, right.strides, right.block_shape, of_right),
        *(TensorDescriptor.from_tensor(scales, [BLOCK], of_scales) for scales in operands[2:]),
        *problem, *constants, num_warps=4, maxnreg=_REGISTERS,
    )  # fmt: skip
