"""Every layout must train the model that one process trains."""

import functools
import shlex

import pytest

from support.ranks import BRIEF, train_in_forks

LAYOUTS = [
    ("llama3_8b", "gpus=2"),
    ("llama3_8b", "parallel.tp=2"),
    ("llama3_8b", "parallel.tp=2 ++megatron.sequence_parallel=false"),
    ("llama3_8b", "parallel.tp=4"),
    ("llama3_8b", "parallel.pp=3"),
    ("llama3_8b", "parallel.pp=2 parallel.vpp=2 gpus=4"),
    ("llama3_8b", "parallel.cp=2"),
    ("llama3_8b", "parallel=fsdp gpus=2"),
    ("llama3_8b", "parallel=fsdp gpus=2 ++megatron.megatron_fsdp_version=2"),
    ("llama3_8b", "gpus=2 ++megatron.use_distributed_optimizer=false"),
    ("qwen3_0p6b", "parallel.tp=2 parallel.pp=2"),
    ("qwen3_30b_a3b", "parallel.ep=2 dispatch=allgather"),
    ("deepseek_v3", "parallel.ep=2"),
    ("deepseek_v3", "parallel.tp=2"),
    ("deepseek_v3", "parallel.pp=3 \"++megatron.pipeline_model_parallel_layout='Ett|ttm|L'\""),
    ("deepseek_v3", "++megatron.mla_down_proj_fusion=true"),
    ("deepseek_v3", "parallel.cp=2"),
    ("deepseek_v3", "parallel.tp=2 parallel.ep=2 parallel.pp=2 parallel.vpp=2"),
    ("deepseek_v3", "parallel=fsdp parallel.ep=2"),
    (
        "deepseek_v3",
        "++megatron.recompute_granularity=selective ++megatron.recompute_modules=[mla_up_proj,moe]",
    ),
    ("moonlight_16b_a3b", "parallel.tp=2 parallel.ep=2"),
    ("gpt_oss_20b", "parallel.tp=2 parallel.ep=2"),
    ("gpt_oss_20b", "parallel.cp=2"),
    (
        "qwen3_next_80b_a3b",
        "parallel.pp=2 parallel.cp=2 ++megatron.recompute_granularity=selective "
        "++megatron.recompute_modules=[gdn]",
    ),
    ("nemotron_3_super", "parallel.tp=2 parallel.ep=2"),
    ("nemotron_3_super", "parallel.pp=2 parallel.cp=2"),
    ("nemotron_3_super", "parallel=fsdp parallel.ep=2"),
    ("nemotron_3_super", "parallel=fsdp gpus=2 ++megatron.megatron_fsdp_version=2"),
]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return functools.cache(
        lambda model: train_in_forks(tmp_path_factory.mktemp(model), f"model={model}", *BRIEF)
    )


@pytest.mark.parametrize(("model", "layout"), LAYOUTS)
def test_layout_matches_one_process(model, layout, one_process, tmp_path):
    records = train_in_forks(tmp_path, f"model={model}", *BRIEF, *shlex.split(layout))

    assert len(records) == 3
    for record, expected in zip(records, one_process(model), strict=True):
        for name in expected.keys() & {"loss", "grad_norm", "val_loss", "aux_loss", "mtp_loss"}:
            assert record[name] == pytest.approx(expected[name], rel=1e-4), (name, record["step"])


def test_gated_delta_net_under_tensor_and_expert_parallelism(one_process, tmp_path):
    """Every tensor's first gradient agrees within 1e-5, but by the third step that has grown to 2e-4."""
    model = "qwen3_next_80b_a3b"
    records = train_in_forks(tmp_path, f"model={model}", *BRIEF, "parallel.tp=2", "parallel.ep=2")

    for record, expected, bound in zip(records, one_process(model), (1e-5, 1e-4, 1e-3), strict=True):
        for name in ("loss", "grad_norm", "aux_loss", "mtp_loss"):
            assert record[name] == pytest.approx(expected[name], rel=bound), (name, record["step"])
