import functools
from dataclasses import replace

import pytest

import train
from train.actions.rehearse.action import predicted
from train.actions.rehearse.adapt import for_one_rank
from train.config.schema import Machine
from train.estimate.flops import flops_per_token
from train.planning.resolver import resolve
from train.planning.search.variation import varied

LLAMA = "model=llama3_70b hw=h100 recipe=none gpus=64 parallel.tp=4 parallel.pp=4 global_batch_size=64"
QWEN = "model=qwen3_30b_a3b hw=h100 recipe=none gpus=32 parallel.ep=8 global_batch_size=256"


@functools.cache
def _config(overrides):
    return train.compose(*overrides.split(), "plan.check_memory=false")


def _plan(overrides, values=()):
    return train.plan(varied(_config(overrides), dict(values), "the test"))


def test_the_split_adds_up_to_the_step_and_the_rate():
    record = _plan(LLAMA).to_dict()
    step_ms = sum(record["speed"]["split_ms"].values())
    assert record["tokens_per_s_per_gpu"] == pytest.approx(64 * 8192 / 64 / (step_ms / 1e3))


def test_the_bubble_is_the_textbook_one():
    for chunks in (1, 5):
        split = _plan(LLAMA, {"parallel.vpp": chunks}).speed.split_ms
        passes = sum(split.values()) - split["bubble"] - split["optimizer"] - split["data"]
        assert split["bubble"] / passes == pytest.approx(3 / (16 * chunks), rel=0.1)


@pytest.mark.parametrize(
    ("job", "part", "cheaper", "dearer"),
    [
        (LLAMA, "tensor", {"tp_comm_overlap": True}, {}),
        (LLAMA, "compute", {}, {"recompute_granularity": "full"}),
        (LLAMA, "compute", {"fp8": "hybrid"}, {}),
        (LLAMA, "context", {}, {"parallel.cp": 2}),
        (LLAMA, "data", {}, {"overlap_grad_reduce": False}),
        (QWEN, "expert", {}, {"parallel.ep": 16}),
        (QWEN, "expert", {"overlap_moe_expert_parallel_comm": True}, {}),
        (QWEN, "host", {"graphs.impl": "transformer_engine"}, {}),
        (QWEN, "memory", {"kernels.fused": True}, {"kernels.fused": False}),
        (f"{QWEN} optimizer=muon", "optimizer", {"kernels.use": ["muon"]}, {"kernels.use": []}),
    ],
)
def test_each_choice_shows_in_its_own_part(job, part, cheaper, dearer):
    assert _plan(job, cheaper).speed.split_ms[part] < 0.95 * _plan(job, dearer).speed.split_ms[part]


def test_a_token_budget_gives_days_and_gpu_hours():
    plan = _plan(f"{LLAMA} plan.tokens=15e12")
    hours = 15e12 / plan.speed.tokens_per_s_per_gpu / 3600
    assert plan.to_dict()["budget"] == pytest.approx(
        {"tokens": 15e12, "days": hours / 64 / 24, "gpu_hours": hours}
    )
    assert f"{hours:,.0f} GPU-hours for 15T tokens" in repr(plan)


def test_hardware_without_a_measurement_is_a_projection():
    assert "projection" not in repr(_plan(LLAMA))
    assert "projection" in repr(_plan("model=llama3_8b hw=vrnvl72"))


def test_efficiencies_are_keys_that_take_effect_or_are_refused():
    slower = _plan(f"{LLAMA} plan.efficiencies.h100.gemm=0.3")
    assert slower.speed.step_ms > 1.5 * _plan(LLAMA).speed.step_ms
    for bad in ("plan.efficiencies.h100.gemm=0", "plan.efficiencies.all.gem=0.5"):
        assert not _plan(f"{LLAMA} {bad}").ok


def test_flops_follow_a_hand_count_and_ignore_recomputation():
    def flops(values):
        return flops_per_token(resolve(varied(_config("model=deepseek_v3 hw=cpu"), values, "the test")))

    hidden, expert, whole = 7168, 3 * 7168 * 2048, flops({})
    assert whole - flops({"q_lora_rank": 1024}) == 6 * 62 * 512 * (hidden + 128 * 192)
    assert whole - flops({"moe_router_topk": 4}) == 6 * 59 * 4 * expert
    attention = (
        1536 * (hidden + 128 * 192) + hidden * 576 + 128 * (512 * 256 + 128 * hidden) + 4096 * 128 * 160
    )
    depth = attention + 9 * expert + 256 * hidden + 2 * hidden**2 + 129280 * hidden
    assert flops({"mtp_num_layers": 2}) - whole == 6 * depth
    assert flops({"recompute_granularity": "full"}) == whole


def test_an_unknown_gpu_has_memory_but_neither_mfu_nor_speed():
    plan = _plan(LLAMA, {"hw.name": "unknown", "hw.peak_tflops": {}})
    assert plan.to_dict()["tokens_per_s_per_gpu"] is None
    assert plan.to_dict()["memory_gib"] > 0
    assert "MFU" not in repr(plan)


@pytest.mark.parametrize(
    ("rank", "micro_batches", "busy_ms"),
    [
        ("model=qwen3_235b_a22b", 8, 437),
        ("model=qwen3_30b_a3b dispatch=alltoall", 4, 736),
        ("model=deepseek_v3 dispatch=alltoall", 8, 768),
    ],
)
def test_our_kernels_are_predicted_within_a_tenth_of_their_busy_time_on_an_h100(rank, micro_batches, busy_ms):
    config = _config(f"{rank} hw=h100 precision=fp8_cs recipe=fast rehearse.micro_batches={micro_batches}")
    job = for_one_rank(resolve(config), Machine(replace(config.hw, local=True), 1, True))
    assert predicted(job)["busy_ms"] == pytest.approx(busy_ms, rel=0.1)
