"""On a GPU, each speed knob must train what the plain job trains."""

import pytest

from support.ranks import on_ranks, train_in_forks
from train.storage.run_folder import RunFolder

pytestmark = pytest.mark.gpu

ANY_KERNELS = ("proxy=tiny", "gpus=1", "steps=40", "validation.every=8", "validation.batches=2",
               "optim.lr=1e-3", "data.workers=0")  # fmt: skip
SMALL = (*ANY_KERNELS, "kernels=stock")
OFFLOAD = (
    "++megatron.fine_grained_activation_offloading=true ++megatron.offload_modules=[core_attn,attn_proj]"
)
LOW_PRECISION_MOMENTS = "++megatron.use_precision_aware_optimizer=true ++megatron.exp_avg_dtype=bfloat16"
RECOMPUTE = "++megatron.recompute_granularity=selective ++megatron.recompute_modules=[mla_up_proj,moe_act]"
KNOBS = {
    "llama3_8b": [
        "graphs=full_iteration",
        "precision=fp8_ds graphs=te",
        "precision=fp8_cs norm=cudnn graphs=local",
        "parallel=fsdp",
        f"{LOW_PRECISION_MOMENTS} {OFFLOAD} ++megatron.min_offloaded_tensor_size=1024",
    ],
    "deepseek_v3": ["graphs=te", "graphs=local", f"precision=fp8_sc {RECOMPUTE}"],
    "nemotron_3_super": ["graphs=te", "graphs=local"],
}


@pytest.mark.parametrize(("model", "knob"), [(model, knob) for model in KNOBS for knob in KNOBS[model]])
def test_knob_trains_like_the_plain_job(model, knob, tmp_path):
    plain = train_in_forks(tmp_path / "plain", f"model={model}", *SMALL)
    assert_alike(train_in_forks(tmp_path / "fast", f"model={model}", *SMALL, *knob.split()), plain)


def test_our_attention_trains_like_cudnns_under_each_knob(tmp_path):
    small = ("model=llama3_8b", *ANY_KERNELS, "model.kv_channels=128")
    plain = train_in_forks(tmp_path / "plain", *small, "kernels=stock")
    recompute = "++megatron.recompute_granularity=selective ++megatron.recompute_modules=[core_attn]"
    offload = f"{OFFLOAD} ++megatron.min_offloaded_tensor_size=1024"
    for index, knob in enumerate(("precision=fp8_ds graphs=te", "graphs=local", recompute, offload)):
        ours = train_in_forks(tmp_path / str(index), *small, "kernels.use=[attention]", *knob.split())
        assert_alike(ours, plain)


@pytest.mark.parametrize("graphs", ["te", "full_iteration"])
def test_our_experts_train_like_stocks_inside_a_graph_under_delayed_scales(graphs, tmp_path):
    small = ("model=qwen3_30b_a3b", "recipe=none", "precision=fp8_ds", *ANY_KERNELS)
    plain = train_in_forks(tmp_path / "plain", *small, "kernels=stock")
    ours = train_in_forks(tmp_path / "ours", *small, "kernels.use=[experts]", f"graphs={graphs}")
    assert RunFolder(tmp_path / "ours").read_job().config.graphs.impl != "none"
    assert_alike(ours, plain)


def assert_alike(fast, plain):
    assert fast[0]["grad_norm"] == pytest.approx(plain[0]["grad_norm"], rel=0.03)
    for name in ("loss", "val_loss"):
        curve, expected = ([record[name] for record in run if name in record] for run in (fast, plain))
        assert curve == pytest.approx(expected, rel=0.02)
    assert fast[-1]["val_loss"] < fast[0]["loss"] - 2


def _profile_a_late_step(job, path):
    from torch.profiler import profile

    from train.engine.build import build_model
    from train.engine.loop import train_steps
    from train.engine.trainer import Trainer
    from train.tasks.pretraining import Pretraining

    trainer = Trainer(job, build_model(job))
    steps = train_steps(trainer, Pretraining(trainer, RunFolder(path)))
    losses = [next(steps)["loss"] for _ in range(10)]
    with profile() as profiler:
        next(steps)
    trainer.close()
    return losses, {event.key for event in profiler.key_averages()}


def test_the_tuned_path_runs_its_kernels(tmp_path):
    tuned = ("model=deepseek_v3", "precision=fp8_sc", "proxy=gpu", "graphs=te", "norm=cudnn")
    lighter = ("model.vocab_size=2560", "model.num_moe_experts=8", "model.num_layers=2", "data.workers=0")
    ((losses, names),) = on_ranks([*tuned, *lighter], _profile_a_late_step, tmp_path)
    print(losses, *sorted(names), sep="\n")

    assert losses[-1] < losses[0] - 2
    assert "cudaGraphLaunch" in names
    assert any("ln_tma_fwd_kernel" in name or ("cudnn" in name and "ln_fwd" in name) for name in names)
    assert any(name.startswith("nvjet") and "_q" in name for name in names)  # cuBLAS names FP8 operands q.


def _first_main_weights(job):
    from train.engine.build import build_model
    from train.engine.trainer import Trainer

    trainer = Trainer(job, build_model(job))
    named = trainer.chunks[0].named_parameters()
    return {name: weight.main_param.double().square().sum().item() for name, weight in named}


def test_quantized_weights_start_unrounded_in_the_optimizer():
    (plain,) = on_ranks(["model=llama3_8b", *SMALL], _first_main_weights)
    for precision in ("fp8_cs", "fp8_ds"):
        overrides = ["model=llama3_8b", *SMALL, f"precision={precision}", "++megatron.fp8_param_gather=true"]
        assert on_ranks(overrides, _first_main_weights) == [plain]
