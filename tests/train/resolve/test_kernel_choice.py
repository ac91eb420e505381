import pytest

import train
from train.checks.kernels import triton_suits_the_kernels
from train.config import machine

MOE = ("model=qwen3_30b_a3b", "hw=h100", "gpus=8", "recipe=none")
SHARED = "model.moe_shared_expert_intermediate_size=1024"


def plan(*overrides):
    return train.plan(train.compose(*overrides))


def used(planned):
    return set(planned.job.config.kernels.use)


def test_on_hopper_all_but_the_fp8_head_are_the_default():
    planned = plan(*MOE, "precision=fp8_cs", "parallel.ep=8")
    assert used(planned) == {
        "all_to_all",
        "experts",
        "head",
        "adam",
        "attention",
        "qk_norm_rope",
        "quick_start",
    }
    assert planned.to_dict()["megatron"]["fused_single_qkv_rope"]
    assert planned.to_dict()["env"]["TORCHDYNAMO_DISABLE"] == "1"


@pytest.mark.parametrize(
    "override",
    ["kernels=stock", "hw=b200", "hw=a100", "hw=cpu", "++megatron.use_transformer_engine_op_fuser=true"],
)
def test_stock_changes_nothing_and_is_the_default_where_ours_were_not_measured(override):
    planned = plan(*[given for given in MOE if not (given[:3] == override[:3] == "hw=")], override)
    assert not used(planned)
    assert not planned.to_dict()["megatron"]["fused_single_qkv_rope"]
    assert "TORCHDYNAMO_DISABLE" not in planned.to_dict()["env"]


@pytest.mark.parametrize(
    ("override", "kernel", "reason"),
    [
        ("dispatch=deepep", "experts", "dispatch=alltoall"),
        ("precision=fp8_sc", "experts", "recipe=fast"),
        ("optimizer=muon ++megatron.muon_use_syrk=true", "muon", "muon_use_syrk"),
        ("parallel.ep=8 graphs=local", "all_to_all", "local graph"),
        ("parallel.ep=8 dispatch=allgather", "all_to_all", "dispatch=alltoall"),
        (f"{SHARED} ++megatron.moe_shared_expert_overlap=true", "mlp", "no dense MLP"),
        ("++megatron.moe_mlp_glu_interleave_size=32", "experts", "moe_mlp_glu_interleave_size=32"),
        ("model.moe_ffn_hidden_size=760", "experts", "multiples of 16"),
        ("parallel=fsdp", "head", "use_megatron_fsdp"),
        (f"{SHARED} ++megatron.tp_comm_overlap=true", "mlp", "tp_comm_overlap"),
        ("++megatron.optimizer_cpu_offload=true", "adam", "optimizer_cpu_offload"),
        ("parallel.cp=2", "attention", "context parallelism"),
        ("model.kv_channels=64", "attention", "128 channels"),
        ("++megatron.deterministic_mode=true", "attention", "varies from run to run"),
        ("++env.NVTE_ALLOW_NONDETERMINISTIC_ALGO=0", "attention", "varies from run to run"),
        ("++megatron.attention_backend=unfused", "attention", "cuDNN attention"),
        ("model.attention_dropout=0.1", "attention", "attention_dropout"),
        ("++megatron.window_size=[128,0]", "attention", "window_size"),
        ("parallel.tp=8", "qk_norm_rope", "query group"),
        ("++megatron.fused_single_qkv_rope=false", "qk_norm_rope", "fused_single_qkv_rope=false"),
        ("model.hidden_dropout=0.1", "quick_start", "hidden_dropout"),
    ],
)
def test_the_plan_says_why_a_kernel_is_not_used(override, kernel, reason):
    planned = plan(*MOE, *override.split())
    assert kernel not in used(planned)
    assert any(f"Kernel {kernel} " in note and reason in note for note in planned.job.notes)


@pytest.mark.parametrize(
    "overrides",
    [
        ["kernels.use=[experts]", "model.moe_ffn_hidden_size=760"],
        ["kernels.use=[all_to_all]", "parallel.ep=8"],
        ["kernels.use=[typo]"],
        ["kernels.fp8_head=true"],
        ["kernels.fp8_head=true", "precision=fp8_cs", "kernels=stock"],
    ],
)
def test_a_kernel_asked_for_by_name_applies_or_is_refused(overrides):
    assert any("kernels.use" in problem.keys for problem in plan(*MOE, *overrides).problems)


@pytest.mark.parametrize("graphs", ["te", "full_iteration"])
def test_under_delayed_scales_the_experts_are_the_default_inside_a_graph(graphs):
    planned = plan(*MOE, "model.num_layers=4", "precision=fp8_ds", "parallel.ep=1", f"graphs={graphs}")
    assert planned.ok and "experts" in used(planned)


@pytest.mark.parametrize("asking", ["recipe=fast", "kernels.use=[experts]"])
def test_behind_a_library_the_experts_must_be_asked_for_and_a_preflight_is_suggested(asking):
    planned = plan("model=qwen3_30b_a3b", "hw=h100", "kernels=fused", asking)
    assert "experts" in used(planned) and "all_to_all" not in used(planned)
    assert not any("kernels.use" in problem.keys for problem in planned.problems)
    assert any("action=preflight" in note for note in planned.job.notes)


@pytest.mark.parametrize(
    ("model", "precision", "expected"),
    [
        ("qwen3_235b_a22b", "fp8_cs", {"all_to_all", "experts", "head", "adam"}),  # EP overlap
        ("deepseek_v3", "bf16", {"head", "mlp", "adam"}),  # the precision-aware optimizer
    ],
)
def test_they_run_under_the_recipes_settings(model, precision, expected):
    assert used(plan(f"model={model}", "hw=h100", f"precision={precision}")) >= expected


def test_the_fp8_head_is_an_opt_in():
    assert "fp8_head" in used(plan(*MOE, "precision=fp8_cs", "kernels.fp8_head=true"))


def test_mla_has_its_own_rope_kernel():
    deepseek = ("experiment=deepseek_v3_3l", "hw=h200")
    assert {"attention", "mla_rope"} <= used(plan(*deepseek))
    assert "mla_rope" not in used(plan(*deepseek, "++megatron.apply_rope_fusion=false"))


@pytest.fixture
def triton_3_7(monkeypatch):
    for module in ("train.resolve.kernels", "train.checks.kernels"):
        monkeypatch.setattr(f"{module}.installed_release", lambda package: (3, 7))
    device = machine.Device("", "NVIDIA H100 80GB HBM3", 79.6, 9.0)
    monkeypatch.setattr(machine, "visible_devices", lambda: [device])


def test_another_release_of_triton_keeps_cudnns_attention(triton_3_7):
    planned = plan(*MOE)
    assert "attention" not in used(planned)
    assert any("3.7 is installed" in note for note in planned.job.notes)


def test_the_experts_need_one_release_of_triton_only_in_blocks(triton_3_7):
    named = (*MOE, "kernels.use=[experts]")
    assert not list(triton_suits_the_kernels(plan(*named, "precision=fp8_cs").job))
    (problem,) = triton_suits_the_kernels(plan(*named, "precision=fp8_sc").job)
    assert "3.7 is installed" in problem.message


def test_the_submitting_hosts_triton_does_not_choose_the_clusters_kernels(triton_3_7):
    planned = plan(*MOE, "launcher=slurm", "launcher.image=cluster.sqsh")
    assert "attention" in used(planned)
    (on_the_node,) = triton_suits_the_kernels(planned.job)
    assert "3.7 is installed" in on_the_node.message


def test_no_reason_is_given_for_a_kernel_whose_part_the_job_lacks():
    job = train.plan(train.compose("model=llama3_8b", "hw=h100", "gpus=1", "model.attention_dropout=0.1")).job
    assert [note.split()[1] for note in job.notes if note.startswith("Kernel")] == ["attention"]
