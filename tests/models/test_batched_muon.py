"""Muon in batches moves every parameter as stock Muon does."""

import pytest

from support.ranks import accepted_job, on_ranks

JOB = (
    "data=mock", "seq_length=16", "global_batch_size=4", "micro_batch_size=1", "gpus=2",
    "model.num_layers=2", "model.hidden_size=32", "model.ffn_hidden_size=48", "model.vocab_size=128",
    "model.num_attention_heads=4", "model.num_query_groups=2", "model.num_moe_experts=8",
    "optim.lr=1e-2", "optim.schedule=constant", "optimizer=muon",
)  # fmt: skip
SPLIT = ("parallel.tp=2", "parallel.ep=2", "parallel.etp=1")
WIDE = ("proxy=tiny", "model.hidden_size=256", "model.ffn_hidden_size=384", "graphs=none")
OURS, STOCK, EXACT = "kernels.use=[muon]", "kernels=stock", "++megatron.muon_fp32_matmul_prec=highest"


def _changes(job):
    """Of each parameter, over three steps on random gradients."""
    import torch

    from train.engine.build import build_model, build_optimizer, distribute

    (model,) = distribute(job, build_model(job))
    optimizer = build_optimizer(job, [model])
    first = [parameter.detach().double() for parameter in model.parameters()]
    torch.manual_seed(0)
    for _ in range(3):
        optimizer.zero_grad()
        for parameter in model.parameters():
            parameter.main_grad.normal_()
        optimizer.step()
    return [now.detach().double() - old for now, old in zip(model.parameters(), first, strict=True)]


def _errors(_, reference, *jobs):
    """The sizes of our batches, and for each job its parameters' errors against the reference."""
    from train_models.fused import muon

    batches, update = [], muon._update
    muon._update = lambda *arguments: (batches.append(len(arguments[-1])), update(*arguments))
    expected = _changes(reference)
    assert all(change.any() for change in expected)
    return batches, *(
        [float((a - b).norm() / a.norm()) for a, b in zip(expected, _changes(job), strict=True)]
        for job in jobs
    )


def test_experts_are_batched_and_matrices_that_tp_splits_are_not():
    job = ("hw=cpu", *JOB, *SPLIT, EXACT)

    for batches, errors in on_ranks(job, _errors, accepted_job(*job, STOCK), accepted_job(*job, OURS)):
        assert batches == [8, 8] * 3  # Four experts in each of two layers, for each of their two matrices.
        assert max(errors) < 1e-4


@pytest.mark.parametrize(
    "setting",
    [
        ("hw=cpu",),
        pytest.param(WIDE, marks=pytest.mark.gpu),
        pytest.param((*WIDE, *SPLIT), marks=pytest.mark.gpu),
    ],
    ids=["cpu ranks", "nccl ranks", "nccl ranks with tp and ep"],
)
def test_in_bf16_each_ranks_weights_are_as_near_to_the_exact_update_as_stocks(setting):
    job = (*JOB, "precision=bf16", "++megatron.overlap_param_gather=false", *setting)
    jobs = accepted_job(*job, STOCK, EXACT), accepted_job(*job, STOCK), accepted_job(*job, OURS)

    for batches, stocks, ours in on_ranks(job, _errors, *jobs):
        print(f"batches {batches}; largest errors: stock {max(stocks):.4f}, ours {max(ours):.4f}")
        assert batches and ours != stocks
        assert all(mine <= 1.25 * theirs + 1e-3 for mine, theirs in zip(ours, stocks, strict=True))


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
