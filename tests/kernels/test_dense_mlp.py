import pytest
import torch
import torch.nn.functional as F
from closeness import error, wide

from train_kernels import fp8
from train_kernels.mlp import swiglu_and_project


@pytest.mark.parametrize(
    ("width", "dtype", "bound"), [(75, torch.float32, 1e-5), (192, torch.bfloat16, 1e-2)]
)
def test_swiglu_and_projection_match_float64(device, width, dtype, bound):
    hidden = torch.randn(37, 2 * width).to(device, dtype).requires_grad_()
    weight = torch.randn(24, width).to(device, dtype).requires_grad_()
    grad = torch.randn(37, 24).to(device, dtype)
    exact_hidden, exact_weight = wide(hidden), wide(weight)
    expected = F.silu(exact_hidden[:, :width]) * exact_hidden[:, width:] @ exact_weight.T
    expected.backward(grad.double())

    out = swiglu_and_project(hidden, weight)
    out.backward(grad)
    assert error(out, expected) < bound
    assert error(hidden.grad, exact_hidden.grad) < bound
    assert error(weight.grad, exact_weight.grad) < bound


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float8_e4m3fn, 0.03), (torch.float8_e5m2, 0.06)])
@pytest.mark.parametrize("size", [0.0, 1e-12, 3e4])
def test_quantizing_fills_the_format_at_any_magnitude(device, dtype, bound, size):
    values = (torch.randn(131, 80) * size).to(device, torch.bfloat16)
    data, transposed, scale = fp8.quantize(values, fp8.find_amax(values), dtype)
    assert error(data.float() * scale, values) < bound
    assert data.float().abs().max() == (torch.finfo(dtype).max if size else 0)
    assert torch.equal(transposed.float(), data.float().T)
