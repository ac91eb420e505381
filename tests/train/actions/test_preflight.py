"""action=preflight on CPU ranks: healthy jobs, planted faults, and what it says of each setting."""

import json
import sys
from functools import partial

import pytest

import train
from support.ranks import run_ranks
from train.actions.preflight import action, runs
from train.actions.preflight.account import account_for, settings_of
from train.checks import releases
from train.cli.main import main
from train.config import machine
from train.config.schema import Machine
from train.errors import RunError
from train.launch.result import conclude
from train.storage.run_folder import RunFolder

HEADLINE = ("model=deepseek_v3", "hw=gb200", "precision=fp8_mx")
SMALLER = ("+preflight.cpu_sizes={seq_length:32}",)
ASYNC_GRPO = ("experiment=grpo/llama31_8b_2n8g_async", "preflight.ranks=2")
# MTP on the middle one of three stages.
MIDDLE_MTP = (
    "model=deepseek_v3", "hw=cpu", "model.num_layers=4", "model.num_moe_experts=16", "parallel.pp=3",
    "++megatron.pipeline_model_parallel_layout='Ett|ttm|L'", "plan.check_memory=false",
)  # fmt: skip


def mtp_keeps_its_embedding_gradient(patch):
    from train.engine import ranks

    patch.setattr(ranks, "_embedding_ranks", lambda job, pipeline: sorted({pipeline[0], pipeline[-1]}))


def resume_forgets_the_moments(patch):
    from train_models.upstream.checkpoint import OptimizerShard

    write = OptimizerShard.write_moment
    patch.setattr(OptimizerShard, "write_moment", lambda shard, name, values: write(shard, name, values * 0))


def _worker(folder, fault):
    from train.worker.run import run_rank

    if fault:
        fault(pytest.MonkeyPatch())
    try:
        run_rank(folder.read_job(), folder)
    except RunError as error:
        folder.error(0).write_text(str(error))
        return 1
    return 0


def train_in_forks(job, path, signals, fault=None):
    folder = RunFolder(path)
    folder.logs.mkdir(parents=True)
    folder.write_job(job)
    return conclude(job, folder, max(run_ranks(job.all_gpus, _worker, folder, fault, env=job.env)))


@pytest.fixture
def preflight(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "visible_devices", lambda: [])

    def run(*overrides, fault=None):
        monkeypatch.setattr(action, "train", partial(train_in_forks, fault=fault))
        status = main([*overrides, *SMALLER, "action=preflight", f"hydra.run.dir={tmp_path}"])
        return status, json.loads((tmp_path / "preflight.json").read_text())

    return run


def failed(record):
    return {name for name, worst in record["checks"].items() if not worst["ok"]}


def test_the_twin_has_the_global_auxiliary_loss_of_several_ranks_and_muon_in_fp32(preflight):
    experts = ("model.num_moe_experts=4", "model.moe_router_topk=2", "model.moe_ffn_hidden_size=32")
    balanced = ("model.moe_router_load_balancing_type=global_aux_loss", "model.moe_aux_loss_coeff=0.1")

    status, record = preflight("hw=cpu", "gpus=2", "optimizer=muon", *experts, *balanced)

    assert (status, record["ranks"], failed(record)) == (0, 2, set())


def test_a_recipe_passes_and_every_setting_is_accounted_for(preflight, capsys):
    recipe = ("model=deepseek_v3", "hw=gb300", "precision=fp8_mx", "recipe=hsdp")
    status, record = preflight(*recipe, "+preflight.cpu_sizes={model.num_layers:2,model.num_moe_experts:4}")

    assert (status, record["ok"], record["ranks"], failed(record)) == (0, True, 4, set())
    assert record["checks"].keys() >= {"gradient", "loss", "other_losses", "resume", "export"}
    settings = {key.removeprefix("megatron.") for key in settings_of(train.plan(train.compose(*recipe)).job)}
    assert settings <= {*record["exercised"], *record["stood_in"], *record["not_exercised"]}
    assert record["exercised"]["mla_down_proj_fusion"] and record["exercised"]["use_megatron_fsdp"]
    assert (record["exercised"]["parallel.ep"], record["shrunk"]["parallel.ep"]) == (2, 64)
    assert "HybridEP" in record["stood_in"]["moe_flex_dispatcher_backend"]
    assert "needs a GPU" in record["not_exercised"]["use_precision_aware_optimizer"]
    shown = capsys.readouterr().out
    assert "The preflight passed" in shown and all(name in shown for name in record["not_exercised"])


def test_planted_faults_in_the_gradients_and_in_the_resume_are_both_found(preflight):
    status, record = preflight(*MIDDLE_MTP, fault=both_faults)

    assert (status, record["ok"], record["ranks"]) == (1, False, 3)
    assert failed(record) >= {"gradient", "resume"}
    assert record["checks"]["gradient"]["parameter"] in (
        "embedding.word_embeddings.weight",
        "output_layer.weight",
    )


def both_faults(patch):
    mtp_keeps_its_embedding_gradient(patch)
    resume_forgets_the_moments(patch)


def test_grpo_runs_with_its_generators_and_says_that_it_has_no_twin(preflight):
    status, record = preflight(*ASYNC_GRPO)

    assert (status, record["ranks"], set(record["checks"])) == (0, 2, {"sampling", "resume"})
    assert "the comparison with a plain twin" in record["not_exercised"]


def generators_keep_their_first_weights(patch):
    from train.tasks.grpo.refit import Refit

    run = Refit.run

    def only_once(refit):
        run(refit)
        refit._rounds = []

    patch.setattr(Refit, "run", only_once)


def test_generators_that_miss_an_update_are_found(preflight):
    status, record = preflight(*ASYNC_GRPO, fault=generators_keep_their_first_weights)
    assert (status, failed(record)) == (1, {"sampling"})


def _here(hw, gpus):
    return Machine(train.compose(f"hw={hw}").hw, gpus, has_transformer_engine=True)


def test_a_norm_that_this_cudnn_cannot_fuse_is_stood_in_for_except_on_the_cluster(monkeypatch):
    job = train.plan(train.compose("model=deepseek_v3", "hw=gb300", "precision=fp8_mx", "recipe=hsdp")).job
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", object())

    def stand_ins(cudnn, on_the_cluster=False):
        monkeypatch.setattr(releases, "cudnn", lambda: cudnn)
        return runs.miniature(job, _here("h100", 1), on_the_cluster).stand_ins

    assert stand_ins((9, 19, 0)) == ["hybridep", "formats", "norm"]
    assert stand_ins((9, 21, 0)) == stand_ins((9, 19, 0), on_the_cluster=True) == ["hybridep", "formats"]


def test_on_a_node_of_the_cluster_nothing_is_stood_in_for():
    job = train.plan(train.compose(*HEADLINE)).job
    on_node, on_hopper = (runs.miniature(job, _here(*here), True) for here in (("gb200", 4), ("h100", 1)))

    assert (on_node.stand_ins, on_node.shares_gpus, account_for(job, on_node).stood_in) == ([], False, {})
    assert list(account_for(job, on_node).not_exercised) == ["the network between nodes"]
    assert (on_hopper.stand_ins, on_hopper.config.proxy.ranks_per_gpu) == (["ncclep", "formats"], 4)
    for small in (on_node, on_hopper):
        changed = {
            name for name, value in job.config.megatron.items() if small.config.megatron[name] != value
        }
        assert changed == {"pipeline_model_parallel_layout", "bucket_size"} and small.env == job.env


def test_sizes_that_the_user_typed_shrink_too():
    typed = ("model=llama3_70b", "hw=h100", "gpus=64", "parallel.tp=8", "parallel.pp=4", "seq_length=16384")
    small = runs.miniature(train.plan(train.compose(*typed)).job, _here("h100", 1))

    assert (small.config.parallel.tp, small.config.parallel.pp, small.seq_length, small.gpus) == (
        2,
        2,
        1024,
        8,
    )


def test_under_slurm_it_asks_for_one_node_and_runs_there(tmp_path, monkeypatch):
    from train.launch import node

    dry = ("launcher=slurm", "launcher.dry_run=true", "launcher.time=2-00:00:00", "action=preflight")
    assert main([*HEADLINE, *dry, f"hydra.run.dir={tmp_path}"]) == 0
    script = (tmp_path / "job.sbatch").read_text()
    assert all(f"#SBATCH --{option}\n" in script for option in ("nodes=1", "gpus-per-node=4", "time=30"))
    assert "segment" not in script

    flown = []
    monkeypatch.setattr(action, "_fly", lambda job, small, *_: flown.append((job.gpus, small.gpus)) or 0)
    assert node.main([str(tmp_path)]) == 0 and flown == [(256, 4)]


def test_a_job_that_the_plan_refuses_is_refused(tmp_path, capsys):
    assert main([*HEADLINE, "parallel.tp=3", "action=preflight"]) == 2
    assert "parallel.tp=3" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_under_a_proxy_ranks_share_a_gpu_and_no_speed_is_predicted(monkeypatch):
    monkeypatch.setattr(
        machine, "visible_devices", lambda: [machine.Device("", "NVIDIA H100 80GB HBM3", 79.6, 9.0)]
    )
    monkeypatch.setattr(machine, "has_transformer_engine", lambda: True)
    layout = ("model=qwen3_30b_a3b", "parallel.ep=2", "parallel.pp=2")
    plan = train.plan(train.compose(*layout, "proxy=tiny"))

    assert plan.ok and plan.speed is None and "4 ranks share each" in repr(plan)
    assert "shared GPU" in plan.job.labels and plan.memory.capacity_gib == pytest.approx(79.6 / 4)
    assert not train.plan(train.compose(*layout, "proxy=tiny", "++megatron.nccl_ub=true")).ok
    assert not train.plan(train.compose(*layout)).job.shares_gpus


def test_fine_tuning_keeps_rows_as_long_as_the_jobs(tmp_path):
    turns = [{"role": "user", "content": "Why? " * 40}, {"role": "assistant", "content": "So."}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    chats = ("sft.enabled=true", "sft.conversations=chats.jsonl", "sft.chat_template=plain", "seq_length=256")
    config = train.compose("hw=cpu", "data.tokenizer=bytes", *chats, "action=preflight")

    small = runs.miniature(train.plan(config).job, config.context.machine)

    assert (small.seq_length, small.config.sft.overlong) == (256, "refuse")
