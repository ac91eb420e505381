from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from closeness import error, wide

from train_kernels import block_gemm, blockwise, fp8, layout, packing
from train_kernels.experts import Fp8, Fp8Weights, run_experts
from train_kernels.grouped_gemm import add_weight_gradients
from train_kernels.launch import Stack
from train_kernels.permute import permute_reference

# tokens, experts, routes, width, inner width
SHAPES = {
    "odd": (171, 5, 2, 80, 48),
    "wide": (40, 3, 2, 272, 144),
    "one token": (1, 3, 1, 16, 16),
    "blocks": (40, 3, 2, 384, 128),
    "wide blocks": (40, 3, 2, 512, 256),
}


def skewed_routing(tokens, experts, routes, device):
    """Expert 0 gets nearly every token and expert 1 none. A few routes are dropped."""
    scores = torch.rand(tokens, experts)
    scores[:, 0] += 0.8
    scores[:, 1] = -1
    routing_map = torch.zeros(tokens, experts, dtype=torch.bool).scatter(1, scores.topk(routes).indices, True)
    routing_map[5::17, 0] = False
    return routing_map.to(device), (torch.rand(tokens, experts) * routing_map).to(device)


def scattered(experts, height, width, dtype, device):
    """Matrices in reverse order and with uneven gaps, as in Megatron's buffers."""
    buffer = torch.randn(experts * (height * width + 64 * experts)).mul(width**-0.5).to(device, dtype)
    starts = [expert * height * width + 64 * expert**2 for expert in reversed(range(experts))]
    return [buffer[start : start + height * width].view(height, width) for start in starts]


def parameters(experts, height, width, dtype, device):
    weights = [weight.requires_grad_() for weight in scattered(experts, height, width, dtype, device)]
    for weight, total in zip(weights, scattered(experts, height, width, torch.float32, device), strict=True):
        weight.main_grad = total
    return weights


def every_expert_on_every_token(tokens, probs, up, down, gated):
    out = 0
    for expert, prob in enumerate(probs.T):
        hidden = tokens @ up[expert].T
        gate, linear = hidden.chunk(2, 1)
        out += prob[:, None] * (F.silu(gate) * linear if gated else F.relu(hidden) ** 2) @ down[expert].T
    return out


def quantize(weights, skip=None, in_blocks=False):
    (height, width), first = weights[0].shape, weights[0]
    data = first.new_zeros(len(weights), height, width, dtype=torch.float8_e4m3fn)
    shape = (-(-height // 128), -(-width // 128)) if in_blocks else (1,)
    scales = first.new_zeros(len(weights), *shape, dtype=torch.float32)
    copies = data, data.mT.contiguous(), scales
    with torch.no_grad():
        (blockwise if in_blocks else fp8).quantize_weights(*copies, Stack.of(weights), skip)
    return Fp8Weights(*(Stack.of(copy.unbind()) for copy in (*copies, scales.mT if in_blocks else scales)))


def envelope(tokens, dtype):
    """As they arrive from another rank."""
    rows = torch.arange(len(tokens), dtype=torch.int32, device=tokens.device).unsqueeze(1)
    out = torch.empty_like(tokens)
    packing.contents(out).copy_(packing.scatter(tokens, rows, len(tokens), dtype))
    return out


E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize(
    ("shape", "gated", "dtype", "gradient_dtype", "bound", "options"),
    [
        ("odd", True, torch.float32, None, 1e-5, ""),
        ("one token", False, torch.float32, None, 1e-5, ""),
        ("wide", True, torch.bfloat16, None, 1e-2, "delayed"),
        ("wide", True, torch.bfloat16, None, 1e-2, "gather"),
        ("odd", False, torch.float32, None, 1e-5, "gather delayed"),
        ("odd", False, torch.bfloat16, None, 1e-2, "aligned"),
        ("odd", True, torch.bfloat16, E5M2, 0.13, "packed delayed"),
        ("wide", False, torch.bfloat16, E4M3, 0.1, ""),
        ("blocks", True, torch.bfloat16, E4M3, 0.1, "packed blocks"),
        ("wide blocks", True, torch.bfloat16, E5M2, 0.13, "blocks"),
        ("blocks", False, torch.bfloat16, E5M2, 0.13, "aligned blocks"),
    ],
)
def test_output_and_gradients_match_float64(
    device, shape, gated, dtype, gradient_dtype, bound, options, monkeypatch
):
    if device.type == "cpu":  # Gluon has no interpreter.
        monkeypatch.setattr(block_gemm, "multiply", block_gemm.multiply_reference)
        monkeypatch.setattr(block_gemm, "add_weight_gradients", block_gemm.add_weight_gradients_reference)
    count, experts, routes, width, inner = SHAPES[shape]
    routing_map, probs = skewed_routing(count, experts, routes, device)
    tokens, grad = torch.randn(2, count, width).to(device, dtype)
    up = parameters(experts, inner * (1 + gated), width, dtype, device)
    down = parameters(experts, width, inner, dtype, device)
    if "blocks" in options:  # Neighbouring blocks must not share a scale.
        tokens[:, :128] *= 0.25
        grad[:, 128:] *= 8
        up[0].data[:128, 128:] *= 4
    before = [weight.main_grad.clone() for weight in up + down]

    exact = [wide(tensor) for tensor in (tokens, probs, torch.stack(up), torch.stack(down))]
    expected = every_expert_on_every_token(exact[0], exact[1] * routing_map, *exact[2:], gated)
    expected.backward(grad.double())

    rows, in_blocks, later = layout.from_routing_map(routing_map, routes), "blocks" in options, []
    if "packed" in options:
        rows = replace(layout.from_routing_map(routing_map, routes, rows.counts.tolist()), packed=True)
        tokens, grad = envelope(tokens, E4M3), envelope(grad, gradient_dtype)
    inputs = tokens.requires_grad_(), probs.requires_grad_()
    if "aligned" in options:  # What HybridEP does around the experts.
        route = rows.row_route[: rows.used_rows.item()].long()
        sent = F.one_hot(route // experts + 1, count + 1)[:, 1:].to(dtype)
        inputs = sent @ tokens, F.pad(probs.flatten(), (0, 1))[route].unsqueeze(1)
        rows = layout.from_aligned(rows.starts.diff().cpu(), len(route), device)
    quantized = gradient_dtype and Fp8(*(quantize(w, None, in_blocks) for w in (up, down)), gradient_dtype)
    defer = later.append if "delayed" in options else None
    out = run_experts(
        *inputs, rows, up, down, gated=gated, quantized=quantized, defer=defer, shares_gpu=bool(defer),
        gather="gather" in options,
    )  # fmt: skip
    out = sent.T @ out if "aligned" in options else out
    out.backward(grad)
    if defer:
        assert all(torch.equal(weight.main_grad, old) for weight, old in zip(up + down, before, strict=True))
        for work in later:
            work()

    added = [weight.main_grad - old for weight, old in zip(up + down, before, strict=True)]
    assert error(out, expected) < bound
    assert error(tokens.grad, exact[0].grad) < bound
    assert error(probs.grad, exact[1].grad) < bound
    assert error(torch.stack(added[:experts]), exact[2].grad) < bound
    assert error(torch.stack(added[experts:]), exact[3].grad) < bound
    assert not added[1].any(), "the empty expert's gradient changed"


@pytest.mark.parametrize(("tokens", "experts", "unit"), [(600, 5, 128), (70, 130, 1), (0, 3, 128)])
def test_routes_are_sorted_by_expert_in_order_of_arrival(device, tokens, experts, unit):
    routing_map, _ = skewed_routing(tokens, experts, 3, device)
    rows = layout.arrange(routing_map, 3, 3 * tokens + experts * unit, unit)
    places = []
    for expert, column in enumerate(routing_map.T.tolist()):
        assert (rows.starts[expert], rows.counts[expert]) == (len(places), sum(column))
        places += [token * experts + expert for token, taken in enumerate(column) if taken]
        places += [-1] * (-len(places) % unit)
    assert rows.row_route.tolist() == places + [-1] * (rows.rows - len(places))
    for token, own in enumerate(rows.route_row.tolist()):
        found = [places[row] - token * experts for row in own if row >= 0]
        assert found == routing_map[token].nonzero().flatten().tolist()


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_a_packed_token_is_not_rounded_again_on_arrival(device, dtype):
    sizes = torch.rand(9, 1) + 1
    tokens = (torch.randn(9, 272).sign() * (torch.rand(9, 272) + 0.1) * sizes).to(device, torch.bfloat16)
    data, scales = packing.unpack(packing.contents(envelope(tokens, dtype)), 272, dtype)
    sent = data.float() * scales.repeat_interleave(128, 1)[:, :272]
    assert error(sent, tokens) < (0.03 if dtype == E4M3 else 0.06)

    rows, amax = layout.single(9, device), scales.max().float().view(1) * torch.finfo(dtype).max
    whole = fp8.quantize(data, amax, dtype, rows, permute=True, scales=scales)
    assert error(whole.data[:9].float() * whole.scale, sent) < 1e-6
    blocks = blockwise.quantize(data, dtype, rows, permute=True, scales=scales)
    assert torch.equal((blocks.transposed[0].float().T * blocks.transposed_scales[0])[:9], sent)


def test_a_rank_that_receives_no_token_adds_no_gradient(device):
    up, down = parameters(2, 32, 16, torch.float32, device), parameters(2, 16, 16, torch.float32, device)
    before = up[0].main_grad.clone()
    tokens = torch.zeros(0, 16, device=device, requires_grad=True)
    rows = layout.from_chunks(torch.zeros(3, 2, device=device), 0)
    run_experts(tokens, tokens.new_zeros(0, 1), rows, up, down, gated=True).sum().backward()
    assert tokens.grad.shape == (0, 16)
    assert torch.equal(up[0].main_grad, before)
    assert up[0].grad is not None, "Megatron's hook would never start the reduction"


def test_chunks_from_several_senders_are_sorted_by_expert_in_order_of_arrival():
    rows = layout.from_chunks(torch.tensor([[2, 0, 129], [1, 0, 0], [0, 0, 2]]), 134)
    assert rows.starts.tolist() == [0, 128, 128, 384]
    assert rows.tile_expert[:3].tolist() == [0, 2, 2]
    assert rows.route_row.flatten().tolist() == [0, 1, *range(128, 257), 2, 257, 258]
    assert rows.row_route[:4].tolist() == [0, 1, 131, -1]


def test_the_row_bound_holds_when_every_expert_spills_into_a_new_tile():
    rows = layout.from_chunks(torch.full((1, 7), layout.TILE + 1), 7 * (layout.TILE + 1))
    assert rows.used_rows.item() == 14 * layout.TILE == rows.rows


def test_each_weight_gets_its_own_scale_unless_skipped(device):
    weights = scattered(3, 144, 80, torch.bfloat16, device)
    weights[1] *= 1000
    weights[2] *= 0
    quantized = quantize(weights, skip=torch.zeros(1, device=device))
    for weight, data, transposed, scale in zip(
        weights, *(part.tensors for part in quantized[:3]), strict=True
    ):
        assert error(data.float() * scale, weight) < 0.03
        assert torch.equal(transposed.float(), data.float().T)
    assert not quantize(weights, skip=torch.ones(1, device=device)).data.base.float().any()


@pytest.mark.parametrize(("in_fp8", "tokens"), [(False, 4200), (True, 4200), (True, 8300)])
def test_a_bf16_weight_gradient_is_rounded_once(device, in_fp8, tokens):
    counts = [tokens - 7, 7]
    rows = layout.from_chunks(torch.tensor([counts], device=device), tokens)
    # Every product and sum of these is exact, even in the short accumulator of FP8.
    grad, inputs = torch.randint(-4, 5, (2, tokens, 16)).to(device, torch.bfloat16)
    totals = (torch.randn(2, 16, 16) * 300).to(device, torch.bfloat16)
    products = [
        a.float().T @ b.float() for a, b in zip(grad.split(counts), inputs.split(counts), strict=True)
    ]
    expected = (totals + torch.stack(products)).bfloat16()

    operands, scales = [permute_reference(x, rows) for x in (grad, inputs)], ()
    if in_fp8:
        amax, *scales = torch.tensor([[448.0], [1.0], [1.0]], device=device)
        operands = [fp8.quantize_reference(x, amax, E4M3, rows).transposed for x in operands]
    add_weight_gradients(*operands, Stack.of(totals.unbind()), rows, *scales)
    assert torch.equal(totals, expected)


def test_a_long_fp8_weight_gradient_is_summed_in_parts(device):
    counts = [33 * layout.TILE - 5, 7]
    rows = layout.from_chunks(torch.tensor([counts], device=device), sum(counts))
    grad, inputs = torch.randint(-4, 5, (2, sum(counts), 16)).to(device, torch.bfloat16)
    amax = torch.tensor([448.0], device=device)  # a scale of one, so that every product is exact
    operands = (
        fp8.quantize(x, amax, torch.float8_e4m3fn, rows, permute=True).transposed for x in (grad, inputs)
    )
    totals = torch.zeros(2, 16, 16, device=device)
    add_weight_gradients(*operands, Stack.of(totals.unbind()), rows, *torch.ones(2, 1, device=device))
    for total, left, right in zip(totals, grad.split(counts), inputs.split(counts), strict=True):
        assert error(total, left.double().T @ right.double()) < 1e-3
