"""Every kernel test runs three ways: the references, the kernels interpreted, and the kernels on a GPU."""

import pytest
import torch

from interpreter import interpret, poison_fresh_memory

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["reference", "interpreted", pytest.param("gpu", marks=needs_gpu)])
def device(request, monkeypatch):
    torch.manual_seed(0)
    poison_fresh_memory(monkeypatch)
    if request.param == "interpreted":
        interpret(monkeypatch)
    return torch.device("cuda" if request.param == "gpu" else "cpu")


def error(actual, expected):
    """Relative error in norm. NaN passes no bound."""
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def wide(tensor):
    return tensor.detach().double().requires_grad_()
