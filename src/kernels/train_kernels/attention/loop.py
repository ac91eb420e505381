# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The main loop of causal attention's backward pass, in Gluon, for Hopper.

A program keeps 128 keys and values, and walks over the queries that see them, 64 at a time. It sums the
keys' and values' gradients in registers, and adds the queries' to global memory. The division of work is
FlashAttention-3's (Shah et al., 2024). A program walks all query heads of a group, so no pass has to sum
over them afterwards. Under document masking, the walk ends with the last key's document.

One warp loads, and eight multiply. They start a product before each stretch of work that does not depend
on it. The order matters: a read from shared memory queues behind the products that have started.
Blocks are powers of two, so a head of 192 channels is a `body` of 128 and a `tail` of 64.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from train_kernels.attention.blocks import (
    SUM_WIDTH,
    add_to_global,
    allocate,
    as_operand,
    at,
    flipped,
    in_thread_order,
    multiply_pairs,
    product_layout,
    round_pairs,
    start_product,
    store_to_global,
    zeros,
)

QUERIES, KEYS, BODY, TAIL = gl.constexpr(64), gl.constexpr(128), gl.constexpr(128), gl.constexpr(64)
LOG2_E = gl.constexpr(1.4426950408889634)
_STAGES = gl.constexpr(2)
_KEYS_LOADED = gl.constexpr(2 * _STAGES.value)


class Heads(NamedTuple):
    """Descriptors of one tensor, or its buffers in shared memory."""

    body: Any
    tail: Any


class BackwardTensors(NamedTuple):
    """The tensors that the backward loop reads and writes."""

    query: Heads
    key: Heads
    value: Any
    grad_out: Any
    statistics: Any  # for each block of queries: base-2 log-sum-exps, then the sums of out * grad_out
    query_sums: Heads  # the queries' gradient in FP32, block by block, in thread order


class _Walk(NamedTuple):
    steps: Any
    first_block: Any
    first_head: Any
    blocks: Any
    backwards: Any  # from the last query to the diagonal


@gluon.jit
def _position(walk, step):
    return gl.where(walk.backwards, walk.steps - 1 - step, step)


@gluon.jit
def _load_heads(source, row, head, barrier, buffers, index, WIDTH: gl.constexpr):
    tma.async_copy_global_to_shared(source.body, [row, head * WIDTH], barrier, buffers.body.index(index))
    if WIDTH > BODY:
        corner = [row, head * WIDTH + BODY]
        tma.async_copy_global_to_shared(source.tail, corner, barrier, buffers.tail.index(index))


@gluon.jit
def _load_queries(source, held, barriers, walk, GROUP: gl.constexpr, WIDTH: gl.constexpr):
    for step in range(walk.steps):
        stage, position = step % _STAGES, _position(walk, step)
        block, head = walk.first_block + position // GROUP, walk.first_head + position % GROUP
        mbarrier.wait(barriers.index(_STAGES + stage), (step // _STAGES + 1) & 1)
        loaded, row = barriers.index(stage), block * QUERIES
        mbarrier.expect(loaded, QUERIES * (2 * (WIDTH + BODY) + 8))
        _load_heads(source.query, row, head, loaded, held.query, stage, WIDTH)
        tma.async_copy_global_to_shared(
            source.grad_out, [row, head * BODY], loaded, held.grad_out.index(stage)
        )
        first = (head * walk.blocks + block) * 2 * QUERIES
        tma.async_copy_global_to_shared(source.statistics, [first], loaded, held.statistics.index(stage))


@gluon.jit
def _release(barriers, step):
    """Let the loading warp refill the buffers of a step, once every warp is done with them."""
    gl.thread_barrier()
    mbarrier.arrive(barriers.index(_STAGES + gl.maximum(step, 0) % _STAGES), pred=step >= 0)


@gluon.jit
def _statistic(held, stage, WHICH: gl.constexpr):
    row = at(held.statistics, stage).slice(WHICH * QUERIES, QUERIES)
    return row.load(gl.SliceLayout(0, product_layout(KEYS, QUERIES)))[None, :]


@gluon.jit
def _probabilities(scores, log_sums, scale, first_query, ends, MASKED: gl.constexpr):
    """Queries count from the first key, and so do the `ends` of the keys' documents."""
    probabilities = gl.exp2(scores * scale - log_sums)
    if MASKED:
        key = gl.arange(0, KEYS, gl.SliceLayout(1, scores.type.layout))[:, None]
        query = first_query + gl.arange(0, QUERIES, gl.SliceLayout(0, scores.type.layout))[None, :]
        visible = key <= query if ends is None else (key <= query) & (query < ends[:, None])
        probabilities = gl.where(visible, probabilities, 0.0)
    return probabilities


@gluon.jit
def _step(
    step, totals, source, held, grad_scores, barriers, walk, scale, ends,
    MASKED: gl.constexpr, GROUP: gl.constexpr, WIDTH: gl.constexpr,
):  # fmt: skip
    """Blocks of scores are [keys, queries].

    With a tail, the registers cannot hold the scores and their gradient at once. The exponentials then
    overlap the keys' product of the step before, which has been held back for that.
    """
    TAILED: gl.constexpr = WIDTH > BODY
    grad_keys, grad_tail, grad_values = totals
    stage, before = step % _STAGES, gl.maximum(step - 1, 0) % _STAGES
    if ends is not None:  # Read anew in each step, since no register is free to keep them.
        key = gl.arange(0, KEYS, gl.SliceLayout(1, product_layout(KEYS, QUERIES)))
        ends = gl.load(ends + key) - walk.first_block * QUERIES
    mbarrier.wait(barriers.index(stage), step // _STAGES & 1)

    scores = start_product(at(held.key.body), flipped(at(held.query.body, stage)))
    if TAILED:
        scores = start_product(at(held.key.tail), flipped(at(held.query.tail, stage)), scores)
        grad_keys = start_product(at(grad_scores), at(held.query.body, before), grad_keys)
    else:
        upstream = start_product(at(held.value), flipped(at(held.grad_out, stage)))
        _release(barriers, step - 1)
    log_sums = _statistic(held, stage, 0)
    scores = warpgroup_mma_wait(1, [scores])
    position = _position(walk, step)
    probabilities = _probabilities(scores, log_sums, scale, position // GROUP * QUERIES, ends, MASKED)

    rounded = round_pairs(probabilities)
    if TAILED:
        upstream = start_product(at(held.value), flipped(at(held.grad_out, stage)))
        grad_keys = warpgroup_mma_wait(1, [grad_keys])
        _release(barriers, step - 1)
    means = _statistic(held, stage, 1)
    centered = warpgroup_mma_wait(0, [upstream]) - means
    gradient = multiply_pairs(rounded, centered) if TAILED else round_pairs(probabilities * centered)

    operand = as_operand(rounded)
    grad_values = start_product(operand, at(held.grad_out, stage), grad_values)
    at(grad_scores).store(gradient)
    hopper.fence_async_shared()
    tma.store_wait(0)  # The step before has left the buffer of the queries' gradient.
    gl.thread_barrier()

    grad_queries = start_product(flipped(at(grad_scores)), at(held.key.body))
    if TAILED:
        grad_values, operand = warpgroup_mma_wait(1, [grad_values, operand])
        queries_tail = start_product(flipped(at(grad_scores)), at(held.key.tail))
        grad_tail = start_product(at(grad_scores), at(held.query.tail, stage), grad_tail)
        at(held.query_sums.body).store(in_thread_order(warpgroup_mma_wait(2, [grad_queries])))
        at(held.query_sums.tail).store(in_thread_order(warpgroup_mma_wait(1, [queries_tail])))
    else:
        grad_keys = start_product(as_operand(gradient), at(held.query.body, stage), grad_keys)
        grad_queries, grad_values, operand = warpgroup_mma_wait(1, [grad_queries, grad_values, operand])
        at(held.query_sums.body).store(in_thread_order(grad_queries))
    hopper.fence_async_shared()

    block = (walk.first_head + position % GROUP) * walk.blocks + walk.first_block + position // GROUP
    row = block * (QUERIES * WIDTH // SUM_WIDTH)
    add_to_global(source.query_sums.body, row, held.query_sums.body.index(0))
    if TAILED:
        add_to_global(
            source.query_sums.tail, row + QUERIES * BODY // SUM_WIDTH, held.query_sums.tail.index(0)
        )
        grad_tail = warpgroup_mma_wait(0, [grad_tail])
    else:
        grad_keys = warpgroup_mma_wait(0, [grad_keys])
    return grad_keys, grad_tail, grad_values


@gluon.jit
def _multiply(
    source, held, grad_scores, barriers, walk, scale, ends, key_results, value_results,
    GROUP: gl.constexpr, WIDTH: gl.constexpr,
):  # fmt: skip
    if WIDTH > BODY:  # The first step has no product of an earlier one to add.
        grad_scores.index(0).store(zeros(KEYS, QUERIES).to(gl.bfloat16))
        hopper.fence_async_shared()
        gl.thread_barrier()
    mbarrier.wait(barriers.index(_KEYS_LOADED), 0)
    totals = zeros(KEYS, BODY), zeros(KEYS, TAIL), zeros(KEYS, BODY)
    diagonal, base_2 = gl.minimum(KEYS // QUERIES * GROUP, walk.steps), scale * LOG2_E
    plain = walk.steps
    if ends is not None:  # Up to the end of the first key's document, every query sees every key.
        plain = gl.maximum((gl.load(ends) // QUERIES - walk.first_block) * GROUP, diagonal)
    shared = source, held, grad_scores, barriers, walk, base_2
    first = gl.where(walk.backwards, walk.steps - plain, diagonal)
    last = gl.where(walk.backwards, walk.steps - diagonal, plain)
    for step in range(first):
        totals = _step(step, totals, *shared, ends, True, GROUP, WIDTH)
    for step in range(first, last):
        totals = _step(step, totals, *shared, None, False, GROUP, WIDTH)
    for step in range(last, walk.steps):
        totals = _step(step, totals, *shared, ends, True, GROUP, WIDTH)
    grad_keys, grad_tail, grad_values = totals
    if WIDTH > BODY:
        queries = at(held.query.body, (walk.steps - 1) % _STAGES)
        grad_keys = hopper.warpgroup_mma(at(grad_scores), queries, grad_keys)

    # The results leave through the buffers of the keys and values.
    row, head = walk.first_block * QUERIES, walk.first_head // GROUP
    gl.thread_barrier()
    store_to_global(value_results, row, head * BODY, at(held.value), grad_values)
    store_to_global(key_results.body, row, head * WIDTH, at(held.key.body), grad_keys * scale)
    if WIDTH > BODY:
        store_to_global(key_results.tail, row, head * WIDTH + BODY, at(held.key.tail), grad_tail * scale)
    tma.store_wait(0)


@gluon.jit
def _allocate_heads(heads, COUNT: gl.constexpr, WIDTH: gl.constexpr):
    body = allocate(heads.body, COUNT)
    return Heads(body, allocate(heads.tail, COUNT) if WIDTH > BODY else body)


@gluon.jit(do_not_specialize=["blocks", "groups", "groups_in_row", "shares", "band", "wave"])
def attention_backward_loop(
    queries, queries_tail, keys, keys_tail, values, grad_out, statistics, query_sums, query_sums_tail,
    key_results, key_results_tail, value_results, ends, scale, blocks, groups, groups_in_row, shares, band,
    wave, GROUP: gl.constexpr, WIDTH: gl.constexpr,
):  # fmt: skip
    """`groups` of `GROUP` query heads each, of which `shares` neighbours read the same keys.

    Programs should meet the same queries at the same time, or those have left the L2 cache. The first `wave`
    start together, so they walk backwards from the last query. The later ones tend to end together.
    """
    # Within a band of groups, the longest walks start first.
    per_band = band * gl.cdiv(blocks, KEYS // QUERIES)
    first_group, within = gl.program_id(0) // per_band * band, gl.program_id(0) % per_band
    across = gl.minimum(band, groups - first_group)
    group, first_block = first_group + within % across, within // across * (KEYS // QUERIES)
    end_block = blocks
    if ends is not None:
        ends += group // groups_in_row * gl.cdiv(blocks, KEYS // QUERIES) * KEYS + first_block * QUERIES
        end_block = gl.cdiv(gl.load(ends + KEYS - 1), QUERIES)
    walk = _Walk(
        (end_block - first_block) * GROUP, first_block, group * GROUP, blocks, gl.program_id(0) < wave
    )

    source = BackwardTensors(
        Heads(queries, queries_tail), Heads(keys, keys_tail), values, grad_out, statistics,
        Heads(query_sums, query_sums_tail),
    )  # fmt: skip
    held = BackwardTensors(
        _allocate_heads(source.query, _STAGES, WIDTH), _allocate_heads(source.key, 1, WIDTH),
        allocate(values, 1), allocate(grad_out, _STAGES), allocate(statistics, _STAGES),
        _allocate_heads(source.query_sums, 1, WIDTH),
    )  # fmt: skip
    grad_scores = gl.allocate_shared_memory(gl.bfloat16, [1, KEYS, QUERIES], keys.layout)
    # For each stage one that says it is loaded, then one that says it is free, and last one for the keys.
    barriers = gl.allocate_shared_memory(gl.int64, [_KEYS_LOADED + 1, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(_KEYS_LOADED + 1):
        mbarrier.init(barriers.index(index), count=1)
    hopper.fence_async_shared()

    loaded, row, head = barriers.index(_KEYS_LOADED), first_block * QUERIES, group // shares
    mbarrier.expect(loaded, KEYS * 2 * (WIDTH + BODY))
    _load_heads(source.key, row, head, loaded, held.key, 0, WIDTH)
    tma.async_copy_global_to_shared(values, [row, head * BODY], loaded, held.value.index(0))
    results = Heads(key_results, key_results_tail)
    gl.warp_specialize(
        [
            (
                _multiply,
                (
                    source,
                    held,
                    grad_scores,
                    barriers,
                    walk,
                    scale,
                    ends,
                    results,
                    value_results,
                    GROUP,
                    WIDTH,
                ),
            ),
            (_load_queries, (source, held, barriers, walk, GROUP, WIDTH)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )
