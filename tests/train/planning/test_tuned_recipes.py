"""Each tuned recipe resolves to NVIDIA's job, passes every check, and gives way to the user's choices."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import pytest

from support.megatron_validation import refused_by_megatron
from support.quick_configs import composed, errors, sources, values_of, with_values
from train.checks import check
from train.config import recipes
from train.config.megatron_fields import FIELDS
from train.config.origins import Tier
from train.config.sources import SHIPPED
from train.job.layers import dispatcher, expand_layout
from train.planning.resolver import resolve


def _read_reference():
    header, *rows = map(json.loads, (Path(__file__).parent / "tuned_recipes.jsonl").open())
    found = [{} for _ in range(header["recipes"])]
    for key, value, runs in rows:
        for ends in (run.split("-") for run in runs.split()):
            for recipe in found[int(ends[0]) : int(ends[-1]) + 1]:
                recipe[key] = value
    names = ("model", "hw", "precision", "variant", "gpus")
    return {recipes.Cell(*(recipe.pop(name) for name in names)): recipe for recipe in found}


REFERENCE = _read_reference()
# Our own tuning of each H100 cell with experts, which H200 gets too, and the cell that it builds on.
FAST = {
    replace(cell, hw=hw, variant=f"fast_{cell.variant}".removesuffix("_default")): cell
    for cell in REFERENCE
    for hw in ("h100", "h200")
    if cell.hw == "h100" and not cell.model.startswith("llama")
}
HYBRIDEP_ONLY = ("moe_hybridep_num_sms_preprocessing", "env.NVLINK_DOMAIN_SIZE", "env.USE_MNNVL",
                 "env.NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN",
                 "env.NUM_OF_TOKENS_PER_CHUNK_COMBINE_API")  # fmt: skip
# The one list of exceptions: where each of the reference's values is left out. docs/recipes.md says why.
LEFT_OUT = {
    "masked_softmax_fusion": lambda m: True,
    "persist_layer_norm": lambda m: True,
    "moe_pad_experts_for_cuda_graph_inference": lambda m: True,
    **dict.fromkeys(HYBRIDEP_ONLY, lambda m: dispatcher(m) != "hybridep"),
    "moe_mlp_glu_interleave_size": lambda m: not m.gated_linear_unit,
    "high_priority_a2a_comm_stream": lambda m: not m.overlap_moe_expert_parallel_comm,
    "cross_entropy_fusion_impl": lambda m: not m.cross_entropy_loss_fusion,
    "moe_combine_bwd_dtype": lambda m: m.deterministic_mode,
}
# What the reference keeps with the architecture, or says once for all recipes.
UNLISTED = {"bf16": True, "params_dtype": "bfloat16", "pipeline_dtype": "bfloat16"}


def _config(cell):
    """The GPU count only selects the recipe: it is left as the recipe's, so that it too can give way."""
    config = composed(*cell.overrides, "benchmark=true", "data=mock", "kernels=stock")
    origins = config.context.origins | {"gpus": config.context.origins["gpus"].replaced}
    return replace(config, context=replace(config.context, origins=origins))


@functools.cache
def _job(cell):
    return resolve(_config(cell))


def _user_buffers(settings):
    """With the defaults of Transformer Engine's `initialize_ub` filled in. It decides `fp8_buf` itself."""
    rings = ("qkv_fprop", "fc1_fprop", "proj_dgrad", "fc2_dgrad")
    methods = dict.fromkeys(rings, "ring_exchange") | dict.fromkeys(("proj_fprop", "fc2_fprop"), "pipeline")
    methods |= dict.fromkeys(("qkv_dgrad", "qkv_wgrad", "fc1_dgrad", "fc1_wgrad"), "bulk")
    full = {}
    for gemm, method in methods.items():
        sizes = {"num_sm": 1, "cga_size": 1} if gemm in rings else {"num_sm": 16, "cga_size": 2}
        rest = {"set_sm_margin": gemm not in rings, "num_splits": 4, "aggregate": False, "atomic_gemm": False}
        full[gemm] = {"method": method, **sizes, **rest, **settings.get(gemm, {}), "fp8_buf": None}
    return full


COMPARED_AS = {
    "pipeline_model_parallel_layout": lambda layout: layout and expand_layout(layout),
    "hybrid_layer_pattern": lambda pattern: pattern.partition("/")[0],
    "engine.tp_overlap": _user_buffers,
    "quant_recipe": bool,  # The reference has only its name.
}


def _corrections(job):
    """Where we set another value than the reference's, which could not run. docs/recipes.md says why."""
    m = job.megatron
    if m.use_layer_wise_distributed_optimizer:
        yield from ((f"{kind}_param{end}", False) for kind in ("fp8", "fp4") for end in ("", "_gather"))
    if m.use_megatron_fsdp and m.mtp_num_layers:
        yield "gradient_accumulation_fusion", False
    if m.linear_attention_freq and job.config.hw.name == "h100":
        yield "gdn_kernel_backend", "torch"
    if job.config.context.tuned_recipe == "gpt_oss_20b/vrnvl72:nvfp4@8":
        yield "env.NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", "2"


def _differences(job, reference):
    wanted = {
        key: value for key, value in reference.items() if not LEFT_OUT.get(key, lambda m: False)(job.megatron)
    }
    # Megatron computes these from the counts of weight shards, and from the pattern.
    derived = ("gtp_weight_remat_size", "is_hybrid_model")
    defaults = {
        n: f.default for n, f in FIELDS.items() if f"model.{n}" not in job.values and n not in derived
    }
    unset = dict.fromkeys(key for key in job.values if key.startswith("env."))
    actual = job.values | job.all_fields | {"hybrid_layer_pattern": job.config.model.hybrid_layer_pattern}
    for key, value in (defaults | UNLISTED | unset | wanted | dict(_corrections(job))).items():
        form = COMPARED_AS.get(key, lambda same: same)
        if form(actual.get(key, defaults.get(key))) != form(value):
            yield key, actual.get(key), value


def test_the_catalogue_is_the_reference_the_node_proxy_and_our_own():
    node = recipes.Cell("deepseek_v3", "gb200", "fp8_mx", "node", 4)

    assert set(recipes.catalogue(sources())) == {*REFERENCE, node, *FAST}
    assert len({(cell.model, cell.hw, cell.precision) for cell in REFERENCE}) == 237


@pytest.mark.parametrize("model", dict.fromkeys(cell.model for cell in REFERENCE))
def test_each_recipe_equals_the_reference(model):
    for cell in (cell for cell in REFERENCE if cell.model == model):
        job = _job(cell)

        assert not list(_differences(job, REFERENCE[cell])), cell
        assert not [problem for problem in check(job) if problem.severity == "error"], cell
        assert all(change.key.startswith("model.") and cell.variant == "proxy" for change in job.changes), (
            cell
        )


def test_each_recipe_passes_megatrons_validation():
    assert refused_by_megatron({cell: _job(cell) for cell in REFERENCE}) == {}


def test_recipe_fast_adds_graphs_and_our_experts_and_keeps_the_rest():
    without_experts = set()
    for cell, base in FAST.items():
        if cell.hw == "h100":
            job, theirs = resolve(composed(*cell.overrides, "benchmark=true", "data=mock")), _job(base)
            assert not [problem for problem in check(job) if problem.severity == "error"], cell
            assert job.config.graphs.impl == "transformer_engine" and "attn" in job.config.graphs.modules
            assert (job.config.parallel, job.global_batch_size) == (
                theirs.config.parallel,
                theirs.global_batch_size,
            )
            for name in (name for name in FIELDS if "overlap" in name or "dispatcher" in name):
                assert job.all_fields.get(name) == theirs.all_fields.get(name), (cell, name)
            if "experts" not in job.config.kernels.use:
                without_experts.add((cell.model, cell.precision))
    assert len(FAST) == 2 * 26
    expected = {("nemotron_3_super", "bf16")}  # Its recipe pads the experts to their capacity.
    expected |= {("gpt_oss_120b", "bf16"), ("gpt_oss_120b", "fp8_cs")}  # Its experts have biases and a clamp.
    expected.add(("nemotron_35_lightning", "bf16"))  # Its recipe offloads the experts' activations.
    assert without_experts == expected


def test_every_entry_of_every_file_is_reached():
    reached = set()
    for cell in recipes.catalogue(sources()):
        request = recipes.Request(
            cell.model, cell.hw, cell.precision, cell.variant, cell.gpus, benchmark=True
        )
        reached |= {source for source, _ in recipes.select(request, sources()).layers}
    files = [
        sources().read(str(path.relative_to(SHIPPED).with_suffix("")))
        for path in SHIPPED.glob("tuned/**/*.*")
    ]

    assert {f"{file.path}: {name}" for file in files for name in file.content} == reached


def test_the_largest_count_is_the_default():
    for model, hw, precision in {(cell.model, cell.hw, cell.precision) for cell in REFERENCE}:
        counts = [
            c.gpus
            for c in REFERENCE
            if (c.model, c.hw, c.precision, c.variant) == (model, hw, precision, "default")
        ]
        recipe = recipes.select(recipes.Request(model, hw, precision, "auto", None, False), sources())

        assert recipe.name == f"{model}/{hw}:{precision}@{max(counts)}"


def _kind(cell):
    """Recipes of one kind meet a choice in the same way."""
    m = _job(cell).megatron
    features = (
        m.overlap_moe_expert_parallel_comm, m.use_megatron_fsdp and m.megatron_fsdp_version, m.cpu_offloading,
        m.fine_grained_activation_offloading, m.moe_router_padding_for_quantization, m.recompute_granularity,
        m.moe_pad_expert_input_to_capacity, m.deterministic_mode, m.is_hybrid_model,
        cell.precision == "fp8_ds",
    )  # fmt: skip
    return cell.hw == "h100", dispatcher(m), m.cuda_graph_impl, bool(m.num_moe_experts), features


@functools.cache
def _one_of_each_kind():
    return list({_kind(cell): cell for cell in REFERENCE}.values())


def _is_allowed(choice, job):
    if choice.startswith("dispatch=") and not job.megatron.num_moe_experts:
        return None
    if choice == "dispatch=deepep":
        return job.config.hw.nvlink_domain == 8
    return not (choice == "graphs=full_iteration" and job.precision == "fp8_ds")


@pytest.mark.parametrize("group", ["dispatch", "graphs"])
def test_any_option_works_on_top_of_any_recipe(group):
    jobs = {}
    for choice in (f"{group}={option}" for option in sources().options(group)):
        values = values_of([choice])
        for cell in _one_of_each_kind():
            if (allowed := _is_allowed(choice, _job(cell))) is None:
                continue
            job = resolve(with_values(_config(cell), values, Tier.GROUP))
            refused = [problem for problem in check(job) if problem.severity == "error"]

            assert bool(refused) != allowed, (cell, choice, refused)
            assert values.items() <= job.values.items()
            jobs |= {(cell, choice): job} if allowed else {}
    assert refused_by_megatron(jobs) == {}


@pytest.mark.parametrize("change", ["parallel.pp=1", "parallel.pp=3", "parallel.pp=8", "model.num_layers=10"])
def test_another_pipeline_or_depth_just_works(change):
    values, jobs = values_of([change]), {}
    for cell in [cell for cell in _one_of_each_kind() if _job(cell).config.parallel.pp > 1]:
        job = resolve(with_values(_config(cell), values))
        if job.megatron.mtp_num_layers and "gdn" in job.layers[-1]:  # MTP cannot repeat that layer.
            assert check(job)[0].fix == ("model.mtp_num_layers=null",)
            continue
        jobs[cell] = job

        assert not [problem for problem in check(job) if problem.severity == "error"], cell
        assert values.items() <= job.values.items()
        assert sum(len(stage.layers) for stage in job.stages) == job.megatron.num_layers
    assert refused_by_megatron(jobs) == {}


def test_every_cell_plans_under_the_tiny_proxy():
    origins = composed("proxy=tiny").context.origins
    tiny = {key: origins[key].value for key in ("proxy.kind", "proxy.sizes")}
    for cell in REFERENCE:
        assert not errors(with_values(_config(cell), tiny, Tier.GROUP)), cell
