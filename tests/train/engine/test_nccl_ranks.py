"""Real NCCL ranks, which share one GPU where there are too few, against one rank in the same precision."""

import functools

import pytest

import train
from support.checkpoints import step_folder
from support.forked_launch import run_in_forks
from support.ranks import train_in_forks
from train.actions.verify.action import prepare, read_record, tolerance_of
from train.actions.verify.compare import compare
from train.storage.run_folder import RunFolder

pytestmark = pytest.mark.gpu

SMALL = (
    "proxy=tiny", "steps=4", "seq_length=256", "global_batch_size=4", "micro_batch_size=1", "optim.lr=5e-4",
    "model.hidden_size=256", "validation.every=0", "data.workers=0",
)  # fmt: skip
DENSE = "model=llama3_8b model.ffn_hidden_size=512"
MOE = "model=qwen3_30b_a3b model.num_layers=2 model.moe_ffn_hidden_size=256"
MASKED = "precision=bf16 model.kv_channels=128 data.mask_documents=true"
LAYOUTS = {
    "dense_tp": (f"{DENSE} precision=bf16", "parallel.tp=2"),
    "dense_pp": (f"{DENSE} precision=bf16", "parallel.pp=2 parallel.vpp=2"),
    "dense_cp": (f"{DENSE} precision=bf16", "parallel.cp=2"),
    "dense_fsdp": (f"{DENSE} precision=bf16", "parallel=fsdp gpus=2"),
    "dense_gtp": (f"{DENSE} precision=bf16", "parallel.gtp=2"),
    "moe_ep": (f"{MOE} precision=bf16", "parallel.ep=2"),
    "moe_etp": (f"{MOE} precision=bf16", "parallel.tp=2 parallel.etp=2"),
    "masked_tp": (f"{DENSE} {MASKED}", "parallel.tp=2"),
    "masked_cp": (f"{DENSE} {MASKED}", "parallel.cp=2"),
    "muon_dp": (f"{MOE} precision=bf16 optimizer=muon", "gpus=2"),
    "fp8_dp": (f"{MOE} precision=fp8_cs", "gpus=2"),
    "fp8_tp_ep": (f"{MOE} precision=fp8_cs", "parallel.tp=2 parallel.ep=2 parallel.etp=1"),
}


@functools.cache
def traced(overrides):
    folder = RunFolder(
        run_in_forks(prepare(train.compose("action=verify", *SMALL, *overrides.split()))).folder
    )
    job = folder.read_job()
    return job, read_record(folder, job, None)


@pytest.mark.parametrize("case", LAYOUTS)
def test_a_layout_with_our_kernels_has_the_gradients_and_losses_of_one_stock_rank(case):
    model, layout = LAYOUTS[case]
    (job, several), (_, one) = traced(f"{model} {layout}"), traced(f"{model} kernels=stock")

    measures = compare(several, one, tolerance_of(job), job.config.steps, window=1)

    assert job.gpus > 1 and job.config.kernels.use and several.gradients[1]
    assert [each for each in measures if not each.ok] == []
    assert several.loss == pytest.approx(one.loss, rel=5e-3)


@pytest.mark.parametrize(
    ("model", "before", "after"),
    [(MOE, "parallel.ep=2", "parallel.pp=2"), (f"{DENSE} precision=bf16", "parallel.gtp=2", "gpus=1")],
    ids=["ep_to_pp", "gtp_to_one"],
)
def test_another_layout_goes_on_from_a_checkpoint(model, before, after, tmp_path):
    job, first = (*SMALL, *model.split(), "checkpoint.every=2", "checkpoint.keep=null"), tmp_path / "first"

    straight = train_in_forks(first, *job, *before.split())
    moved = train_in_forks(
        tmp_path / "moved", *job, *after.split(), f"checkpoint.load={step_folder(first, 2)}"
    )

    assert [line["loss"] for line in moved] == pytest.approx(
        [line["loss"] for line in straight[2:]], rel=5e-3
    )


def test_a_generator_rank_gets_each_update_and_answers_as_the_trainer_would(tmp_path):
    learner = ("action=grpo", "proxy=tiny", "precision=bf16", "steps=4", "checkpoint.every=0")
    apart = ("grpo.generation.gpus=1", "grpo.generation.max_age=0")

    remote, colocated = (
        train_in_forks(tmp_path / "a", *learner, *apart),
        train_in_forks(tmp_path / "b", *learner),
    )

    assert max(line["token_mult_prob_error"] for line in remote) < 1.05
    for name in ("reward", "entropy"):
        assert remote[0][name] == pytest.approx(colocated[0][name], rel=1e-2)
