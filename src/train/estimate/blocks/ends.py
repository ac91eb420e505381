"""The costs of what is in no layer: the embedding, the head, and the joint that starts a depth of MTP."""

from collections.abc import Iterator

from train.estimate.blocks import base
from train.estimate.blocks.base import BlockCosts, Op, Saved, Tensor, Traffic
from train.estimate.rates import Rates
from train.estimate.shards import ModelPart, RankShape
from train.estimate.state import gradient_bytes
from train.traits.kernels import Kernel

_JOINT_PASSES, _JOINT_LAUNCHES = 25, 40  # Over the hidden states, by three norms, a roll and a concatenation.
_EMBEDDING_PASSES, _EMBEDDING_LAUNCHES = 10, 30  # By the look-up, its mask, a transposition and the sum.
_LOGIT_PASSES, _LOGIT_PASSES_IN_PLACE = 12, 3  # By the loss, in FP32 steps or in one kernel.
_FINAL_NORM_PASSES, _HEAD_LAUNCHES = 5, 40


def _joint_saved(s: RankShape, part: ModelPart) -> Saved:
    hidden = s.own_tokens * s.m.hidden_size
    tensors = [Tensor(3 * hidden, s.value_bytes), Tensor(2 * hidden, s.input_bytes(part.quantized))]
    return Saved(tensors, 2 * base.gathered(s))


def _joint(s: RankShape, rates: Rates, part: ModelPart) -> Iterator[Op]:
    yield from (base.linear(s, rates, matrix) for matrix in s.weights(part).matrices)
    yield Op(0, _JOINT_PASSES * s.hidden_bytes, _JOINT_LAUNCHES)


def _embedding(s: RankShape, rates: Rates, part: ModelPart) -> Iterator[Op]:
    dense = not s.m.gradient_accumulation_fusion
    gradient = dense * s.weights(part).matrices[0].size * 2 * (s.value_bytes + gradient_bytes(s))
    yield Op(0, _EMBEDDING_PASSES * s.hidden_bytes * s.tp + gradient, _EMBEDDING_LAUNCHES)


def _head(s: RankShape, rates: Rates, part: ModelPart) -> Iterator[Op]:
    (matrix,) = s.weights(part).matrices
    yield base.linear(s, rates, matrix)
    in_place = Kernel.HEAD in s.kernels or (
        s.m.cross_entropy_loss_fusion and s.m.cross_entropy_fusion_impl == "te"
    )
    logits = matrix.tokens * matrix.outputs * s.value_bytes
    passes = _LOGIT_PASSES_IN_PLACE if in_place else _LOGIT_PASSES
    moved = logits * passes + _FINAL_NORM_PASSES * s.hidden_bytes
    yield Op(0, moved, _HEAD_LAUNCHES, ours=Kernel.HEAD in s.kernels)


def _nothing(s: RankShape, part: ModelPart) -> Saved:
    """`activations.logits` counts what the head keeps."""
    return Saved([], 0)


def _traffic(s: RankShape, rates: Rates, part: ModelPart, math: float) -> Traffic:
    return Traffic(base.tensor_parallel(s, rates, part, math))


COSTS = {
    "joint": BlockCosts(_joint_saved, _joint, _traffic),
    "embedding": BlockCosts(_nothing, _embedding, _traffic),
    "head": BlockCosts(_nothing, _head, _traffic),
}
