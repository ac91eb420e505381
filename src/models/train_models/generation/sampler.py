"""Complete many prompts on all copies of a model. A slot that falls free takes the next prompt."""

from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel

from train_models.generation.batch import Batch, Completion, Options, round_up

_STEPS_PER_LOOK = 16  # The host waits for the device this rarely, to see which sequences have ended.
_FREE_SHARE = 8  # Reading prompts halts all answers, so it waits until one slot in this many is free.


@torch.no_grad()
def generate(
    chunks: Sequence[GPTModel], completions: Sequence[Completion], options: Options, needed: int | None = None
) -> list[Completion]:
    """Continue the completions, in order, until the first `needed` have finished (all, by default).

    Every rank passes the same arguments and gets the same result. The chunks must be in evaluation mode.
    """
    # A context-parallel rank has all the weights, so here it is one more copy.
    copies = parallel_state.get_data_parallel_group(with_context_parallel=True)
    unfinished = [index for index, completion in enumerate(completions) if not completion.finished]
    mine = {index: completions[index] for index in unfinished[copies.rank() :: copies.size()]}
    length = max((len(each.prompt) + each.max_new_tokens for each in mine.values()), default=1)
    size = max(min(options.batch_size, len(mine)), 1)
    for chunk in chunks:
        chunk.set_is_first_microbatch()  # The weights have changed, so their quantized copies are stale.
    batch = Batch(chunks, size, length, options)
    with batch.decoder.attending():
        _write(batch, size, mine, len(completions) if needed is None else needed, options.token_multiple)

    shares = [mine] * copies.size()
    if copies.size() > 1:
        dist.all_gather_object(shares, mine, copies)
    written = {index: completion for share in shares for index, completion in share.items()}
    return [written.get(index, completion) for index, completion in enumerate(completions)]


def _write(batch: Batch, size: int, completions: dict[int, Completion], needed: int, multiple: int) -> None:
    """Updates `completions`. Ranks agree on each pass's size, which those that share experts depend on."""
    waiting, held = deque(completions), dict[int, int]()
    to_go: dict[int, int] = {}

    def release(slots: list[int]) -> None:
        for slot, completion in batch.take({slot: completions[held[slot]] for slot in slots}).items():
            completions[held.pop(slot)] = completion

    while batch.most([any(index < needed for index in (*held.values(), *waiting))])[0]:
        free = [slot for slot in range(size) if slot not in held]
        arrivals = free[: len(waiting)] if len(free) * _FREE_SHARE >= size else []
        for slot in arrivals:
            held[slot] = waiting.popleft()
            to_go[slot] = completions[held[slot]].max_new_tokens - len(completions[held[slot]].answer)
        batch.admit({slot: completions[held[slot]] for slot in arrivals})

        # Powers of two keep the graphs few.
        lanes = min(1 << max(len(held) - 1, 0).bit_length(), size)
        lanes, steps = batch.most([lanes, max((to_go[slot] for slot in held), default=0)])
        steps = min(steps, _STEPS_PER_LOOK)
        batch.advance(list(held), round_up(lanes, multiple), steps)
        to_go = {slot: to_go[slot] - steps for slot in held}
        finished = batch.finished()
        release([slot for slot in held if finished[slot]])
    release(list(held))
