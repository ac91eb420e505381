"""A run in phases: its steps, its learning rate, its samples, and going on from a checkpoint."""

import math
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

import train
from support import hugging_face as hf
from support.checkpoints import FIXTURE, FIXTURE_RUN, curve, differing_tensors, step_folder
from support.ranks import accepted_job, on_ranks, train_in_forks
from train.job.phases import handovers
from train.job.schedule import learning_rate
from train.planning.resolver import resolve
from train.storage.run_folder import RunFolder

SMALL = ("hw=cpu", "seq_length=8", "global_batch_size=4", "model.num_layers=1", "model.vocab_size=4000",
         "model.hidden_size=32", "model.ffn_hidden_size=32", "optim.lr=1e-2", "logger=none")  # fmt: skip


def counting(name, first, documents=50):
    """No token comes twice."""
    hf.write_tokens(Path(name).absolute(), np.arange(first, first + 16 * documents).reshape(-1, 16))


def outline(*overrides):
    job = accepted_job(*SMALL, *overrides)
    again = resolve(job.config).config  # As when a stored config is run again.
    assert (again.phases, again.steps, again.optim) == (job.config.phases, job.config.steps, job.config.optim)
    return [(phase.last, phase.job.global_batch_size, phase.job.seq_length) for phase in job.phases]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("tokens=1e2", [(4, 4, 8)]),
        ("phases=[{steps:3,global_batch_size:2},{tokens:129,seq_length:16}]", [(3, 2, 8), (6, 4, 16)]),
        ("tokens=112 phases=[{steps:3,global_batch_size:2}]", [(3, 2, 8), (5, 4, 8)]),
        ("steps=9 phases=[{steps:3},{seq_length:16}]", [(3, 4, 8), (9, 4, 16)]),
        ("steps=2 phases=[{steps:3},{steps:3,seq_length:16}]", [(2, 4, 8)]),
        ("steps=9 batch_ramp.start=1 batch_ramp.steps=5", [(2, 1, 8), (5, 2, 8), (9, 4, 8)]),
        (
            "batch_ramp={start:2,increment:1,tokens:96} phases=[{tokens:160},{steps:1,seq_length:16}]",
            [(3, 2, 8), (5, 3, 8), (7, 4, 8), (8, 4, 16)],
        ),
        ("proxy=tiny phases=[{steps:2,global_batch_size:2},{steps:1}]", [(2, 2, 8), (3, 4, 8)]),
    ],
)
def test_lengths_become_whole_steps(overrides, expected):
    assert outline(*overrides.split()) == expected


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("steps=3 tokens=1e4", "both give the run's length"),
        ("batch_ramp.start=2", "needs batch_ramp.start, and one of"),
        ("batch_ramp.start=4 batch_ramp.steps=4", "starts below"),
        ("gpus=2 phases=[{steps:1},{steps:1,global_batch_size:3}]", "Phase 2: "),
        ("phases=[{steps:1},{steps:1,data.paths:absent}]", "Phase 2: There is no"),
        ("phases=[{steps:1},{steps:1,megatron.rotary_interleaved:true}]", "cannot change rotary_interleaved"),
        ("checkpoint.every=0 phases=[{steps:1},{steps:1,model.rotary_base:5e5}]", "new workers"),
        ("checkpoint.branch=true", "A branch takes"),
        ("optim.cooldown_shape=sqrt", "does nothing"),
        ("action=grpo seq_length=64 tokens=1e4", "takes steps"),
        ("phases=[{steps:1,model.hidden_size:64}]", "no phase can set it"),
        ("phases=[{steps:1,seq_lenght:64}]", "Did you mean seq_length"),
        ("phases=[{seq_length:16},{steps:1}]", "either steps or tokens"),
        ("phases=[{steps:0}]", "1 or more"),
    ],
)
def test_what_makes_no_sense_is_refused(overrides, cause):
    try:
        problems = train.plan(train.compose(*SMALL, *overrides.split())).problems
    except train.ConfigError as error:
        assert cause in str(error)
    else:
        assert any(cause in each.message and each.severity == "error" for each in problems), problems


@pytest.mark.parametrize(
    ("name", "tokens", "peak", "last"),
    [
        ("deepseek_v3_schedule", 14.8e12 + 2000 * 1920 * 32768, 2.2e-4, 7.3e-6),
        ("llama31_schedule", 15.6e12, 8e-5, 0),
    ],
)
def test_the_published_schedules_plan(name, tokens, peak, last):
    plan = train.plan(train.compose(f"experiment={name}"))

    rates = [learning_rate(phase.job.config.optim, phase.last) for phase in plan.job.phases]
    assert plan.ok, plan
    assert plan.budget.tokens == pytest.approx(tokens, rel=1e-3)
    warm = plan.job.config.optim.warmup_steps
    assert learning_rate(plan.job.at(warm).config.optim, warm) == pytest.approx(peak)
    assert rates[-1] == pytest.approx(last)
    assert len(plan.to_dict()["phases"]) == len(rates) and "Learning rate over tokens" in plan._repr_html_()


def tokens_read(job, saves, path):
    """By step, from a task whose trainer only looks at its batches. Every other step goes through a save."""
    from types import SimpleNamespace

    from train.tasks.pretraining import Pretraining

    read = []

    def update(step, forward, batches):
        read.append([token for batch in batches for token in batch["tokens"].flatten().tolist()])
        return {}

    trainer = SimpleNamespace(job=job, device="cpu", update=update)
    task = Pretraining(trainer, RunFolder(path))
    for step in range(1, job.config.steps + 1):
        trainer.job = job.at(step)
        task.step(step)
        if saves and step % 2:
            state, task = task.state(), Pretraining(trainer, RunFolder(path))
            task.restore({}, state, SimpleNamespace(step=step, job=trainer.job))
    return read


def test_each_dataset_goes_on_from_where_it_stopped(tmp_path):
    counting("a", 0), counting("b", 1000), counting("c", 2000)
    job = (*SMALL, "data.paths=[1,a,1,b]", "data.split=100")
    phases = (
        "phases=[{steps:3,global_batch_size:2},{steps:3},{steps:4,data.paths:[1,c,3,a]},"
        "{steps:3,seq_length:24},{steps:2,seq_length:4,data.paths:[a,b,c]},{steps:40,data.paths:a}]"
    )

    [read] = on_ranks((*job, phases), tokens_read, False, tmp_path)
    [resumed] = on_ranks((*job, phases), tokens_read, True, tmp_path)
    [plain] = on_ranks((*job, "steps=5"), tokens_read, False, tmp_path)

    assert resumed == read
    assert list(chain(*read[:6])) == list(chain(*plain))[: 18 * 8]
    tokens = list(chain(*read))
    of_a = [token for token in tokens if token < 1000]
    assert len(set(of_a[:770])) == 770  # All of its 800 but the ends that fill no sample.
    assert len(of_a) > 1500 and len(set(tokens) - set(of_a)) == len(tokens) - len(of_a)


def test_a_run_in_phases_follows_its_schedule_and_resumes_exactly(tmp_path):
    counting("a", 0), counting("b", 1000)
    experts = ("model.num_moe_experts=4", "model.moe_router_score_function=sigmoid",
               "model.moe_router_enable_expert_bias=true", "model.mtp_num_layers=1")  # fmt: skip
    phases = (
        "phases=[{steps:2,global_batch_size:2},{steps:1},"
        "{steps:2,seq_length:16,data.paths:b,model.mtp_loss_scaling_factor:0.9,"
        "model.moe_router_bias_update_rate:0.1,optim:{schedule:cooldown,cooldown_shape:sqrt,min_lr:2e-3}},"
        "{steps:2,model.rope_type:yarn,model.rotary_scaling_factor:4,optim.schedule:linear,optim.min_lr:0}]"
    )
    keys = (*SMALL, *experts, "data.paths=a", "data.split=80,20", "optim.schedule=constant", phases,
            "optim.warmup_steps=2", "checkpoint.every=1",
            "checkpoint.keep=null", "validation.every=1")  # fmt: skip
    job = accepted_job(*keys)

    result = train.run(train.compose(*keys, f"hydra.run.dir={tmp_path / 'straight'}"), quiet=True)
    straight = RunFolder(result.folder).read_metrics()
    shutil.copytree(step_folder(result.folder, 3), step_folder(tmp_path / "resumed", 3))
    resumed = train_in_forks(tmp_path / "resumed", *keys)

    rates = [5e-3, 1e-2, 1e-2, 1e-2 - 8e-3 * math.sqrt(0.5), 2e-3, 1e-3, 0]
    assert result.status == "done" and handovers(job) == [5]
    assert [record["lr"] for record in straight] == pytest.approx(rates)
    assert [learning_rate(job.at(step).config.optim, step) for step in range(1, 8)] == pytest.approx(rates)
    assert [record["tokens_seen"] for record in straight] == [16, 32, 64, 128, 192, 224, 256]
    assert curve(resumed) == curve(straight)[3:] and resumed[-1]["tokens_seen"] == 256
    assert not differing_tensors(step_folder(result.folder, 7), step_folder(tmp_path / "resumed", 7))
    assert accepted_job("hw=cpu", "action=eval", f"checkpoint.load={result.folder}").plain_yarn


def test_the_context_that_an_export_declares_is_the_longest_that_the_model_has_trained_on(tmp_path):
    counting("a", 0)
    train_in_forks(tmp_path, *SMALL, "data.paths=a", "phases=[{steps:1},{steps:1,seq_length:24}]")
    tuning = ("hw=cpu", f"checkpoint.load={tmp_path}", "checkpoint.weights_only=true")

    def context(*overrides):
        return accepted_job(*overrides).config.model.max_position_embeddings

    assert context(*tuning, "seq_length=8") == 24
    assert context(*tuning, "seq_length=48") == 48
    assert context(*tuning, "seq_length=48", "model.max_position_embeddings=32") == 32
    assert context("model=llama3_8b", "hw=h100", "action=plan", "seq_length=16384") == 16384


def test_neither_a_ramp_nor_a_new_mix_moves_the_validation_loss(tmp_path):
    counting("a", 0), counting("b", 1000)
    still = (*SMALL, "optim.lr=0", "data.split=80,20", "validation.every=1", "validation.batches=1")

    train_in_forks(tmp_path, *still, "data.paths=a", "phases=[{steps:1,global_batch_size:3},{steps:1}]")
    records = train_in_forks(tmp_path, *still, "data.paths=b", "steps=3", "checkpoint.allow_changes=true")

    assert [record["val_loss"] for record in records] == pytest.approx([records[0]["val_loss"]] * 3, rel=1e-6)
    later = accepted_job(*still, "data.paths=b", "steps=3", f"hydra.run.dir={tmp_path}")
    assert later.config.data.held_out_from == [str(tmp_path / "a")]


def test_a_branch_from_the_first_releases_checkpoint_needs_no_arithmetic(tmp_path):
    parent = RunFolder(FIXTURE).read_metrics()
    branch = (*FIXTURE_RUN, f"checkpoint.load={FIXTURE}", "checkpoint.branch=true")
    cooldown = "phases=[{steps:1},{tokens:64,global_batch_size:2,optim.schedule:linear,optim.min_lr:0}]"

    records = train_in_forks(tmp_path, *branch, cooldown)

    assert [record["step"] for record in records] == [3, 4, 5] and records[-1]["tokens_seen"] == 256
    assert records[0]["loss"] == pytest.approx(parent[2]["loss"], rel=1e-5)
    assert [record["lr"] for record in records] == pytest.approx([parent[2]["lr"] * x for x in (1, 0.5, 0)])
    assert accepted_job(*branch, cooldown, f"hydra.run.dir={tmp_path}").config.steps == 5
    problem = train.plan(train.compose(*branch, cooldown, "optim.lr=1e-5")).problems[0]
    assert problem.severity == "error" and "set it in a phase" in problem.message
