import pytest
import torch
import torch.nn.functional as F
from closeness import error
from offline import SHARED_BYTES, compile_for, hopper_report

from train_kernels import block_gemm, blockwise, layout
from train_kernels.launch import Stack

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def problem(counts, height, width, device):
    """The arguments of both GEMMs. Every block has its own size, so that a wrong scale shows."""
    rows = layout.from_chunks(torch.tensor([counts], device=device), sum(counts))

    def uneven(down, across):
        sizes = 2.0 ** torch.randint(-3, 4, (-(-down // 128), across // 128), device=device)
        values = torch.randn(down, across, device=device)
        return (
            values * blockwise.spread_reference(sizes, values) * torch.rand(down, 1, device=device)
        ).bfloat16()

    inputs = blockwise.quantize_reference(uneven(sum(counts), width), E4M3, rows, permute=True)
    grad = blockwise.quantize_reference(uneven(sum(counts), height), E5M2, rows, permute=True)
    weights = uneven(len(counts) * height, width).view(-1, height, width)
    data, scales = weights.to(E4M3), torch.empty(len(counts), height // 128, width // 128, device=device)
    copies = data, data.mT.contiguous(), scales
    blockwise.quantize_weights_reference(*copies, Stack.of(weights.unbind()))
    # As Transformer Engine keeps them: each in its own place, and the scales' rows padded.
    apart = ([each.clone() for each in copy] for copy in (*copies[:2], F.pad(scales, (0, 3)), scales.mT))
    return rows, inputs, grad, [Stack.of(each) for each in apart]


@pytest.mark.parametrize(("height", "sums"), [(384, torch.bfloat16), (512, torch.float32)])
def test_both_compile_for_hopper_and_keep_their_sums_in_registers(height, sums, monkeypatch, tmp_path):
    rows, inputs, grad, (data, _, scales, _) = problem([5, 3], height, 512, "cpu")
    totals = Stack.of(torch.zeros(2, height, 512, dtype=sums).unbind())
    compiled = compile_for(90, monkeypatch)
    block_gemm.multiply(inputs.data, data, rows, torch.bfloat16, scales=(inputs.scales, scales))
    block_gemm.add_weight_gradients(grad[2], inputs[2], totals, rows, grad[3], inputs[3])
    assert len(compiled) == 2
    for kernel in compiled:
        spilled, report = hopper_report(kernel, tmp_path)
        assert kernel.metadata.shared <= SHARED_BYTES
        assert spilled == 0 and "serialized" not in report


@pytest.mark.gpu
@pytest.mark.parametrize("shares_gpu", [False, True])
def test_both_equal_their_references_in_every_one_of_many_runs(shares_gpu):
    torch.manual_seed(0)
    rows, inputs, grad, (data, transposed, scales, flipped) = problem([4000, 0, 1, 1300], 1408, 2048, "cuda")
    used = rows.used_rows.item()
    for operand, weights, of_weights in ((inputs, data, scales), (grad, transposed, flipped)):
        arguments, options = (
            (operand.data, weights, rows, torch.bfloat16),
            {"scales": (operand.scales, of_weights)},
        )
        first = block_gemm.multiply(*arguments, **options)[:used]
        assert error(first, block_gemm.multiply_reference(*arguments, **options)[:used]) < 3e-3
        for _ in range(300):
            assert torch.equal(
                block_gemm.multiply(*arguments, **options, shares_gpu=shares_gpu)[:used], first
            )

    def added(function):
        totals = torch.ones(
            4, 1408, 2048, dtype=torch.bfloat16 if shares_gpu else torch.float32, device="cuda"
        )
        function(grad[2], inputs[2], Stack.of(totals.unbind()), rows, grad[3], inputs[3])
        return totals

    first = added(block_gemm.add_weight_gradients)
    assert error(first, added(block_gemm.add_weight_gradients_reference)) < 3e-3
    assert all(torch.equal(added(block_gemm.add_weight_gradients), first) for _ in range(300))
