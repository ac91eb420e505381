"""The kernels that are not Hopper's own compile for Blackwell too."""

import torch
from offline import SHARED_BYTES, compile_for

from train_kernels import (
    activation,
    adam,
    block_activation,
    blockwise,
    cross_entropy,
    delayed,
    fp8,
    layout,
    muon,
    packing,
    permute,
)
from train_kernels.launch import Stack

E4M3 = torch.float8_e4m3fn


def launch_each():
    tokens, one = torch.zeros(64, 256, dtype=torch.bfloat16), torch.ones(1)
    rows = layout.arrange(torch.zeros(64, 4, dtype=torch.bool), 2, 512, layout.TILE)
    hidden, routing = permute.permute(tokens, rows), activation.Routing(rows, torch.zeros(64, 4))
    permute.unpermute(hidden, rows.route_row)
    activation.activate_backward(activation.activate(hidden, True, routing).values, hidden, True, routing)
    delayed.swiglu_to_fp8(hidden, delayed.DelayedScale(one, one, E4M3))

    data, scales = packing.unpack(packing.scatter(tokens, rows.route_row, 128, E4M3), 256, E4M3)
    fp8.quantize(data, fp8.find_amax(tokens), E4M3, rows, permute=True, scales=scales)
    blockwise.quantize(data, E4M3, rows, permute=True, scales=scales)
    block_activation.activate_to_blocks(hidden, True, E4M3, routing, hidden[:, :128].contiguous())
    copy = torch.zeros(1, 64, 256, dtype=E4M3)
    blockwise.quantize_weights(copy, copy, torch.zeros(1, 1, 2), Stack.of([tokens]))

    labels, weights = torch.zeros(64, dtype=torch.int64), torch.zeros(64)
    cross_entropy.differentiate_fp8(
        tokens, labels, weights, cross_entropy.measure(tokens, labels, weights)[0]
    )
    flat = tokens.flatten()
    shards = [adam.Shard(*[flat.float()] * 4, flat), adam.Shard(flat.view(torch.int16), *[flat] * 4)]
    adam.adamw(one, shards, adam.Step(1, 0.1, (0.9, 0.95), 1e-8, 0.1))
    directions = muon.advance(tokens[None], [flat.float()], [flat.float()], 0.9, True)
    muon.descend(muon.orthogonalize(directions, [(1.5, -0.5, 0.0)]), [flat.float()], 1.0, 0.1)


def test_they_compile_for_sm_100(monkeypatch):
    compiled = compile_for(100, monkeypatch)
    launch_each()
    assert len(compiled) == 22
    for kernel in compiled:
        assert ".target sm_100" in kernel.asm["ptx"], kernel.name
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name
