import pytest
import torch
from closeness import error, wide
from offline import SHARED_BYTES, compile_for, hopper_report

from train_kernels import attention
from train_kernels.attention import attention_backward, backward, causal_attention, locate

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


def in_float64(queries, keys, values, grad, lengths=None):
    """The output, the log-sum-exps, and the three gradients, by autograd."""
    leaves = [wide(tensor) for tensor in (queries, keys, values)]
    q, k, v = (t.repeat_interleave(queries.shape[2] // t.shape[2], 2) for t in leaves)
    future = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).triu(1)
    if lengths:
        document = torch.repeat_interleave(torch.tensor(lengths, device=q.device)).view(-1, 1, len(q), 1)
        future = future | (document != document.mT)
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


def bounds(lengths, device, spare=0):
    """A graph's fixed number of documents is made up with empty ones."""
    return torch.tensor([0, *lengths, *[0] * spare], device=device).cumsum(0).int()


def assert_masked_passes_match(device, shape, lengths):
    *inputs, grad = operands(device, *shape)
    exact_out, _, expected = in_float64(*inputs, grad, lengths)
    out = causal_attention(*(t.requires_grad_() for t in inputs), SCALE, bounds(lengths, device, spare=3))
    found = out, *torch.autograd.grad(out, inputs, grad)
    for actual, exact in zip(found, (exact_out, *expected), strict=True):
        for rows, exact_rows in zip(actual.split(64), exact.split(64), strict=True):
            assert error(rows, exact_rows) < 1e-2 or (rows - exact_rows).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [
        ((70, 2, 2, 1, 128), [1, 1, 62, 6, 70]),
        ((530, 2, 2, 1, 128), [3, 420, 107, 128, 64, 1, 337]),
        ((384, 1, 2, 2, 192), [129, 254, 1]),
    ],
)
def test_a_token_sees_only_its_document(device, shape, lengths, monkeypatch):
    if device.type == "cpu":  # Gluon has no interpreter.
        monkeypatch.setattr(attention, "attention_backward", backward.attention_backward_reference)
    assert_masked_passes_match(device, shape, lengths)


def test_the_zeros_of_a_graphs_warm_up_keep_every_walk_within_its_row():
    starts, ends = locate(torch.zeros(9, dtype=torch.int32), 200, 3)
    token = torch.arange(256).clamp(max=199)
    assert ((starts >= 0) & (starts <= token) & (token < ends) & (ends <= 200)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2048, 3, 16, 4, 128), (1100, 5, 12, 6, 128), (1024, 2, 34, 17, 192)])
def test_documents_of_any_length_when_programs_walk_several_heads(shape):
    length, batch, lengths = *shape[:2], []
    for row in range(batch):
        cuts = torch.randperm(length - 1, generator=torch.Generator().manual_seed(row))[: 3**row] + 1
        lengths += torch.tensor([0, *sorted(cuts.tolist()), length]).diff().tolist()
    assert_masked_passes_match("cuda", shape, lengths)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("width", [128, 192])
def test_it_compiles_for_hopper_and_keeps_its_sums_in_registers(width, masked, monkeypatch, tmp_path):
    compiled = compile_for(90, monkeypatch)
    monkeypatch.setattr(backward, "multiprocessors", lambda device: 1)
    queries, keys, values, grad = operands("cpu", 256, 1, 4, 2, width)
    documents = locate(bounds([256], "cpu"), 256, 1) if masked else None
    attention_backward(grad, queries, keys, values, grad, torch.zeros(1, 4, 256), SCALE, documents)
    if masked:
        attention.attend_within(queries, keys, values, SCALE, documents)

    for kernel in compiled[1::2]:  # The backward loop, and the masked forward pass.
        spilled, report = hopper_report(kernel, tmp_path)
        assert kernel.metadata.shared <= SHARED_BYTES
        assert spilled <= 32  # a few values, outside the loop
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
