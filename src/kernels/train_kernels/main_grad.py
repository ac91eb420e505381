"""Add weight gradients straight into the `main_grad` buffer that Megatron gives each parameter."""

import torch
from torch import Tensor


def total_of(weight: Tensor) -> Tensor:
    """Where the weight's gradient is summed: its main gradient, or a new tensor if it has none."""
    if hasattr(weight, "main_grad"):
        return weight.main_grad
    return torch.zeros(
        weight.shape, dtype=torch.promote_types(weight.dtype, torch.float32), device=weight.device
    )


def for_autograd(weight: Tensor, total: Tensor) -> Tensor:
    """What a backward pass returns once `total` holds the gradient.

    Megatron's hook must still fire, since it starts the gradient's reduction. A zero without storage does it.
    """
    if not hasattr(weight, "main_grad"):
        return total.to(weight.dtype)
    weight.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    if getattr(weight, "zero_out_wgrad", False):
        return torch.zeros_like(weight)
    return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)


def add_product(total: Tensor, grad: Tensor, inputs: Tensor) -> None:
    """`total += grad.T @ inputs`, rounded only to the total's precision."""
    if total.is_cuda and total.dtype != grad.dtype:
        torch.addmm(total, grad.T, inputs, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(grad.T.to(total.dtype), inputs.to(total.dtype))
