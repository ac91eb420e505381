"""A run in phases on a GPU, with Muon, masking and the z-loss: it resumes bit for bit, and is scored."""

import shutil

import pytest

from support.checkpoints import curve, differing_tensors, step_folder
from support.ranks import train_in_forks

pytestmark = pytest.mark.gpu

PHASES = (
    "phases=[{steps:12},{steps:4,seq_length:1024,model.rope_type:yarn,model.rotary_scaling_factor:2,"
    "optim.schedule:cooldown,optim.min_lr:0}]"
)
RUN = ("model=small", "gpus=1", "seq_length=512", "global_batch_size=8", "micro_batch_size=2", PHASES,
       "batch_ramp.start=2", "batch_ramp.steps=4", "data.mask_documents=true", "optim.z_loss=1e-4",
       "optim.lr=3e-3", "checkpoint.every=6", "checkpoint.keep=null",
       "++megatron.deterministic_mode=true")  # fmt: skip


# cuDNN reports attention's largest logits only from release 9.21 on.
CLIPPED = "graphs=none ++megatron.qk_clip=true ++megatron.attention_backend=unfused"


@pytest.mark.parametrize("settings", ["optimizer=adamw graphs=te", f"optimizer=muon {CLIPPED}"])
def test_it_learns_resumes_exactly_and_scores_as_it_validated(settings, tmp_path):
    job, (first, second) = (*RUN, *settings.split()), (tmp_path / "straight", tmp_path / "resumed")

    straight = train_in_forks(first, *job)
    shutil.copytree(step_folder(first, 6), step_folder(second, 6))
    resumed = train_in_forks(second, *job)
    [scored] = train_in_forks(tmp_path / "scored", "action=eval", "gpus=1", f"checkpoint.load={first}")

    assert straight[-1]["loss"] < straight[0]["loss"] - 1
    assert curve(resumed) == curve(straight)[6:]
    assert not differing_tensors(step_folder(first, 16), step_folder(second, 16))
    assert scored["val_loss"] == pytest.approx(straight[-1]["val_loss"], rel=2e-3)
