import json
from dataclasses import replace

import pytest

import train
from support.ranks import run_ranks
from train.actions.rehearse import action
from train.actions.rehearse.adapt import for_one_rank
from train.checks import conflicts
from train.config.schema import Machine
from train.worker import busy
from train.worker.busy import STAND_IN, Span, split_step
from train.worker.rehearsal import measure

TINY = (
    "action=rehearse", "model=qwen3_30b_a3b", "hw=cpu", "proxy=tiny", "seq_length=32", "micro_batch_size=1",
    "gpus=16", "global_batch_size=256", "parallel.tp=2", "parallel.pp=2", "parallel.ep=4", "rehearse.steps=1",
)  # fmt: skip


def _on(hw, *overrides):
    """The plan and its rehearsal on a machine with one such GPU."""
    machine = Machine(replace(train.compose(f"hw={hw}").hw, local=True), 1, True)
    config = train.compose(*overrides)
    plan = train.plan(replace(config, context=replace(config.context, machine=machine)))
    return plan, for_one_rank(plan.job, machine)


@pytest.mark.parametrize("stage", [0, 1])
def test_one_rank_trains_alone_with_finite_gradients(stage, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(action, "_measure", lambda job, folder: run_ranks(1, measure, job, folder)[0])
    assert action.main(train.compose(*TINY, f"rehearse.stage={stage}", f"hydra.run.dir={tmp_path}")) == 0
    record = json.loads((tmp_path / "rehearsal.json").read_text())
    assert (record["stage"], record["micro_batches"]) == (stage, 4)
    assert 0 < record["measured"]["grad_norm"] < 1e3
    assert record["measured"]["parameters"] == record["predicted"]["parameters"]
    assert "global_batch_size 256 -> 16" in capsys.readouterr().out


def _receive_from_nobody():
    import torch
    import torch.distributed as dist

    from train.worker import fake_peers

    fake_peers.join_fake_world(1, 4)
    loads, gathered = torch.tensor([5, 1, 9, 2, 0, 7, 3, 3]), torch.empty(32, dtype=torch.int64)
    dist.all_gather_into_tensor(gathered, loads)
    weights = torch.arange(8.0)
    dist.all_gather_into_tensor(weights, weights[2:4])
    received, exchanged, scattered = (torch.full((size,), torch.nan) for size in (6, 7, 2))
    dist.irecv(received, 0).wait()
    dist.all_to_all_single(exchanged, torch.ones(4), [1, 2, 3, 1], [1, 1, 1, 1])
    dist.reduce_scatter_tensor(scattered, torch.arange(8.0))
    maxima, label_logits = torch.tensor([0.0, 0.25]), torch.empty(8)
    dist.all_reduce(maxima, dist.ReduceOp.MAX)
    dist.all_gather_into_tensor(label_logits, torch.tensor([-torch.inf, 3.0]))
    found = (gathered.view(4, 8), weights, received, exchanged, scattered, maxima, label_logits)
    return [each.tolist() for each in found]


def test_the_stand_in_peers_send_finite_values_and_as_many_tokens_as_they_get():
    loads, weights, received, exchanged, scattered, maxima, logits = run_ranks(1, _receive_from_nobody)[0]
    assert 0.05 < maxima[0] < maxima[1] == 0.25, "another rank's FP8 weight needs a scale too"
    assert logits == [0, 3] * 4, "a label in another rank's vocabulary must not make the loss infinite"
    assert [peer[2:4] for peer in loads] == [[5, 1], [9, 2], [0, 7], [3, 3]]
    assert weights == list(range(8))
    assert all(0 < abs(value) < 1 for value in received)
    assert (exchanged, scattered) == ([1] * 7, [2, 3])


def test_what_hopper_cannot_run_is_adapted_and_listed():
    plan, job = _on("h100", "model=deepseek_v3", "hw=gb200", "precision=fp8_mx")
    listed = {change.key: (change.old, change.new) for change in job.changes}
    assert listed["megatron.fp8_recipe"] == ("mxfp8", "tensorwise")
    assert listed["megatron.moe_token_dispatcher_type"] == ("flex", "alltoall")
    assert listed["graphs.impl"] == ("full_iteration", "none")
    assert (job.config.parallel, job.stages, job.gpus) == (plan.job.config.parallel, plan.job.stages, 256)
    assert job.config.rehearse.stage == plan.memory.fullest.rank
    assert not conflicts(job)


def test_fewer_micro_batches_leave_the_peak_as_it_is():
    plan, job = _on("h100", "model=llama3_70b", "hw=h100", "precision=fp8_cs")
    assert job.num_microbatches < plan.job.num_microbatches
    assert action.predicted(job)["peak_gib"] == pytest.approx(plan.memory.fullest.peak_gib)


@pytest.mark.parametrize(
    ("measured", "fits", "words"),
    [
        ({"out_of_memory": False, "peak_gib": 60.0}, True, "fits a H100"),
        ({"out_of_memory": False, "peak_gib": 79.0}, False, "does not fit a H100"),
        ({"out_of_memory": True, "peak_gib": 139.0}, False, "does not fit this H200"),
    ],
)
def test_the_verdict_is_about_the_jobs_own_gpu(measured, fits, words):
    plan, job = _on("h200", "model=llama3_8b", "hw=h100")
    content = action.report(plan.job, job, measured)
    assert content["fits"] is fits
    assert words in action.verdict(plan.job, job, content)


def test_a_graphs_buffers_that_are_part_of_the_measured_peak_are_not_counted_again():
    rank = ("model=qwen3_235b_a22b", "hw=h100", "precision=fp8_cs", "recipe=fast", "kernels=stock")
    plan, job = _on("h100", *rank, "rehearse.micro_batches=8")
    measured = {"out_of_memory": False, "peak_gib": 61.1, "reserved_gib": 68.5}  # On an H100.
    content = action.report(plan.job, job, measured)
    assert content["fits"] and content["needed_gib"] > 68.5
    assert not action.report(plan.job, job, measured | {"reserved_gib": 76})["fits"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model=llama3_8b", "hw=h100"], "needs one GPU"),
        ([*TINY, "rehearse.stage=2"], "ranks are 0 to 1"),
        ([*TINY, "parallel.tp=3"], "parallel.tp"),
    ],
)
def test_refusals(overrides, words, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(train.ConfigError, match=words):
        action.main(train.compose(*overrides, f"hydra.run.dir={tmp_path}"))


@pytest.mark.gpu
def test_the_measured_peak_is_the_predicted_one(tmp_path):
    job = "model=qwen3_30b_a3b model.num_layers=4 hw=h100 recipe=none gpus=32 parallel.ep=16"
    assert action.main(train.compose(*job.split(), "action=rehearse", f"hydra.run.dir={tmp_path}")) == 0
    record = json.loads((tmp_path / "rehearsal.json").read_text())
    assert record["predicted"]["peak_gib"] == pytest.approx(record["measured"]["peak_gib"], rel=0.06)
    parts = [record["measured"][name] for name in ("busy_ms", "host_bound_ms", "stand_ins_ms")]
    assert min(parts) > 0 and sum(parts) == pytest.approx(record["measured"]["step_ms"])


def test_a_step_is_split_into_busy_time_the_stand_ins_and_waiting():
    work = [
        Span(0, 4, 1, "gemm"), Span(3, 5, 2, "norm"),  # They overlap, on two streams.
        Span(6, 7, 1, "copy"), Span(7.5, 8, 1, "copy"),  # The stand-ins' own.
        Span(6, 6.5, 2, "norm"), Span(10, 14, 1, "gemm"),
    ]  # fmt: skip
    labels = [Span(6, 8, 1, STAND_IN)]
    split = split_step(20, 0.2, work, labels)
    assert split == {
        "busy_ms": 9.5,
        "stand_ins_ms": 1,
        "host_bound_ms": 9.5,
        "launches": 4,
        "kernels": [{"name": "gemm", "ms": 8, "launches": 2}, {"name": "norm", "ms": 2.5, "launches": 2}],
    }
    assert split_step(20, 3, work, labels)["host_bound_ms"] == 7.5, "the host was the stand-ins' slower part"
    assert split_step(9, 3, work, labels)["host_bound_ms"] == 0


@pytest.mark.gpu
def test_a_stand_in_that_a_graph_replays_is_not_counted_as_the_jobs_work():
    import torch

    values, graph = torch.ones(2**20, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values.sin_()
        with busy.labelled():
            values.cos_()
        values.sin_()
    kernels = split_step(1, 0, *busy.record(graph.replay))["kernels"]
    assert [("sin_" in kernel["name"], kernel["launches"]) for kernel in kernels] == [(True, 2)]


def test_markers_enclose_a_stand_in_on_their_own_stream_only():
    marker = "at::cuda::spin_kernel(long)"
    work = [Span(0, 1, 1, marker), Span(1, 3, 1, "copy"), Span(3, 4, 1, marker)]
    work += [Span(2, 3, 2, "norm"), Span(4, 6, 1, "gemm")]
    split = split_step(10, 0, work, [])
    assert [kernel["name"] for kernel in split["kernels"]] == ["gemm", "norm"]
    assert (split["busy_ms"], split["stand_ins_ms"]) == (3, 3)
