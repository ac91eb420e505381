"""Mamba-2's selective scan (Dao and Gu, 2024) in plain PyTorch, for machines without mamba-ssm.

Shapes: x [batch, length, heads, channels], dt [batch, length, heads], A [heads], and B and C
[batch, length, groups, states]. The heads of a group share its B and C.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def recurrent_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """The definition, one token at a time."""
    B, C = (shared.repeat_interleave(len(A) // B.shape[2], dim=2) for shared in (B, C))
    state = x.new_zeros(())
    outputs = []
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        state = state * (step * A[:, None, None]).exp() + step * x[:, t, :, :, None] * B[:, t, :, None, :]
        outputs.append((state * C[:, t, :, None, :]).sum(-1))
    return torch.stack(outputs, dim=1)


def _decay(exponent: Tensor) -> Tensor:
    """The floor is far below rounding, and avoids subnormal numbers, which are very slow on a CPU."""
    return exponent.clamp(-40, 0).exp()


def _decay_between(elapsed: Tensor) -> Tensor:
    """[..., to, from]: what is left at one position of a value that entered at another."""
    return _decay(elapsed.unsqueeze(-1) - elapsed.unsqueeze(-2)).tril()


def chunked_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int) -> Tensor:
    """The same function as matrix products: attention inside each chunk, and a state carried across."""
    length, groups = x.shape[1], B.shape[2]

    def by_chunk(tensor: Tensor) -> Tensor:
        """To [batch, chunks, groups, heads of a group, position, features]."""
        padded = F.pad(tensor, (0, 0, 0, 0, 0, -length % chunk_size))
        return padded.unflatten(2, (groups, -1)).unflatten(1, (-1, chunk_size)).movedim(2, 4)

    inputs, B, C = by_chunk(x * dt.unsqueeze(-1)), by_chunk(B), by_chunk(C)
    elapsed = by_chunk((dt * A).unsqueeze(-1)).cumsum(-2)
    whole_chunk = elapsed[..., -1:, :]
    within = (C @ B.mT * _decay_between(elapsed.squeeze(-1))) @ inputs

    additions = B.mT @ (inputs * _decay(whole_chunk - elapsed))
    states = [torch.zeros_like(additions[:, 0])]
    for decay, addition in zip(_decay(whole_chunk).unbind(1)[:-1], additions.unbind(1), strict=False):
        states.append(decay * states[-1] + addition)
    carried = _decay(elapsed) * (C @ torch.stack(states, dim=1))

    return (within + carried).movedim(4, 2).flatten(3, 4).flatten(1, 2)[:, :length]
