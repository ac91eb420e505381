import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from closeness import error, wide
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from train_kernels import launch
from train_kernels.attention import attention_backward, backward, causal_attention

SCALE = 0.11
SHAPES = [  # sequence, batch, heads, groups, channels
    (1, 1, 2, 1, 128),
    (64, 3, 3, 3, 192),
    (130, 1, 6, 2, 128),
    (200, 7, 3, 3, 192),
    (257, 2, 4, 2, 192),
]


def operands(device, length, batch, heads, groups, width):
    sizes = (heads, width), (groups, width), (groups, 128), (heads, 128)
    return [torch.randn(length, batch, *size).to(device, torch.bfloat16) for size in sizes]


def in_float64(queries, keys, values, grad):
    """The output, the log-sum-exps, and the three gradients, by autograd."""
    leaves = [wide(tensor) for tensor in (queries, keys, values)]
    q, k, v = (t.repeat_interleave(queries.shape[2] // t.shape[2], 2) for t in leaves)
    future = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).triu(1)
    scores = (torch.einsum("qbhc,kbhc->bhqk", q, k) * SCALE).masked_fill(future, -torch.inf)
    out = torch.einsum("bhqk,kbhc->qbhc", scores.softmax(-1), v)
    return out.detach(), scores.logsumexp(-1).detach(), torch.autograd.grad(out, leaves, grad.double())


def assert_gradients_match(device, shape):
    queries, keys, values, grad = operands(device, *shape)
    out, log_sums, expected = in_float64(queries, keys, values, grad)
    found = attention_backward(grad, queries, keys, values, out.bfloat16(), log_sums.float(), SCALE)
    for actual, exact in zip(found, expected, strict=True):
        assert actual.shape == exact.shape
        # Each block of rows by itself, since the first rows' gradients dwarf the last rows'.
        for rows, exact_rows in zip(actual.split(64), exact.split(64), strict=True):
            assert error(rows, exact_rows) < 1e-2 or (rows - exact_rows).abs().max() < 1e-5


@pytest.fixture
def compiled_or_reference(device, request):
    if request.node.callspec.params["device"] == "interpreted":
        pytest.skip("Gluon has no interpreter")
    return device


@pytest.mark.parametrize("shape", SHAPES)
def test_gradients_match_float64(compiled_or_reference, shape):
    assert_gradients_match(compiled_or_reference, shape)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1100, 5, 12, 6, 128), (2048, 1, 16, 4, 128), (1024, 2, 34, 17, 192)])
def test_gradients_match_float64_when_programs_walk_several_heads(shape):
    assert_gradients_match("cuda", shape)


@pytest.mark.parametrize("shape", SHAPES[2:4])
def test_both_passes_match_float64(compiled_or_reference, shape):
    *inputs, grad = operands(compiled_or_reference, *shape)
    exact_out, _, expected = in_float64(*inputs, grad)
    out = causal_attention(*(tensor.requires_grad_() for tensor in inputs), SCALE)
    assert out.is_contiguous()
    assert error(out, exact_out) < 5e-3
    assert all(
        error(*pair) < 1e-2 for pair in zip(torch.autograd.grad(out, inputs, grad), expected, strict=True)
    )


@pytest.mark.parametrize("width", [128, 192])
def test_it_compiles_for_hopper_and_keeps_its_sums_in_registers(width, monkeypatch, tmp_path):
    target = GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: "offline",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    compiled, run = [], JITFunction.run
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "runs_triton", lambda tensor: True)
    monkeypatch.setattr(backward, "multiprocessors", lambda device: 1)
    monkeypatch.setattr(JITFunction, "run", lambda *a, **k: compiled.append(run(*a, **k | {"warmup": True})))
    queries, keys, values, grad = operands("cpu", 256, 1, 4, 2, width)
    attention_backward(grad, queries, keys, values, grad, torch.zeros(1, 4, 256), SCALE)

    _, loop, _ = compiled
    (tmp_path / "loop.ptx").write_text(loop.asm["ptx"])
    command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", "loop.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert loop.metadata.shared <= 227 * 1024
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 32  # a few values, outside the loop
    assert "serialized" not in report


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(256, 3, 4, 2, 128), (2048, 2, 32, 8, 128), (1024, 1, 64, 64, 192)])
def test_no_race_shows_in_many_runs(shape):
    *inputs, grad = operands("cuda", *shape)
    out = causal_attention(*(tensor.requires_grad_() for tensor in inputs), SCALE)
    first_queries, *first = torch.autograd.grad(out, inputs, grad, retain_graph=True)
    for _ in range(300):
        queries, *rest = torch.autograd.grad(out, inputs, grad, retain_graph=True)
        assert all(map(torch.equal, rest, first))
        torch.testing.assert_close(queries, first_queries, rtol=1e-2, atol=1e-4)  # The order of sums varies.
