import pytest
import torch

from train_kernels.mamba_scan import chunked_scan, recurrent_scan


@pytest.mark.parametrize(("length", "chunk_size", "groups"), [(1, 4, 1), (16, 4, 2), (19, 8, 4), (5, 64, 2)])
def test_chunked_scan_equals_the_recurrence(length, chunk_size, groups):
    generator = torch.Generator().manual_seed(length)

    def draw(*shape):
        return torch.randn(shape, dtype=torch.float64, generator=generator)

    inputs = [draw(2, length, 4, 3), draw(2, length, 4).exp(), -draw(4).exp()]
    inputs = [tensor.requires_grad_() for tensor in (*inputs, *draw(2, 2, length, groups, 5).clone())]
    weights = draw(2, length, 4, 3)
    actual, expected = chunked_scan(*inputs, chunk_size), recurrent_scan(*inputs)

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (actual, expected)))


def test_fast_decay_does_not_overflow():
    x, shared = torch.ones(1, 128, 1, 2, requires_grad=True), torch.ones(1, 128, 1, 2)
    dt = torch.full((1, 128, 1), 10.0, requires_grad=True)
    y = chunked_scan(x, dt, torch.tensor([-16.0]), shared, shared, 128)

    torch.testing.assert_close(y, torch.full_like(y, 20.0))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(y.sum(), (x, dt)))
