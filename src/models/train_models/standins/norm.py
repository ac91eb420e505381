"""`fused_residual_rmsnorm` under a cuDNN that cannot yet add the residual's gradient inside its norm."""

from functools import cache
from typing import Any

from torch import Tensor

from train_models.standins.extension import rebind, tex

RELIES_ON = {
    "transformer_engine.pytorch.ops.fused.backward_add_rmsnorm:BackwardAddRMSNorm.fuser_backward": (
        "the arguments of rmsnorm_bwd_add"
    ),
}


@cache
def install() -> None:
    rebind("rmsnorm_bwd_add", _backward_then_add)


def _backward_then_add(grad: Tensor, x: Tensor, grad_residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    grad_x, grad_weight = tex.rmsnorm_bwd(grad, x, *rest)
    return grad_x + grad_residual, grad_weight
