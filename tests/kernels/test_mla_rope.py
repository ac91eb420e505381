import pytest
import torch
from closeness import error, wide

from train_kernels.mla_rope import rotate_queries


@pytest.mark.parametrize(
    ("shape", "pairs", "dtype", "bound"),
    [((5, 3, 3, 12), 4, torch.float32, 1e-6), ((7, 2, 40, 192), 32, torch.bfloat16, 3e-3)],
)
def test_outputs_and_gradients_match_float64(device, shape, pairs, dtype, bound):
    queries, grad = (torch.randn(shape).to(device, dtype) for _ in range(2))
    angles = (torch.rand(shape[0] + 2, pairs) * 1000).repeat(1, 2).to(device)  # as Megatron keeps them
    cosines, sines = (1.3 * table.to(dtype) for table in (angles.cos(), angles.sin()))
    exact = wide(queries)
    neighbours = torch.view_as_complex(exact[..., -2 * pairs :].unflatten(-1, (pairs, 2)))
    turned = neighbours * torch.complex(cosines.double(), sines.double())[: shape[0], None, None, :pairs]
    expected = torch.cat([exact[..., : -2 * pairs], turned.real, turned.imag], -1)
    expected.backward(grad.double())

    out = rotate_queries(queries.requires_grad_().clone(), cosines[:, :pairs], sines[:, :pairs])
    out.backward(grad)
    assert error(out, expected) < bound
    assert error(queries.grad, exact.grad) < bound
