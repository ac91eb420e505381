import pytest
import torch
import torch.nn.functional as F
from closeness import error, wide

from train_kernels import fp8
from train_kernels.block_activation import activate_to_blocks
from train_kernels.delayed import DelayedScale, swiglu_to_fp8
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


@pytest.mark.parametrize(
    ("backward", "dtype", "bound"), [(False, torch.float8_e4m3fn, 0.03), (True, torch.float8_e5m2, 0.06)]
)
def test_swiglu_with_a_delayed_scale_records_its_largest_value(device, backward, dtype, bound):
    hidden, grad = (torch.randn(144, width).to(device, torch.bfloat16) for width in (2 * 144, 144))
    exact = wide(hidden)
    activated = F.silu(exact[:, :144]) * exact[:, 144:]
    expected = torch.autograd.grad(activated, exact, grad.double())[0] if backward else activated

    scale = DelayedScale(torch.tensor([16.0], device=device), torch.tensor([0.5], device=device), dtype)
    data, inverse = swiglu_to_fp8(hidden, scale, grad if backward else None)
    assert error(data.float() * inverse, expected) < bound
    assert error(scale.amax, expected.abs().max()) < 1e-5


@pytest.mark.parametrize("rows", [136, 256])
@pytest.mark.parametrize(
    ("backward", "dtype", "bound"), [(False, torch.float8_e4m3fn, 0.03), (True, torch.float8_e5m2, 0.06)]
)
def test_swiglu_to_blocks_fills_the_format_along_each_axis(device, rows, backward, dtype, bound):
    hidden, grad = (torch.randn(rows, width).to(device, torch.bfloat16) for width in (512, 256))
    hidden[:128, 384:] *= 64  # Neighbouring blocks must not share a scale.
    exact = wide(hidden)
    activated = F.silu(exact[:, :256]) * exact[:, 256:]
    expected = torch.autograd.grad(activated, exact, grad.double())[0] if backward else activated.detach()

    found, _ = activate_to_blocks(hidden, True, dtype, grad=grad if backward else None)

    for data, scales, values in ((*found[:2], expected), (*found[2:], expected.T)):
        assert data.is_contiguous() and torch.equal(scales, scales.log2().round().exp2())
        for block, scale, own in zip(data.float().split(128, 1), scales, values.split(128, 1), strict=True):
            assert error(block * scale[:, None], own) < bound
            assert block.abs().amax(1).min() >= torch.finfo(dtype).max / 2
