"""The Triton kernels against the reference, and both against Transformer Engine."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch
from format_cases import assert_same, awkward_matrices
from interpreter import interpret

from train_kernels.formats import E4M3, E5M2, MXFP8, NVFP4, Format, kernels, matmul, quantize, reference

CASES = {
    "mxfp8": (MXFP8, torch.bfloat16),
    "mxfp8-e5m2-fp32": (Format("mx", E5M2), torch.float32),
    "nvfp4": (NVFP4, torch.bfloat16),
    "nvfp4-square": (replace(NVFP4, square=True), torch.bfloat16),
    "nvfp4-stochastic-fp32": (replace(NVFP4, stochastic=True), torch.float32),
    "nvfp4-rotated-stochastic": (replace(NVFP4, hadamard=True, stochastic=True), torch.bfloat16),
    "nvfp4-rotated-fp32": (replace(NVFP4, hadamard=True), torch.float32),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        interpret(monkeypatch)
    return request.param


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("fmt", "dtype"), CASES.values(), ids=CASES)
def test_kernel_equals_reference(fmt, axis, dtype, device):
    seed = torch.tensor(3_141_592_653, device=device) if fmt.stochastic else None
    matrices = awkward_matrices(*((333, 1100) if device == "cuda" else (21, 140)), dtype, device)
    for bad in ("nan", "inf"):
        matrices[bad] = matrices["normal"].clone()
        matrices[bad][1, 2] = float(bad)
    if fmt.hadamard and (dtype == torch.float32 or device == "cpu"):
        # Only on tensor cores do both sides add in one order. These sums are exact in any order.
        matrices = {name: matrices[name] for name in ("zeros", "ties")}
    for name, x in matrices.items():
        actual, expected = kernels.quantize(x, fmt, axis, seed), reference.quantize(x, fmt, axis, seed)
        if name == "nan":
            assert actual.dequantize()[1, 2].isnan()
        else:
            assert_same(actual.dequantize(), expected.dequantize(), name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("addend_shape", [None, (1030,), (3, 1030)])
def test_epilogue_equals_reference(addend_shape, dtype, device):
    torch.manual_seed(0)
    product, scales = torch.randn(3, 1030, device=device), torch.rand(2, device=device)
    addend = addend_shape and torch.randn(addend_shape, device=device, dtype=dtype)
    actual, expected = torch.full((2, 3, 1030), torch.nan, device=device, dtype=dtype)
    kernels.finish_product(product, scales[0], scales[1], addend, actual)
    reference.finish_product(product, scales[0], scales[1], addend, expected)
    assert_same(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", [kernels, reference], ids=["triton", "pytorch"])
@pytest.mark.parametrize("weight", [False, True], ids=["activation", "weight"])
def test_nvfp4_equals_transformer_engines_reference(implementation, weight):
    te = import_module("transformer_engine.pytorch.custom_recipes.reference_nvfp4")
    theirs = te.NVFP4QuantizerRef(
        te.reference_utils.Fp4Formats.E2M1, quant_tile_shape=(16 if weight else 1, 16), with_rht=not weight
    )
    for name, x in awkward_matrices(330 if weight else 336, 1100, device="cuda").items():
        result = theirs.quantize(x)
        for axis, data, scales, amax in (
            (1, result.data, result.scale, result.global_amax_row),
            (0, result.data_t, result.scale_t, result.global_amax_col),
        ):
            elements = te.cast_from_fp4x2(data, torch.float32)
            scales = scales.float().repeat_interleave(16, dim=1)[: len(elements), : elements.shape[1]]
            fmt = replace(NVFP4, square=weight, hadamard=not weight and axis == 0)
            ours = implementation.quantize(x, fmt, axis)
            assert_same(ours.values.float().movedim(axis, 1), elements * scales, name)
            torch.testing.assert_close(ours.scale, amax[0] / (6 * 448), rtol=2e-7, atol=1e-44)


@pytest.mark.gpu
@pytest.mark.parametrize("fmt", [Format("tensor", E4M3), Format("block", E4M3), Format("block", E4M3, True)])
def test_hopper_formats_equal_transformer_engines_kernels(fmt):
    te = import_module("transformer_engine.pytorch")
    e4m3 = import_module("transformer_engine.pytorch.constants").DType.kFloat8E4M3
    if fmt.scaling == "tensor":
        theirs = te.Float8CurrentScalingQuantizer(e4m3, device="cuda")
    else:
        theirs = te.Float8BlockQuantizer(
            e4m3, rowwise=True, columnwise=True, force_pow_2_scales=True, block_scaling_dim=1 + fmt.square
        )
    matrices = awkward_matrices(256, 384, device="cuda")
    for name, x in matrices.items():
        assert_same(quantize(x, fmt, 1).dequantize(), theirs(x).dequantize(dtype=torch.float32), name)


@pytest.mark.gpu
@pytest.mark.parametrize("fmt", [MXFP8, NVFP4])
def test_gpu_product_is_the_exact_product_rounded_once(fmt):
    torch.manual_seed(0)
    a, b = (quantize(torch.randn(512, 1024, device="cuda").bfloat16(), fmt, 1) for _ in range(2))
    exact = a.dequantize().double() @ b.dequantize().double().t()
    assert (matmul(a, b.t()) != exact.bfloat16()).float().mean() < 5e-3
    total = torch.ones(512, 512, device="cuda")
    torch.testing.assert_close(matmul(a, b.t(), total, total), (exact + 1).float(), rtol=1e-5, atol=2e-4)


@pytest.mark.gpu
def test_mxfp8_equals_transformer_engines_kernel():
    if torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("needs Blackwell: on Hopper, Transformer Engine's MXFP8 quantizer gives zeros")
    te = import_module("transformer_engine.pytorch")
    theirs = te.MXFP8Quantizer(import_module("transformer_engine.pytorch.constants").DType.kFloat8E4M3)
    for name, x in awkward_matrices(256, 384, device="cuda").items():
        parts = theirs(x).get_metadata()
        for axis, layout in ((1, "rowwise"), (0, "columnwise")):
            scales = (parts[f"{layout}_scale_inv"].double() - 127).exp2().repeat_interleave(32, dim=axis)
            elements = parts[f"{layout}_data"].view(torch.float8_e4m3fn).double()
            assert_same(quantize(x, MXFP8, axis).values, (elements * scales[:256, :384]).bfloat16(), name)
