"""Muon on all matrices of one shape at once. Stock takes them one by one, in some thirty launches each."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from train_kernels import muon as kernels
from train_models.upstream import batched_muon as upstream
from train_models.upstream.fused import replace_method

# Enough to fill the GPU, while a batch's few copies stay below a GiB.
_BATCH_BYTES, _BATCH_MATRICES = 2**27, 1024


def fuse_muon(optimizer: Any) -> None:
    for muon, config in upstream.muons_in(optimizer):
        replace_method(muon, "step", partial(_step, muon, config, muon.step))


@torch.no_grad()
def _step(muon: Any, config: Any, stock_step: Callable[[], None]) -> None:
    done = []
    for group in muon.param_groups:
        for batch in _batches(muon, group["params"]):
            _update(muon, config, group, batch)
            done += [(parameter, parameter.grad) for parameter in batch]
    # The rest are stock's, which skips what has no gradient.
    for parameter, _ in done:
        parameter.grad = None
    stock_step()
    for parameter, grad in done:
        parameter.grad = grad


def _batches(muon: Any, parameters: list[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    by_shape = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None and upstream.is_one_matrix(muon, parameter):
            by_shape[parameter.shape].append(parameter)
    for shape in filter(kernels.fits_descriptors, by_shape):
        size = shape.numel() * upstream.working_dtype(muon).itemsize
        yield from batched(by_shape[shape], min(max(_BATCH_BYTES // size, 1), _BATCH_MATRICES))


def _update(muon: Any, config: Any, group: dict[str, Any], parameters: tuple[Tensor, ...]) -> None:
    grads: list[Any] = [parameter.grad for parameter in parameters]
    momenta = [upstream.momentum_of(muon, parameter) for parameter in parameters]
    shape, lr = parameters[0].shape, group["lr"]
    matrices = parameters[0].new_empty(len(parameters), *shape, dtype=upstream.working_dtype(muon))
    directions = kernels.advance(matrices, grads, momenta, group["momentum"], muon.nesterov)
    with upstream.matmul_precision(muon):
        updates = kernels.orthogonalize(directions, upstream.coefficients(config))
    kernels.descend(
        updates, parameters, 1 - lr * group["weight_decay"], lr * upstream.update_scale(config, shape)
    )
