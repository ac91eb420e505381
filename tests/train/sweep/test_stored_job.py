"""A stored job is found again by what its user stated, whatever a release picks for the rest."""

import json
import shutil
from pathlib import Path

import pytest

import train
from support.checkpoints import FIXTURE
from support.stored_runs import Launcher
from train import launch
from train.cli import main as cli
from train.sweep.stored_job import StoredJob

CONTEXT = "model.max_position_embeddings"
LLAMA = "model=llama3_8b hw=h100 gpus=8 recipe=none"
HYBRID = "model=nemotron_3_nano hw=h100 gpus=16 recipe=none parallel.pp=2 model.hybrid_layer_pattern="


def planned(overrides):
    return train.plan(train.compose(*overrides.split()))


def stored(overrides):
    plan = planned(overrides)
    return StoredJob(plan.job.values, plan.to_dict()["origins"])


def test_a_sweep_of_the_first_release_goes_on_though_its_kernels_and_layout_are_now_others(monkeypatch):
    job = "model=qwen3_235b_a22b hw=h200 precision=fp8_cs"
    shutil.copytree(FIXTURE.with_name("sweep-v1"), "sweep")
    old, new = StoredJob.read(Path("sweep/0")).values, planned(job).job.values
    assert old["kernels.use"] != new["kernels.use"] and old["parallel.vpp"] != new["parallel.vpp"]
    monkeypatch.setattr(launch, "run", Launcher())
    monkeypatch.setattr(shutil, "which", {"sbatch": "/usr/bin/sbatch"}.get)  # The check looks for it.

    grid = ("optim.lr=1e-3,3e-4", "launcher=slurm", "sweep.wait=false", "hydra.sweep.dir=sweep")
    assert cli.main(["-m", *job.split(), *grid]) == 0

    listed = json.loads(Path("sweep/sweep.json").read_text())["jobs"]
    assert {each["overrides"][0]: each["folder"] for each in listed} == {
        "optim.lr=0.0003": "0",
        "optim.lr=0.001": "1",
    }


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (LLAMA, f"{LLAMA} kernels.use=[head]"),
        (LLAMA, f"{LLAMA} kernels=stock"),
        (LLAMA, f"{LLAMA} parallel.tp=2"),
        (LLAMA, f"{LLAMA} micro_batch_size=2"),
        (LLAMA, f"{LLAMA} graphs=te"),
        (LLAMA, f"{LLAMA} optimizer=muon"),
        (LLAMA, f"{LLAMA} ++megatron.overlap_param_gather=false"),
        (LLAMA, f"{LLAMA} ++env.NCCL_DEBUG=INFO"),
        (
            f"{LLAMA} precision=fp8_cs kernels.fp8_head=true",
            f"{LLAMA} precision=fp8_cs kernels.fp8_head=true kernels.use=[head]",
        ),
        (
            f"{LLAMA} parallel.pp=2",
            f"{LLAMA} parallel.pp=2 model.num_layers=32 ++megatron.pipeline_model_parallel_layout="
            f"[[embedding{',decoder' * 17}],[{'decoder,' * 15}loss]]",
        ),
        (f"{HYBRID}MEM*ME", f"{HYBRID}'M|EM*ME'"),
        (f"{HYBRID}'ME|M*ME'", f"{HYBRID}'M|EM*ME'"),
    ],
    ids=lambda overrides: overrides.split()[-1][-30:],
)
def test_what_either_job_states_tells_them_apart(one, other):
    assert stored(one).matches(planned(one).job) and stored(other).matches(planned(other).job)
    assert not stored(one).matches(planned(other).job)
    assert not stored(other).matches(planned(one).job)


def test_our_own_cuts_of_a_layer_pattern_do_not():
    job, earlier = planned(f"{HYBRID}MEM*ME").job, stored(f"{HYBRID}MEM*ME")
    earlier.values["model.hybrid_layer_pattern"] = "ME|M*ME"

    assert job.values["model.hybrid_layer_pattern"] == "MEM|*ME" and earlier.matches(job)


def test_without_its_plan_a_stored_job_must_have_the_same_tuning():
    job, earlier = planned(LLAMA).job, stored(LLAMA)
    values = earlier.values | {"kernels.use": ["head"]}

    assert StoredJob(values, earlier.origins).matches(job) and not StoredJob(values, {}).matches(job)


def test_a_job_is_found_again_where_an_earlier_release_declared_a_shorter_context():
    long = "model=llama3_8b hw=h100 seq_length=16384"
    job, stated = planned(long).job, planned(f"{long} {CONTEXT}=9000").job
    earlier = StoredJob(job.values | {CONTEXT: 8192}, {})

    assert job.values[CONTEXT] == 16384
    assert earlier.matches(job) and not earlier.matches(stated)
