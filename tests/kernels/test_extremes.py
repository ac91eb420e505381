"""The kernels' shortcuts for a sigmoid and for a scale hold over the whole range of their inputs."""

import pytest
import torch

from train_kernels import activation, blockwise, layout


@pytest.mark.filterwarnings("ignore:overflow encountered in exp2")
def test_swiglu_and_its_gradient_match_float64_for_gates_of_any_size(device):
    sizes = torch.logspace(-20, 30, 2048, device=device)
    gates = torch.stack([sizes, -sizes])
    hidden, ones = torch.cat([gates, torch.ones_like(gates)], 1), torch.ones_like(gates)

    values = activation.activate(hidden, True).values
    gradient = activation.activate_backward(ones, hidden, True).hidden[:, :2048]

    exact = gates.double().requires_grad_()
    expected = torch.nn.functional.silu(exact)
    expected.sum().backward()
    torch.testing.assert_close(values.double(), expected, rtol=2e-5, atol=1e-30)
    torch.testing.assert_close(gradient.double(), exact.grad, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_blocks_scale_is_the_smallest_power_of_two_under_which_it_fits(device, dtype):
    powers = torch.arange(-64, 64, device=device).exp2()
    at_the_limit = (torch.finfo(dtype).max * powers).bfloat16()
    just_over = at_the_limit.nextafter(2 * at_the_limit)
    values = torch.cat([at_the_limit.diag(), just_over.diag()], 1)

    blocks = blockwise.quantize(values, dtype, layout.single(128, device), permute=True)

    expected = torch.stack([powers, 2 * powers])
    assert torch.equal(blocks.scales[:, :128], expected)
    assert torch.equal(blocks.transposed_scales[0], expected.flatten())
    assert torch.equal(blocks.data[:128, :128].float() * powers, at_the_limit.diag().float())
