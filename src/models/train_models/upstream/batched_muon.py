"""What the batched step of Muon reads of Megatron's optimizer, and of `emerging-optimizers` beneath it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

RELIES_ON = {
    "megatron.core.optimizer.emerging_optimizers:TensorParallelMuon": (
        "shows which matrices are split or gathered, and scales the update"
    ),
    "emerging_optimizers.orthogonalized_optimizers.orthogonalized_optimizer:OrthogonalizedOptimizer.step": (
        "is the update that we repeat for a batch"
    ),
    "emerging_optimizers.orthogonalized_optimizers.muon_utils:newton_schulz": (
        "picks the coefficients and the precision of the steps that we take"
    ),
}


def muons_in(optimizer: Any) -> Iterator[tuple[Any, Any]]:
    """Each with its config. Megatron chains optimizers, and chains those chains."""
    if hasattr(optimizer, "chained_optimizers"):
        for part in optimizer.chained_optimizers:
            yield from muons_in(part)
    elif type(optimizer.optimizer).__name__ == "TensorParallelMuon":
        yield optimizer.optimizer, optimizer.config


def is_one_matrix(muon: Any, parameter: Tensor) -> bool:
    """Whether it is orthogonalized as it is: neither gathered from other ranks, nor split into Q, K and V."""
    groups = muon.pg_collection
    group = groups.expt_tp if getattr(parameter, "expert_tp", False) else groups.tp
    return group.size() == 1 and not (muon.split_qkv and muon.is_qkv_fn(parameter))


def momentum_of(muon: Any, parameter: Tensor) -> Tensor:
    state = muon.state[parameter]
    if not state:
        state["momentum_buffer"] = torch.zeros_like(parameter)
    return state["momentum_buffer"]


def working_dtype(muon: Any) -> torch.dtype:
    return torch.bfloat16 if muon.fp32_matmul_prec == "medium" else torch.float32


def matmul_precision(muon: Any) -> AbstractContextManager[None]:
    from emerging_optimizers.utils import fp32_matmul_precision

    return fp32_matmul_precision(muon.fp32_matmul_prec)


def coefficients(config: Any) -> Iterator[tuple[float, float, float]]:
    """Those of each Newton-Schulz step."""
    from emerging_optimizers.orthogonalized_optimizers import muon_utils

    kind = config.muon_coefficient_type
    mode = "repeat_last" if kind in ("polar_express", "cans", "deepseekv4") else "cycle"
    return muon_utils.get_coefficient_iterator(
        config.muon_num_ns_steps, muon_utils._COEFFICIENT_SETS[kind], mode
    )


def update_scale(config: Any, shape: torch.Size) -> float:
    from emerging_optimizers.orthogonalized_optimizers import get_muon_scale_factor

    return get_muon_scale_factor(*shape, mode=config.muon_scale_mode) * config.muon_extra_scale_factor
