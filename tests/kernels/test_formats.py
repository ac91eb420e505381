"""The PyTorch reference, against PyTorch's own FP8 casts and torchao's MX and NVFP4 formats."""

from dataclasses import replace

import pytest
import torch
from format_cases import assert_same, awkward_matrices
from torch.nn.functional import pad

from train_kernels.formats import E2M1, E4M3, E5M2, MXFP8, NVFP4, Format, matmul, quantize
from train_kernels.formats.reference import rotate, round_to, uniform_noise

FP8_TYPES = [(E4M3, torch.float8_e4m3fn), (E5M2, torch.float8_e5m2)]
BLOCKED = [MXFP8, NVFP4, replace(NVFP4, square=True), Format("block", E4M3), Format("block", E4M3, True)]


def every_finite_bf16():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()
    return values[values.isfinite()]


@pytest.mark.parametrize(("element", "dtype"), FP8_TYPES)
def test_rounding_equals_pytorchs_cast_for_every_bf16_value(element, dtype):
    x = every_finite_bf16()
    assert_same(round_to(x, element), x.clamp(-element.largest, element.largest).to(dtype).float())


def test_e2m1_rounding_equals_torchaos_for_every_bf16_value():
    casts = pytest.importorskip("torchao.prototype.mx_formats.kernels")
    x = every_finite_bf16()
    assert_same(round_to(x, E2M1), casts.f4_unpacked_to_f32(casts.f32_to_f4_unpacked(x)))


@pytest.mark.parametrize(("element", "dtype"), FP8_TYPES)
@pytest.mark.parametrize("axis", [0, 1])
def test_mxfp8_equals_torchao(element, dtype, axis):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    matrices = awkward_matrices()
    del matrices["subnormal inputs"]  # torchao flushes blocks at the smallest scale; see the next test
    for name, x in matrices.items():
        scales, data = mx.to_mx(x.movedim(axis, 1).contiguous(), dtype, 32, mx.ScaleCalculationMode.RCEIL)
        expected = mx.to_dtype(data, scales, dtype, 32, torch.float32).movedim(1, axis)
        assert_same(quantize(x, Format("mx", element), axis).dequantize(), expected, name)


def test_mxfp8_keeps_blocks_at_the_smallest_scale():
    x = awkward_matrices()["subnormal inputs"]
    expected = (x.double() * 2.0**127).to(torch.float8_e4m3fn).double() * 2.0**-127
    assert expected.count_nonzero() > x.numel() / 2
    assert_same(quantize(x, MXFP8, 1).values.double(), expected)


def test_nvfp4_equals_torchao_where_their_arithmetic_is_the_same():
    """torchao orders its FP32 divisions otherwise, which a tensor scale of one makes immaterial."""
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = awkward_matrices(dtype=torch.float32)["normal"] * 100
    x[0, 0] = 6 * 448
    expected = nvfp4.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=torch.tensor(1.0)).dequantize(torch.float32)
    assert_same(quantize(x, NVFP4, 1).values, expected)


@pytest.mark.parametrize("fmt", [*BLOCKED, Format("tensor", E4M3), Format("tensor", E5M2)])
def test_bf16_holds_the_result_exactly(fmt):
    for name, x in awkward_matrices().items():
        assert_same(quantize(x, fmt, 0).dequantize(), quantize(x.float(), fmt, 0).dequantize(), name)


@pytest.mark.parametrize("fmt", BLOCKED)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_ragged_edge_is_quantized_as_if_padded_with_zeros(fmt, axis):
    x = awkward_matrices(37, 141)["wide range"]
    padded = quantize(pad(x, (0, 115, 0, 91)), fmt, axis)
    assert_same(quantize(x, fmt, axis).dequantize(), padded.dequantize()[:37, :141])


@pytest.mark.parametrize("fmt", BLOCKED)
def test_axes_differ_unless_blocks_are_square(fmt):
    x = awkward_matrices()["wide range"]
    assert_same(quantize(x, fmt, 0).values, quantize(x.t(), fmt, 1).values.t())
    assert torch.equal(quantize(x, fmt, 0).values, quantize(x, fmt, 1).values) == fmt.square


@pytest.mark.parametrize("fmt", [*BLOCKED, Format("tensor", E5M2)])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_reaches_the_product(fmt, bad):
    x = torch.ones(32, 32)
    x[1, 2] = bad
    assert not matmul(quantize(x, fmt, 1), quantize(torch.ones(32, 8), fmt, 0))[1].isfinite().any()


def test_a_given_multiplier_saturates():
    result = quantize(torch.tensor([[1.0, -300.0]]), Format("tensor", E4M3), 1, torch.tensor(2.0))
    assert result.dequantize().tolist() == [[1.0, -224.0]]


def test_rotating_both_operands_leaves_their_product():
    a, b = torch.randn(2, 48, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(rotate(a, 0).t() @ rotate(b, 0), a.t() @ b)
    assert rotate(torch.eye(16), 0).abs().eq(0.25).all()


def test_stochastic_rounding_is_unbiased_where_nearest_is_not():
    torch.manual_seed(0)
    draws = 20_000
    row = torch.tensor([6, 0.01, 0.1, -0.2, 0.3, 0.7, -0.9, 1.1, 1.4, -1.6, 2.2, 2.9, -3.3, 4.4, 5.9, 1.5])
    samples = quantize(row.repeat(draws, 1), replace(NVFP4, stochastic=True), 1).dequantize().double()
    four_sigma = 4 * samples.std(dim=0) / draws**0.5 + 1e-6
    assert ((samples.mean(dim=0) - row).abs() < four_sigma).all()
    assert ((quantize(row[None], NVFP4, 1).dequantize() - row).abs() > four_sigma).sum() == 14
    assert [len(column.unique()) for column in samples.t()] == [1, *[2] * 14, 1]


def test_stochastic_rounding_follows_the_seed_and_never_repeats():
    x, fmt = awkward_matrices()["normal"], replace(NVFP4, stochastic=True)
    torch.manual_seed(1)
    first, second = quantize(x, fmt, 1).values, quantize(x, fmt, 1).values
    torch.manual_seed(1)
    assert torch.equal(quantize(x, fmt, 1).values, first)
    assert not torch.equal(first, second)


def test_noise_is_uncorrelated_between_neighbours_and_seeds():
    a, b = (uniform_noise(torch.arange(257 * 257).view(257, 257), seed) for seed in (7, 8))
    series = torch.stack([t.flatten() for t in (a[1:, 1:], a[:-1, 1:], a[1:, :-1], b[1:, 1:])])
    assert (series.corrcoef() - torch.eye(4)).abs().max() < 4 / 256


def test_matmul_scales_adds_and_rounds_once():
    matrices = awkward_matrices()
    a, b = quantize(matrices["normal"], NVFP4, 1), quantize(matrices["zero blocks"], NVFP4, 1).t()
    exact = (a.values.double() @ b.values.double()) * a.scale.double() * b.scale.double()
    total = torch.ones(64, 64)
    assert matmul(a, b, total, out=total) is total
    torch.testing.assert_close(total, (exact + 1).float())
    assert (matmul(a, b) != exact.bfloat16()).float().mean() < 1e-3


def test_no_tokens_give_a_zero_weight_gradient():
    empty = quantize(torch.empty(0, 32), replace(NVFP4, hadamard=True), 0)
    assert_same(matmul(empty.t(), empty), torch.zeros(32, 32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(torch.ones(4), MXFP8, 0), "expected a matrix"),
        (lambda: quantize(torch.ones(4, 4).half(), MXFP8, 0), "float16"),
        (lambda: quantize(torch.ones(4, 4), MXFP8, 0, torch.ones(())), "multiplier"),
        (lambda: replace(MXFP8, stochastic=True), "NVFP4 only"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
