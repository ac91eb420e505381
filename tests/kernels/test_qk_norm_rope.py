import pytest
import torch
from closeness import error, wide

from train_kernels.qk_norm_rope import qk_norm_rope


def by_complex_numbers(heads, weight, angles):
    normed = heads / (heads.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight
    turned = torch.complex(*normed.chunk(2, -1)) * torch.exp(1j * angles.double())[:, None, None]
    return torch.cat([turned.real, turned.imag], -1)


@pytest.mark.parametrize(
    ("shape", "dtype", "bound"),
    [((5, 3, 3, 5, 16), torch.float32, 1e-5), ((9, 1, 2, 4, 128), torch.bfloat16, 5e-3)],
)
def test_outputs_and_gradients_match_float64(device, shape, dtype, bound):
    mixed = torch.randn(shape).to(device, dtype).requires_grad_()
    weights = torch.randn(2, shape[-1]).to(device, dtype).requires_grad_()
    angles = (torch.rand(shape[0], shape[-1] // 2) * 1000).to(device)
    exact, exact_weights = wide(mixed), wide(weights)
    expected = (
        by_complex_numbers(exact[:, :, :, :-2].flatten(2, 3), exact_weights[0], angles),
        by_complex_numbers(exact[:, :, :, -2], exact_weights[1], angles),
        exact[:, :, :, -1],
    )
    grads = [torch.randn(part.shape).to(device, dtype) for part in expected]
    torch.autograd.backward(expected, [grad.double() for grad in grads])

    out = qk_norm_rope(mixed, weights, angles, 1e-6)
    torch.autograd.backward(out, grads)
    assert all(error(*pair) < bound for pair in zip(out, expected, strict=True))
    assert error(mixed.grad, exact.grad) < bound
    assert error(weights.grad, exact_weights.grad) < bound
