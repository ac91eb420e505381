"""Under `gdn_kernel_backend=torch`, give Megatron's Gated DeltaNet our PyTorch code in place of FLA's."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.ssm.gated_delta_net import common, gdn
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from train_kernels.delta_rule import chunked_delta_rule

RELIES_ON = {
    "megatron.core.ssm.gated_delta_net.common:_GDNBase.__init__": "refuses to build without FLA",
    "megatron.core.ssm.gated_delta_net.common:_GDNBase._prepare_input_for_gated_delta_rule": (
        "normalizes queries and keys with FLA, whatever the backend"
    ),
    "megatron.core.ssm.gated_delta_net.common:_TorchL2Norm": "loses its gradient when compiled in FP32",
    "megatron.core.ssm.gated_delta_net.gdn:GatedDeltaNet.pre_gated_delta_rule": (
        "convolves with FLA, whatever the backend"
    ),
    "megatron.core.ssm.gated_delta_net.gdn:GatedDeltaNet._setup_variant_attrs": (
        "takes a PyTorch rule that keeps every intermediate"
    ),
}

_CHUNK, _CPU_CHUNK = 64, 16  # FLA's size. A CPU gains nothing from a large one.


def _recomputed(function: Any, *inputs: Tensor) -> Tensor:
    """In FP32. The intermediates are many times the inputs, so they are not kept for the backward pass."""

    def in_fp32(*tensors: Tensor) -> Tensor:
        return function(*(tensor.float() for tensor in tensors)).to(tensors[0].dtype)

    return checkpoint(in_fp32, *inputs, use_reentrant=False, preserve_rng_state=False)


def _causal_convolution(x: Tensor, taps: Tensor) -> Tensor:
    """Of x [batch, length, channels] by taps [channels, width], with SiLU."""
    return F.silu(F.conv1d(F.pad(x.mT, (taps.shape[1] - 1, 0)), taps.unsqueeze(1), groups=len(taps))).mT


def _convolve(x: Tensor, weight: Tensor, **_: Any) -> tuple[Tensor, None]:
    return _recomputed(_causal_convolution, x, weight), None


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
    rule = partial(chunked_delta_rule, chunk_size=_CHUNK if q.is_cuda else _CPU_CHUNK)
    return _recomputed(rule, q, k, v, g, beta), None


def _normalize(x: Tensor, eps: float = 1e-6) -> Tensor:
    """Compiled by PyTorch 2.11, an autograd function that ends in an idle cast passes on no gradient."""
    if x.dtype == torch.float32:
        return x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()
    return common._TorchL2Norm.apply(x, eps)


def run_without_fla() -> None:
    common.HAVE_FLA, common.l2norm, common.torch_l2norm = True, _normalize, _normalize
    gdn.causal_conv1d, gdn.torch_chunk_gated_delta_rule = _convolve, _delta_rule
