"""The second half of a dense SwiGLU block, which keeps a third less for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from train_kernels import main_grad
from train_kernels.activation import activate, activate_backward


def swiglu_and_project(hidden: Tensor, weight: Tensor) -> Tensor:
    """`swiglu(hidden) @ weight.T` for [tokens, 2 * width]. The activation is restored, not kept."""
    return _SwigluAndProject.apply(hidden.contiguous(), weight)


class _SwigluAndProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.weight = weight
        return activate(hidden, True).values @ weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        (hidden,), weight = ctx.saved_tensors, ctx.weight
        activated = grad @ weight  # so far, its gradient
        grad_hidden = activate_backward(activated, hidden, True, restore=True).hidden
        if not weight.requires_grad:
            return grad_hidden, None
        total = main_grad.total_of(weight)
        main_grad.add_product(total, grad, activated)
        return grad_hidden, main_grad.for_autograd(weight, total)
