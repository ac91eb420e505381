"""Shapes that Transformer Engine's and Megatron's kernels would reject only in the first step."""

import pytest

import train
from train.checks import machine

LATENT = ("model=deepseek_v3", "hw=h100", "recipe=none", "gpus=8", "model.num_layers=4")
FP8_ATTENTION = ("hw=h100", "gpus=1", "precision=fp8_ds", "++megatron.fp8_dot_product_attention=true")


def plan(*overrides):
    return train.plan(train.compose(*overrides))


def errors(planned):
    return " ".join(problem.message for problem in planned.problems if problem.severity == "error")


@pytest.mark.parametrize("width", ["qk_head_dim=96", "qk_pos_emb_head_dim=48", "v_head_dim=96"])
def test_latent_rope_is_fused_only_for_powers_of_two(width):
    assert plan(*LATENT).job.megatron.apply_rope_fusion
    assert not plan(*LATENT, f"model.{width}").job.megatron.apply_rope_fusion
    assert "powers of two" in errors(plan(*LATENT, f"model.{width}", "++megatron.apply_rope_fusion=true"))


@pytest.mark.parametrize(("release", "severities"), [((2, 21), []), ((2, 22), ["warning"])])
def test_a_release_whose_source_we_have_not_read_gets_a_warning(release, severities, monkeypatch):
    installed = {"megatron-core": (0, 21), "transformer-engine": release}
    monkeypatch.setattr(machine, "installed_release", installed.get)
    job = plan("hw=h100", "gpus=1").job

    assert [problem.severity for problem in machine.versions_are_supported(job)] == severities


def test_fp8_attention_on_hopper_needs_heads_of_128_channels():
    assert plan(*FP8_ATTENTION, "model.kv_channels=128").ok
    assert "128 channels" in errors(plan(*FP8_ATTENTION, "model.kv_channels=64"))


@pytest.mark.parametrize("precision", ["fp8_cs", "fp8_ds", "fp8_sc"])
def test_gtp_is_refused_under_hoppers_formats(precision):
    job = ("model=llama3_8b", "hw=h100", "recipe=none", "gpus=8", "parallel.gtp=2", f"precision={precision}")
    for quantized in (True, False):
        assert "GTP cannot gather" in errors(plan(*job, f"precision.quantized_weights={quantized}"))


def test_under_fsdp_two_heads_cannot_write_their_gradients_in_place():
    job = (
        "model=small",
        "hw=h100",
        "gpus=8",
        "parallel=fsdp",
        "++megatron.gradient_accumulation_fusion=true",
    )
    assert plan(*job).ok
    assert "overwrite the other's gradient" in errors(plan(*job, "model.mtp_num_layers=1"))
