"""The record of a block's costs, and the costs that several blocks share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from train.estimate.flops import peak
from train.estimate.rates import Rates
from train.estimate.shards import Matrix, ModelPart, RankShape
from train.estimate.state import gradient_bytes
from train.traits.kernels import Kernel

EXPERT_TILE = 128  # Our experts reserve one spare tile of rows each: `train_kernels.layout.TILE`.
_GEMM_LAUNCHES, _CAST_LAUNCHES = 6.0, 4  # Three GEMMs with their set-up; the quantizing of their inputs.
_EXPERT_LAUNCHES = 3  # Where experts are not grouped, each has its own three GEMMs.
_FROM_NATIVE_CODE, _FROM_PYTHON = 0.5, 2  # What a launch costs in a loop over experts, against a usual one.
_FSDP_HOOKS = 3  # It also attaches and releases each weight, in both passes.
_NORM_PASSES, _NORM_LAUNCHES = 5, 4  # Input and output forward; the input and two gradients backward.
_RESIDUAL_PASSES, _RESIDUAL_LAUNCHES = 6, 3  # A sum of two tensors in each direction.
_ACTIVATION_LAUNCHES = 3


class Tensor(NamedTuple):
    """An activation that is kept for the backward pass."""

    values: float
    value_bytes: float
    recomputed_by: tuple[str, ...] = ()  # Names in `recompute_modules`.
    offloaded_by: tuple[str, ...] = ()  # Names in `offload_modules`.


class Saved(NamedTuple):
    """What a forward pass keeps for its backward pass."""

    tensors: list[Tensor]
    working: float  # The most bytes of gradients and temporaries that live beside them.


class Op(NamedTuple):
    """A few kernels that belong together, forward and backward."""

    math: float = 0  # Seconds.
    moved: float = 0  # Bytes.
    launches: float = 0
    recomputed_by: tuple[str, ...] = ()
    scope: str = ""  # The name in `graphs.modules` that captures it, where that is not its block's.
    ours: bool = False  # Whether our kernels move the bytes.


class Traffic(NamedTuple):
    """Seconds of collectives in a micro-batch. All but `expert` are what the block's GEMMs do not hide."""

    tensor: float = 0
    context: float = 0
    expert: float = 0


@dataclass(frozen=True)
class BlockCosts:
    """What one micro-batch costs a rank in a block."""

    saved: Callable[[RankShape, ModelPart], Saved]
    ops: Callable[[RankShape, Rates, ModelPart], Iterator[Op]]
    traffic: Callable[[RankShape, Rates, ModelPart, float], Traffic]  # It is given the seconds of the GEMMs.


def normed_input(
    s: RankShape, part: ModelPart, *recomputed_by: str, offloaded_by: tuple[str, ...] = ()
) -> list[Tensor]:
    """A norm that is fused with the linear layer after it keeps its input and its output."""
    hidden = s.own_tokens * s.m.hidden_size
    return [
        Tensor(hidden, s.value_bytes, (), offloaded_by),
        Tensor(hidden, s.input_bytes(part.quantized), recomputed_by, offloaded_by),
    ]


def gathered(s: RankShape) -> float:
    """With sequence parallelism, the backward pass holds whole sequences of an input and of a gradient."""
    return 2 * s.hidden_bytes * s.tp if s.m.sequence_parallel else s.hidden_bytes


def feed_forward(s: RankShape, part: ModelPart, width: int, *recomputed_by: str) -> Saved:
    """A dense MLP or a shared expert, from its first layer's output on."""
    m, inner = s.m, s.tokens * width / s.tp
    first = inner * (2 if m.gated_linear_unit else 1)
    ours = Kernel.MLP in s.kernels
    in_steps = m.gated_linear_unit and not (ours or m.bias_activation_fusion or m.use_te_activation_func)
    tensors = [Tensor(first + inner * in_steps, s.value_bytes, recomputed_by)]
    if part.quantized or not ours:
        tensors.append(Tensor(inner, s.input_bytes(part.quantized), recomputed_by))
    gradients = first + inner * (ours or part.quantized)
    return Saved(tensors, gradients * s.value_bytes + gathered(s))


def linear(s: RankShape, rates: Rates, matrix: Matrix, *recomputed_by: str) -> Op:
    """The forward GEMM and the two backward ones, and the quantizing of their inputs."""
    m, size, narrow = s.m, s.value_bytes, s.input_bytes(matrix.quantized)
    ceiling = peak(s.job) if matrix.quantized or size == 4 else None
    rows = matrix.tokens + matrix.routed * matrix.copies * EXPERT_TILE / 2  # Each expert's last tile.
    block_scaled = matrix.quantized and s.precision.scaling != "tensor"
    flops = 6 * rows * matrix.outputs * matrix.inputs
    math = rates.multiply(flops, ceiling.dtype if ceiling else "bf16", block_scaled)
    values = matrix.tokens * (matrix.inputs + matrix.outputs)
    accumulating = 2 * gradient_bytes(s) + 2 * size * (not m.gradient_accumulation_fusion)
    moved = values * (2 * narrow + size) + matrix.size * (2 * narrow + accumulating)

    grouped = Kernel.EXPERTS in s.kernels or m.use_transformer_engine_op_fuser or m.moe_use_grouped_tensor
    launches, for_each_expert = _GEMM_LAUNCHES, _EXPERT_LAUNCHES
    if matrix.quantized:
        scans_first = s.precision.finds_amax_first
        in_epilogue = matrix.routed and m.use_transformer_engine_op_fuser
        moved += values * (size * (1 + scans_first) + 2 * narrow) / (1 + in_epilogue)
        launches += _CAST_LAUNCHES
        for_each_expert += _CAST_LAUNCHES * (2 if scans_first else 1)
    if matrix.routed and not grouped:
        launches += (
            matrix.copies * for_each_expert * (_FROM_NATIVE_CODE if m.moe_grouped_gemm else _FROM_PYTHON)
        )
    launches += matrix.copies * (_FSDP_HOOKS if m.use_megatron_fsdp else 1)  # Python sees each gradient.
    return Op(math, moved, launches, recomputed_by)


def norm_and_residual(s: RankShape) -> Iterator[Op]:
    yield Op(0, _NORM_PASSES * s.hidden_bytes, _NORM_LAUNCHES, ("layernorm",))
    yield Op(0, _RESIDUAL_PASSES * s.hidden_bytes, _RESIDUAL_LAUNCHES)


def activation(s: RankShape, inner: float, *recomputed_by: str) -> Op:
    """It reads its input in both passes and writes a gradient, and writes its output and reads a gradient."""
    first = inner * (2 if s.m.gated_linear_unit else 1)
    return Op(0, (3 * first + 2 * inner) * s.value_bytes, _ACTIVATION_LAUNCHES, recomputed_by)


def tensor_parallel(
    s: RankShape, rates: Rates, part: ModelPart, math: float, overlapped: bool = False
) -> float:
    """Two collectives forward and three backward, of which two run beside a GEMM in any case."""
    if s.tp == 1:
        return 0
    values = s.tokens * s.m.hidden_size
    scatter = rates.gather(values * s.value_bytes, s.tp, 1)
    gather = (
        rates.gather(values * s.input_bytes(part.quantized), s.tp, 1) if s.m.sequence_parallel else scatter
    )
    waited_for, beside = 2 * gather + scatter, gather * s.m.sequence_parallel + scatter
    if overlapped:
        return rates.exposed(waited_for + beside, math)
    return waited_for + rates.exposed(beside, math / 2)


def around_a_scan(s: RankShape, rates: Rates, part: ModelPart, math: float) -> Traffic:
    """Under context parallelism, sequences are exchanged for heads before a scan, and back after it."""
    size = sum(min(each.outputs, 4 * each.inputs) for each in s.weights(part).matrices) * s.tokens
    context = 2 * rates.gather(size * s.value_bytes, s.cp, s.tp) if s.cp > 1 else 0
    return Traffic(tensor_parallel(s, rates, part, math), context)
