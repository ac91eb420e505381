"""Run a `MoELayer`'s experts on the grouped kernels, with the weights where Megatron keeps them."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from train_kernels import blockwise, fp8, layout
from train_kernels.activation_gemm import gathering_pays
from train_kernels.experts import Fp8, Fp8Weights, run_experts
from train_kernels.launch import Stack
from train_models.fused.dispatch import LocalDispatcher, fuse_dispatcher
from train_models.upstream import fused as upstream


def fuse_experts(layer: MoELayer, *, once_per_rank: bool) -> None:
    fuse_dispatcher(layer.token_dispatcher, once_per_rank=once_per_rank)
    # Another dispatcher's tokens are freed after the forward pass, and a local graph's may be overwritten.
    tokens_stay = (
        isinstance(layer.token_dispatcher, LocalDispatcher) and layer.config.cuda_graph_impl != "local"
    )
    experts = _Experts(layer.experts, layer.config, tokens_stay)
    upstream.replace_method(layer.experts, "forward", experts)
    if experts.delays:
        upstream.replace_method(layer.experts, "backward_dw", experts.backward_dw)


def experts_run_in_fp8(model: nn.Module) -> int:
    """How many of the experts' linear layers, among those that Transformer Engine never sees run."""
    fused = [module.forward for module in model.modules() if isinstance(module.forward, _Experts)]
    return sum(2 * len(experts.up.owners) for experts in fused if experts.unseen_fp8)


class _Experts:
    """The forward pass that replaces that of one layer's experts."""

    def __init__(self, experts: Any, config: TransformerConfig, tokens_stay: bool) -> None:
        self.config, self.tokens_stay, self.unseen_fp8 = config, tokens_stay, False
        self.up, self.down = _Projection(experts, "linear_fc1"), _Projection(experts, "linear_fc2")
        self.delays = upstream.waits_for_backward_dw(self.up.weights()[0])
        self.delayed_work: list[Callable[[], None]] = []
        self.shares_gpu = torch.distributed.get_world_size() > 1

    def __call__(
        self, tokens: Tensor, rows: layout.ExpertLayout | Tensor, probs: Tensor
    ) -> tuple[Tensor, None]:
        if isinstance(rows, Tensor):
            rows = layout.from_chunks(rows.to(tokens.device, non_blocking=True).unsqueeze(0), len(tokens))
        config, up, down = self.config, self.up.weights(), self.down.weights()
        # The linear layers are never called, so their hooks cannot wait for an overlapped all-gather.
        ensure_params_ready(up + down)
        quantized = None
        if upstream.fp8_is_on(config):
            self.unseen_fp8 = config.fp8_recipe != "delayed"
            both = self.up.quantized(up, tokens), self.down.quantized(down, tokens)
            quantized = Fp8(*both, upstream.gradient_dtype(config))
        out = run_experts(
            tokens, probs.view(len(tokens), rows.slots), rows, up, down,
            gated=config.gated_linear_unit, quantized=quantized,
            defer=self.delayed_work.append if self.delays else None, shares_gpu=self.shares_gpu,
            gather=self.tokens_stay and gathering_pays(rows, down[0].shape[1]),
        )  # fmt: skip
        return out, None

    def backward_dw(self) -> None:
        """The weight gradients of the latest backward pass, at the moment that the schedule picks."""
        while self.delayed_work:
            self.delayed_work.pop(0)()
        for linear in dict.fromkeys(module for module, _ in self.down.owners + self.up.owners):
            upstream.announce_weight_gradients(linear)


class _Projection:
    """One of the two linear layers, of all local experts."""

    def __init__(self, experts: Any, name: str) -> None:
        count, self.recipe = experts.num_local_experts, experts.config.fp8_recipe
        if hasattr(experts, "local_experts"):
            self.owners = [(getattr(expert, name), "weight") for expert in experts.local_experts]
        else:
            self.owners = [(getattr(experts, name), f"weight{index}") for index in range(count)]
        self.copies: fp8.Fp8Matrix | None = None
        upstream.join_weights(self.weights())

    def weights(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self.owners]

    def quantized(self, weights: list[Tensor], tokens: Tensor) -> Fp8Weights:
        stacks = _stacks_of_fp8(weights) if upstream.is_fp8(weights[0]) else self._fresh_copies(weights)
        if self.recipe != "delayed":
            return stacks
        input_amax, gradient_amax = upstream.delayed_amaxes(self.owners[0][0], tokens)
        return stacks._replace(input_amax=input_amax, gradient_amax=gradient_amax)

    def _fresh_copies(self, weights: list[Tensor]) -> Fp8Weights:
        # Megatron raises this flag before each step, on every module that has it.
        module, skip = self.owners[0][0], upstream.graph_skips_quantizing()
        in_blocks = self.recipe == "blockwise"
        if self.copies is None:
            self.copies = _allocate_copies(weights, in_blocks)
            data, transposed, scales = (Stack.of(copy.unbind()) for copy in self.copies)
            transposed_scales = Stack.of(self.copies.scale.mT.unbind()) if in_blocks else scales
            self.stacks = Fp8Weights(data, transposed, scales, transposed_scales)
            skip, module.is_first_microbatch = None, True
        if module.is_first_microbatch or skip is not None:
            quantize = blockwise.quantize_weights if in_blocks else fp8.quantize_weights
            quantize(*self.copies, Stack.of(weights), skip)
            module.is_first_microbatch = False
        return self.stacks


def _stacks_of_fp8(weights: list[Tensor]) -> Fp8Weights:
    data, transposed, scales, of_transposed = zip(*map(upstream.fp8_parts, weights), strict=True)
    e4m3, first = torch.float8_e4m3fn, Stack.of(scales)
    second = first if scales[0] is of_transposed[0] else Stack.of(of_transposed)
    return Fp8Weights(Stack.of(data, e4m3), Stack.of(transposed, e4m3), first, second)


def _allocate_copies(weights: list[Tensor], in_blocks: bool) -> fp8.Fp8Matrix:
    first, (height, width) = weights[0], weights[0].shape
    scales = [triton.cdiv(size, blockwise.BLOCK) for size in first.shape] if in_blocks else [1]
    return fp8.Fp8Matrix(
        first.new_empty(len(weights), height, width, dtype=torch.float8_e4m3fn),
        first.new_empty(len(weights), width, height, dtype=torch.float8_e4m3fn),
        first.new_empty(len(weights), *scales, dtype=torch.float32),
    )
