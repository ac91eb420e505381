"""The routed experts of a layer, from tokens to tokens, with no read from the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from train_kernels import block_gemm, blockwise, fp8, main_grad, packing
from train_kernels.activation import Routing
from train_kernels.activation_gemm import project_and_activate, project_back
from train_kernels.block_activation import activate_to_blocks
from train_kernels.blockwise import Operands
from train_kernels.grouped_gemm import Gathered, add_weight_gradients, multiply
from train_kernels.launch import Stack
from train_kernels.layout import ExpertLayout
from train_kernels.permute import permute, unpermute

Defer = Callable[[Callable[[], None]], None]


class Fp8Weights(NamedTuple):
    """One linear layer of all local experts. Each has one scale, or a matrix of them for its blocks."""

    data: Stack
    transposed: Stack
    scales: Stack
    transposed_scales: Stack
    # Under delayed scaling, these are raised to the largest magnitudes of its input and its gradient.
    input_amax: Tensor | None = None
    gradient_amax: Tensor | None = None


@dataclass(frozen=True)
class Fp8:
    """What the experts need to run in FP8."""

    up: Fp8Weights
    down: Fp8Weights
    gradient_dtype: torch.dtype


def run_experts(
    tokens: Tensor,
    probs: Tensor,
    layout: ExpertLayout,
    up: Sequence[Tensor],
    down: Sequence[Tensor],
    *,
    gated: bool,
    quantized: Fp8 | None = None,
    defer: Defer | None = None,
    shares_gpu: bool = False,
    gather: bool = False,
) -> Tensor:
    """For each token, the sum over its routes of `prob * down(activation(up(token)))`.

    `probs` is [tokens, layout.slots]. A gated `up` weight holds the gate's rows first. With `defer`, the
    backward pass hands it the work on the main gradients, to be done later. `shares_gpu` says that
    collectives run beside the GEMMs. With `gather`, those in BF16 read their rows from `tokens`, which the
    backward pass then needs too.
    """
    call = _Call(layout, up, down, gated, quantized, defer, shares_gpu, gather)
    function = _Experts if quantized is None else _Fp8Experts
    return function.apply(tokens.contiguous(), probs.contiguous(), call, *up, *down)


@dataclass(frozen=True)
class _Call:
    """What both passes of one call share, and the steps that they are made of."""

    layout: ExpertLayout
    up: Sequence[Tensor]
    down: Sequence[Tensor]
    gated: bool
    quantized: Fp8 | None
    defer: Defer | None
    shares_gpu: bool
    gather: bool

    @property
    def in_blocks(self) -> bool:
        return self.quantized is not None and self.quantized.up.scales.base.dim() == 2

    def rows_of(self, tokens: Tensor) -> Tensor:
        """Or the tokens themselves, for GEMMs that gather."""
        return tokens if self.gather or self.layout.row_route is None else permute(tokens, self.layout)

    def tokens_of(self, rows: Tensor) -> Tensor:
        return rows if self.layout.route_row is None else unpermute(rows, self.layout.route_row)

    def multiply(self, rows: Tensor, weights: Stack, *, transpose: bool) -> Tensor:
        return multiply(
            rows, weights, self.layout, rows.dtype, transpose=transpose, shares_gpu=self.shares_gpu
        )

    def multiply_fp8(self, rows: Operands, weights: Stack, scales: Stack, dtype: torch.dtype) -> Tensor:
        both = rows.scales, scales
        if self.in_blocks:
            return block_gemm.multiply(
                rows.data, weights, self.layout, dtype, scales=both, shares_gpu=self.shares_gpu
            )
        return multiply(
            rows.data, weights, self.layout, dtype, transpose=True, scales=both, shares_gpu=self.shares_gpu
        )

    def activate_fp8(self, rows: Operands, probs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Operands]:
        """The first layer's output in `dtype`, and the second layer's input."""
        assert self.quantized is not None
        up, routing, narrow = self.quantized.up, Routing(self.layout, probs), rows.data.dtype
        if self.in_blocks:
            hidden = self.multiply_fp8(rows, up.data, up.scales, dtype)
            return hidden, activate_to_blocks(hidden, self.gated, narrow, routing)[0]
        hidden, activated = project_and_activate(
            rows.data, up.data, routing, dtype,
            gated=self.gated, scales=(rows.scales, up.scales), shares_gpu=self.shares_gpu,
        )  # fmt: skip
        return hidden, self.quantize(*activated, narrow, self.quantized.down.input_amax)

    def activate_fp8_backward(
        self, outer: Operands, hidden: Tensor, probs: Tensor
    ) -> tuple[Operands, Tensor | None]:
        """From the gradient of the second layer's output, those of `hidden` and of `probs`."""
        assert self.quantized is not None
        down, routing, narrow = self.quantized.down, Routing(self.layout, probs), outer.data.dtype
        if self.in_blocks:
            grad = self.multiply_fp8(outer, down.transposed, down.transposed_scales, hidden.dtype)
            return activate_to_blocks(hidden, self.gated, narrow, routing, grad)
        inner, _ = project_back(
            outer.data, down.transposed, hidden, routing,
            gated=self.gated, scales=(outer.scales, down.transposed_scales), shares_gpu=self.shares_gpu,
        )  # fmt: skip
        return self.quantize(inner.hidden, inner.amax, narrow, self.quantized.up.gradient_amax), inner.probs

    def weight_gradients(
        self,
        weights: Sequence[Tensor],
        grad: Tensor,
        inputs: Tensor,
        *scales: Tensor,
        of_tokens: Gathered = None,
    ) -> list[Tensor | None]:
        if not weights[0].requires_grad:
            return [None] * len(weights)
        totals = main_grad.totals_of(weights)
        add = block_gemm.add_weight_gradients if self.in_blocks else add_weight_gradients
        work = partial(add, grad, inputs.detach(), Stack.of(totals), self.layout, *scales)
        if self.gather and of_tokens:
            work = partial(work, gather=of_tokens)
        if self.defer is None:
            work()
        else:
            self.defer(work)
        return [main_grad.for_autograd(weight, total) for weight, total in zip(weights, totals, strict=True)]

    def quantize_tokens(self, tokens: Tensor, dtype: torch.dtype, record: Tensor | None) -> Operands:
        scales, amax = None, None
        if self.layout.packed:
            tokens, scales = packing.unpack(packing.contents(tokens), tokens.shape[1], dtype)
        if not self.in_blocks:
            amax = fp8.find_amax(tokens) if scales is None else _packed_amax(scales, dtype)
        return self.quantize(tokens, amax, dtype, record, permute=True, scales=scales)

    def quantize(
        self, values: Tensor, amax: Tensor | None, dtype: torch.dtype, record: Tensor | None, **source: Any
    ) -> Operands:
        if amax is None or self.in_blocks:
            return blockwise.quantize(values, dtype, self.layout, **source)
        if record is not None:
            record.clamp_(min=amax)
        data, transposed, scale = fp8.quantize(values, amax, dtype, self.layout, **source)
        return Operands(data, scale, transposed, scale)


def _packed_amax(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A bound that gives the tensor the largest of its blocks' scales, so that no value is rounded again."""
    if not len(scales):
        return scales.new_zeros(1, dtype=torch.float32)
    return (scales.amax().float() * torch.finfo(dtype).max).view(1)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, probs: Tensor, call: _Call, *_: Tensor) -> Tensor:
        up, down, rows = Stack.of(call.up), Stack.of(call.down), call.rows_of(tokens)
        hidden, activated = project_and_activate(
            rows, up, Routing(call.layout, probs), rows.dtype,
            gated=call.gated, gather=call.gather, shares_gpu=call.shares_gpu,
        )  # fmt: skip
        ctx.save_for_backward(rows, hidden, probs)
        ctx.call, ctx.stacks = call, (up, down)
        return call.tokens_of(call.multiply(activated.values, down, transpose=True))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, hidden, probs), call, (up, down) = ctx.saved_tensors, ctx.call, ctx.stacks
        grad_rows = call.rows_of(grad.contiguous())
        inner, activated = project_back(
            grad_rows, down, hidden, Routing(call.layout, probs),
            gated=call.gated, gather=call.gather, shares_gpu=call.shares_gpu,
        )  # fmt: skip
        assert activated is not None
        grad_down = call.weight_gradients(call.down, grad_rows, activated, of_tokens="grad")
        del grad_rows, activated
        grad_tokens = call.tokens_of(call.multiply(inner.hidden, up, transpose=False))
        grad_up = call.weight_gradients(call.up, inner.hidden, rows, of_tokens="inputs")
        return grad_tokens, inner.probs, None, *grad_up, *grad_down


class _Fp8Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, probs: Tensor, call: _Call, *_: Tensor) -> Tensor:
        assert call.quantized is not None
        up, down, dtype = call.quantized.up, call.quantized.down, call.quantized.up.data.base.dtype
        rows = call.quantize_tokens(tokens, dtype, up.input_amax)
        hidden, activated = call.activate_fp8(rows, probs, tokens.dtype)
        ctx.save_for_backward(
            hidden, probs, rows.transposed, rows.transposed_scales,
            activated.transposed, activated.transposed_scales,
        )  # fmt: skip
        ctx.call = call
        del rows
        return call.tokens_of(call.multiply_fp8(activated, down.data, down.scales, tokens.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, probs, rows, rows_scales, activated, activated_scales), call = ctx.saved_tensors, ctx.call
        up, down, dtype = call.quantized.up, call.quantized.down, call.quantized.gradient_dtype

        outer = call.quantize_tokens(grad.contiguous(), dtype, down.gradient_amax)
        grad_down = call.weight_gradients(
            call.down, outer.transposed, activated, outer.transposed_scales, activated_scales
        )
        inner, grad_probs = call.activate_fp8_backward(outer, hidden, probs)
        del outer
        grad_tokens = call.tokens_of(
            call.multiply_fp8(inner, up.transposed, up.transposed_scales, grad.dtype)
        )
        grad_up = call.weight_gradients(call.up, inner.transposed, rows, inner.transposed_scales, rows_scales)
        return grad_tokens, grad_probs, None, *grad_up, *grad_down
