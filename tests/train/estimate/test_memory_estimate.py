import functools
import random

import pytest

import train
from train.estimate import activations, scratch
from train.estimate.blocks.base import EXPERT_TILE
from train.estimate.shards import RankShape
from train.planning.resolver import resolve
from train.planning.search.variation import varied

QWEN = "model=qwen3_30b_a3b model.num_layers=4 hw=h200 recipe=none gpus=1 micro_batch_size=2 kernels=stock"
LLAMA = "model=llama3_8b hw=b200 recipe=none gpus=16 global_batch_size=256 micro_batch_size=1"
DEEPSEEK = "model=deepseek_v3 hw=gb200 precision=fp8_mx gpus=256 parallel.pp=4"


@functools.cache
def _config(overrides):
    return train.compose(*overrides.split(), "plan.check_memory=false")


def _memory(overrides, **values):
    named = {name.replace("__", "."): value for name, value in values.items()}
    return train.plan(varied(_config(overrides), named, "the test")).memory


def _part(name, overrides, **values):
    return _memory(overrides, **values).ranks[0].allocated[name]


def test_the_state_of_a_dense_model_is_a_hand_count():
    gib = 8_030_261_248 / 2**30
    held = _memory(LLAMA).ranks[0].allocated
    assert (held["weights"], held["gradients"]) == pytest.approx((2 * gib, 4 * gib))
    assert held["optimizer"] == pytest.approx(12 * gib / 16)
    sharded = _memory(LLAMA, use_megatron_fsdp=True).ranks[0].allocated
    assert (sharded["weights"], sharded["gradients"]) == pytest.approx((2 * gib / 16, 4 * gib / 16))


def test_top_k_and_each_recomputed_module_move_the_estimate():
    whole = _memory(QWEN).peak_gib
    # Each route keeps its input, the first layer's output and the activation, in four layers.
    six_routes = 6 * 8192 * (2048 + 3 * 768) * 2 * 4 / 2**30
    assert whole - _memory(QWEN, moe_router_topk=2).peak_gib == pytest.approx(six_routes, rel=0.01)
    peaks = [
        _memory(QWEN, recompute_granularity="selective", recompute_modules=[module]).peak_gib
        for module in ("core_attn", "layernorm", "moe_act", "moe")
    ]
    assert whole > peaks[0] > peaks[1] > peaks[2] > peaks[3]


def test_twice_the_expert_ranks_halve_expert_weights_and_leave_the_optimizer():
    few, many = (_memory(DEEPSEEK, parallel__ep=ep).ranks[1] for ep in (32, 64))
    assert few.parameters - many.parameters == 16 * 4 * 3 * 7168 * 2048  # Four experts in sixteen layers.
    assert few.allocated["optimizer"] == pytest.approx(many.allocated["optimizer"])
    plan = train.plan(_config(DEEPSEEK))
    assert f"on stage {plan.memory.fullest.rank}, the fullest" in repr(plan)


def test_graphs_have_a_reserve_that_grows_with_the_micro_batches_in_flight():
    def reserve(micro_batches, impl="transformer_engine"):
        graphs = {"graphs__impl": impl, "graphs__modules": ["attn"] if impl != "none" else None}
        memory = _memory(LLAMA, parallel__pp=4, global_batch_size=4 * micro_batches, **graphs)
        return memory.ranks[0].reserves["graphs"]

    assert reserve(32) > 3 * reserve(1) > reserve(32, "none") == 0


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("activations", {"parallel__cp": 2}),
        ("activations", {"parallel__tp": 2}),
        ("activations", {"cpu_offloading": True, "cpu_offloading_num_layers": 8}),
        ("activations", {"fine_grained_activation_offloading": True, "offload_modules": ["core_attn"]}),
        (
            "activations",
            {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 4},
        ),
        ("weights", {"parallel__gtp": 4}),
        ("weights", {"fp4": "e2m1", "fp4_param": True}),
        ("gradients", {"grad_reduce_in_fp32": False}),
        ("optimizer", {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bfloat16"}),
        ("logits", {"kernels__fused": True}),
    ],
)
def test_each_saving_shows_in_its_own_part(name, values):
    assert _part(name, LLAMA, **values) < 0.95 * _part(name, LLAMA)


def _with_and_without_bf16_layers(sharding):
    mixed = _config(f"{LLAMA} precision=fp8_cs ++megatron.first_last_layers_bf16=true {sharding}")
    share = RankShape(resolve(mixed))
    parts = tuple(share.held_parts(0))
    only_fp8 = tuple(part for part in parts if part.quantized or part.name not in ("attn", "mlp"))
    return [scratch.of_parts(share, chosen) for chosen in (parts, parts[::-1], only_fp8)]


def test_bf16_layers_among_fp8_ones_are_gathered_in_bf16():
    layer = 4096 * (6144 + 4096 + 3 * 14336)
    *mixed, fp8 = _with_and_without_bf16_layers("parallel.gtp=4 precision=fp8_mx")
    assert [each.always - fp8.always for each in mixed] == pytest.approx([2 * layer] * 2)
    *mixed, fp8 = _with_and_without_bf16_layers("parallel=fsdp")
    assert [each.beside_logits - fp8.beside_logits for each in mixed] == pytest.approx([layer] * 2)


def test_the_kernels_sizes_are_the_ones_that_the_estimate_assumes():
    from train_kernels import head, layout

    assert (activations.HEAD_CHUNK, EXPERT_TILE) == (head.CHUNK, layout.TILE)


@pytest.mark.parametrize(
    "overrides",
    [
        "model=llama3_70b hw=h100 parallel.pp=1",
        "model=llama3_8b hw=h100 recipe=none micro_batch_size=8",
        "model=qwen3_235b_a22b hw=h100 gpus=8",
    ],
)
def test_a_job_that_cannot_fit_is_refused_and_its_fix_works(overrides):
    (problem,) = [
        each for each in train.plan(train.compose(*overrides.split())).problems if "memory" in each.keys
    ]
    assert problem.severity == "error"
    assert "plan.check_memory=false" in problem.message
    assert "plan.check_memory=false" not in problem.fix
    fixed = train.plan(train.compose(*overrides.split(), *problem.fix))
    assert fixed.ok and fixed.memory.fits(), fixed


def test_the_user_can_overrule_the_refusal():
    plan = train.plan(_config("model=llama3_70b hw=h100 recipe=none gpus=8"))
    assert plan.ok
    assert [problem.severity for problem in plan.problems if problem.keys == ("memory",)] == ["warning"]


def test_no_layout_however_senseless_makes_the_plan_raise():
    rng = random.Random(0)
    choices = {
        **{f"parallel.{name}": (1, 2, 3, 64) for name in ("tp", "pp", "vpp", "cp", "ep", "etp", "gtp")},
        "gpus": (1, 3, 8, 4096),
        "seq_length": (1, 7, 4096),
        "model.num_layers": (1, 2, 13),
        "model.mtp_num_layers": (0, 1, 3),
        "model.num_moe_experts": (None, 1, 8),
        "pipeline_model_parallel_layout": ("", "E|L", "t*99|", "Etm|mL", "(("),
        "num_layers_in_first_pipeline_stage": (1, 500),
        "recompute_granularity": ("full", "selective", "nonsense"),
        "recompute_num_layers": (0, 1, 99),
        "use_megatron_fsdp": (True,),
        "hw.memory_gib": (None, 0.0),
        "hw.memory_gb_s": (None, 0.0),
    }
    bases = [_config(f"model={name} hw=gb200 recipe=none") for name in ("deepseek_v3", "nemotron_3_super")]
    for _ in range(60):
        values = {key: rng.choice(choices[key]) for key in rng.sample(sorted(choices), 3)}
        plan = train.plan(varied(rng.choice(bases), values, "the test"))
        assert plan.to_dict() and repr(plan) and plan._repr_html_(), values
        assert plan.memory is None or plan.memory.peak_gib > 0, values


def test_a_proxy_is_cut_until_it_fits():
    job = resolve(train.compose("model=deepseek_v3", "hw=gb200", "proxy=node"))
    assert train.plan(job.config).memory.fits()


def test_a_published_recipe_is_warned_of_but_not_refused_until_it_is_made_fuller():
    recipe = "model=llama31_405b hw=gb200 precision=bf16 gpus=128 steps=7"
    for more, severity in (((), "warning"), (("++megatron.grad_reduce_in_fp32=true",), "error")):
        plan = train.plan(train.compose(*recipe.split(), *more))
        assert [problem.severity for problem in plan.problems if problem.keys == ("memory",)] == [severity]
        (fix,) = (problem.fix for problem in plan.problems if problem.keys == ("memory",))
        assert train.plan(train.compose(*recipe.split(), *more, *fix)).memory.fits()


@pytest.mark.parametrize(("width", "tokens"), [(1024, 16384), (1040, 16384), (1024, 22528)])
def test_the_experts_rows_are_counted_only_where_the_kernels_keep_them(width, tokens):
    import torch

    from train_kernels import activation_gemm, layout

    job = f"{QWEN} kernels=fused model.moe_ffn_hidden_size={width} seq_length={tokens // 2} graphs=none"
    kept, asked = (_part("activations", job, graphs__impl=impl) for impl in ("local", "none"))
    rows = layout.from_routing_map(torch.zeros(tokens, 128, dtype=torch.bool), 8)

    saved = 4 * rows.rows * 2048 * 2 / 2**30 * activation_gemm.gathering_pays(rows, width)
    assert kept - asked == pytest.approx(saved, abs=1e-6)
