"""Muon in batches moves every parameter as stock Muon does."""

import pytest

from support.ranks import on_ranks

JOB = (
    "hw=cpu", "data=mock", "seq_length=16", "global_batch_size=4", "micro_batch_size=1", "gpus=2",
    "model.num_layers=2", "model.hidden_size=32", "model.ffn_hidden_size=48", "model.vocab_size=128",
    "model.num_attention_heads=4", "model.num_query_groups=2", "model.num_moe_experts=8",
    "parallel.tp=2", "parallel.ep=2", "parallel.etp=1", "optim.lr=1e-2", "optim.schedule=constant",
    "optimizer=muon", "++megatron.muon_fp32_matmul_prec=highest", "kernels.use=[muon]",
)  # fmt: skip


def _against_stock(job):
    from dataclasses import replace

    import torch

    from train.engine.build import build_model, build_optimizer, distribute
    from train_models.fused import muon

    batches, update, changes = [], muon._update, []
    muon._update = lambda *arguments: (batches.append(len(arguments[-1])), update(*arguments))
    for use in ([], ["muon"]):
        own = replace(job, config=replace(job.config, kernels=replace(job.config.kernels, use=use)))
        (model,) = distribute(own, build_model(own))
        optimizer, first = build_optimizer(own, [model]), [p.detach().clone() for p in model.parameters()]
        torch.manual_seed(0)
        for _ in range(3):
            optimizer.zero_grad()
            for parameter in model.parameters():
                parameter.main_grad.normal_()
            optimizer.step()
        changes.append([p.detach() - old for p, old in zip(model.parameters(), first, strict=True)])
    return batches, max(float((a - b).norm() / a.norm()) for a, b in zip(*changes, strict=True))


def test_experts_are_batched_and_matrices_that_tp_splits_are_not():
    for batches, error in on_ranks(JOB, _against_stock):
        assert batches == [8, 8] * 3  # Four experts in each of two layers, for each of their two matrices.
        assert error < 1e-4


@pytest.mark.parametrize("kind", ["simple", "quintic", "polar_express", "cans", "aol", "deepseekv4"])
def test_the_steps_are_those_of_emerging_optimizers_beyond_the_end_of_each_list(kind):
    from types import SimpleNamespace

    import torch
    from emerging_optimizers.orthogonalized_optimizers.muon_utils import newton_schulz

    from train_kernels import muon
    from train_models.upstream.batched_muon import coefficients

    matrices = torch.randn(2, 24, 16, generator=torch.Generator().manual_seed(0))
    steps = coefficients(SimpleNamespace(muon_coefficient_type=kind, muon_num_ns_steps=11))
    ours = muon.orthogonalize(muon.Directions(matrices, matrices.norm(dim=(1, 2))), steps)
    torch.testing.assert_close(ours, newton_schulz(matrices, 11, kind), atol=1e-3, rtol=0)
