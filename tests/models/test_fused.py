"""Our kernels give a model the gradients, updates and checkpoints that Megatron gives it."""

import functools
import os

import pytest

from support.ranks import run_ranks
from train.launch.local import _OVER_LOOPBACK

ONE_RANK = ("dense", "unpromised", "moe", "deepseek", "dropped tokens", "latent", "recompute")
TWO_RANKS = (
    "overlapped dp",
    "tp",
    "ep",
    "one expert each",
    "allgather",
    "etp",
    "tp and ep",
    "cp",
    "pp",
    "tied mtp",
    "once per rank",
    "once with shared",
    "once with drops",
    "once to one rank",
    "hybridep",
    "deepep",
)
ON_GPU = (
    "dense",
    "moe",
    "deepseek",
    "latent",
    "rope",
    "attention",
    "mla",
    "fp8 delayed",
    "graph",
    "fp8 copies",
    "fp8 parameters",
    "fp8 head",
    "fp8 graph",
    "fp8 delayed experts",
    "fp8 delayed graph to all",
    "fp8 blocks",
    "fp8 block parameters",
    "fp8 dense blocks",
    "precision-aware",
    "fp8 precision-aware",
)
ON_TWO_GPU_RANKS = (
    "ep overlap",
    "once with shared",
    "deepep",
    "ncclep",
    "fp8 ep overlap",
    "fp8 hybridep",
    "fp8 blocks once",
    "fp8 blocks tp",
    "fp8 blocks overlap",
    "fp8 delayed once",
    "fp8 delayed once to all",
    "precision-aware ep",
)
STARVED_ON_GPU = (
    "once to one rank",
    "sorted to one rank",
    "fp8 to one rank",
    "fp8 delayed to one rank",
    "fp8 blocks to one rank",
    "overlap to one rank",
    "fp8 overlap to one rank",
    "hybridep",
    "fp8 hybridep to one rank",
    "deepep to one rank",
    "ncclep to one rank",
)


def _compare(cases, share_gpu):
    if share_gpu:
        os.environ.update(_OVER_LOOPBACK, NCCL_HOSTID=f"rank-{os.environ['RANK']}", LOCAL_RANK="0")
    from fused_training import compare_all

    return compare_all(cases)


@functools.cache
def distances(ranks, cases, gpu=False):
    environment = (
        {"NCCL_GRAPH_REGISTER": "0"} if gpu else {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    )
    return run_ranks(ranks, _compare, cases, gpu and ranks > 1, env=environment, timeout=600)[0]


@pytest.mark.parametrize("case", ONE_RANK + TWO_RANKS)
def test_training_equals_stock_on_cpu_ranks(case):
    found = (distances(1, ONE_RANK) if case in ONE_RANK else distances(2, TWO_RANKS))[case]
    assert "error" not in found, found["error"]
    assert max(found.values()) < 5e-6
    assert found["grads"] > 0, "both sides ran the same code"


def test_checkpoints_load_under_stock_and_back():
    assert distances(2, TWO_RANKS)["ep"]["checkpoint"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("case", ON_GPU + ON_TWO_GPU_RANKS + STARVED_ON_GPU)
def test_training_is_within_rounding_of_stock_on_a_gpu(case):
    group = next(group for group in (ON_GPU, ON_TWO_GPU_RANKS, STARVED_ON_GPU) if case in group)
    found = distances(1 if group is ON_GPU else 2, group, gpu=True)[case]
    assert "error" not in found, found["error"]
    assert found["losses"] < 2e-3
    # Of every step, and so of a graph's replays too. The FP8 head rounds what stock keeps in BF16.
    assert found["norms"] < (0.05 if case == "fp8 head" else 0.01)
    # FP8's rounding sends some tokens to other experts, which moves a rare expert's gradient the most.
    assert found["grads"] < (0.35 if "fp8" in case and not case.endswith("to all") else 0.1)
    assert found.get("checkpoint", 0) < 1e-2
