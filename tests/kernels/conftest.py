"""Every kernel test runs three ways: the references, the kernels interpreted, and the kernels on a GPU."""

import pytest
import torch
from interpreter import interpret, poison_fresh_memory


@pytest.fixture(params=["reference", "interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    torch.manual_seed(0)
    poison_fresh_memory(monkeypatch)
    if request.param == "interpreted":
        interpret(monkeypatch)
    return torch.device("cuda" if request.param == "gpu" else "cpu")
