import pytest
import torch
from closeness import error
from offline import SHARED_BYTES, compile_for, hopper_report

from train_kernels import muon

STEPS = [(3.4445, -4.7750, 2.0315)] * 5  # Keller Jordan's.


def newton_schulz(matrices, dtype):
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True)).to(dtype)
    x = x.mT if matrices.shape[1] > matrices.shape[2] else x
    for a, b, c in STEPS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, alpha=c, beta=b), x, beta=a)
    return x if x.shape == matrices.shape else x.mT


@pytest.mark.parametrize("shape", [(136, 200), (264, 136), (8, 24)])
def test_the_result_is_as_near_to_float64_as_that_of_plain_steps_in_bf16(device, shape):
    matrices = torch.randn(2, *shape).mul(torch.tensor([1e-5, 30.0]).view(2, 1, 1)).to(device)
    exact = newton_schulz(matrices.double(), torch.float64)
    out = muon.orthogonalize(muon.Directions(matrices.bfloat16(), matrices.norm(dim=(1, 2))), STEPS)
    assert error(out, exact) < 1.25 * error(newton_schulz(matrices, torch.bfloat16), exact) < 0.1


def test_a_matrix_of_zeros_stays_zero(device):
    zeros = torch.zeros(1, 16, 8, dtype=torch.bfloat16, device=device)
    assert not muon.orthogonalize(muon.Directions(zeros, torch.zeros(1, device=device)), STEPS).any()


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("offset", [0, 1])  # A gradient buffer may start a matrix anywhere.
def test_momenta_and_weights_move_as_in_float64(device, nesterov, offset):
    def matrices():
        return [torch.randn(72 * 64 + offset).to(device)[offset:].view(72, 64) for _ in range(3)]

    grads, momenta, weights = matrices(), matrices(), matrices()
    grad, momentum, weight = (torch.stack(each).double() for each in (grads, momenta, weights))
    momentum = 0.9 * momentum + 0.1 * grad
    direction = 0.9 * momentum + 0.1 * grad if nesterov else momentum

    out = muon.advance(grads[0].new_empty(3, 72, 64, dtype=torch.bfloat16), grads, momenta, 0.9, nesterov)
    muon.descend(out.matrices, weights, 0.99, 0.5)
    assert error(torch.stack(momenta), momentum) < 1e-6
    assert error(out.norms, direction.norm(dim=(1, 2))) < 1e-6
    assert error(out.matrices, direction) < 3e-3
    assert error(torch.stack(weights), 0.99 * weight - 0.5 * out.matrices.double()) < 1e-6


def test_two_programs_of_a_product_fit_on_one_of_hoppers_multiprocessors(monkeypatch, tmp_path):
    compiled = compile_for(90, monkeypatch)
    for shape in ((1, 128, 256), (1, 256, 128)):
        muon.orthogonalize(
            muon.Directions(torch.zeros(shape, dtype=torch.bfloat16), torch.ones(1)), STEPS[:1]
        )
    assert len(compiled) == 6
    for kernel in compiled:
        assert hopper_report(kernel, tmp_path)[0] == 0
        assert 2 * kernel.metadata.shared < SHARED_BYTES
