"""What a job demands of a node, on nodes whose libraries are described here."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.quick_configs import composed
from train.actions.rehearse.adapt import for_one_rank
from train.checks import check, libraries, machine, releases, startup, toolchain
from train.config.schema import Context, Machine
from train.errors import RunError
from train.job import Job
from train.launch.local import WORKER
from train.planning.resolver import resolve
from train.storage.run_folder import RunFolder

HEADLINE = "model=deepseek_v3 hw=gb200 precision=fp8_mx"
ULTRA = "model=nemotron_3_ultra hw=gb200 precision=fp8_mx"
IN_A_GRAPH = (
    "model=qwen3_30b_a3b hw=h100 precision=bf16 dispatch=hybridep graphs=full_iteration kernels=stock"
)
RESIDUAL_NORM = "model=deepseek_v3 hw=gb300 precision=fp8_mx recipe=hsdp"
RESIDUAL_NORM += " ++megatron.fp8_dot_product_attention=false"
FP8_ATTENTION = f"{HEADLINE} ++megatron.fp8_dot_product_attention=true"
CLIPPED = "model=small hw=h100 ++megatron.qk_clip=true"
MASKED_SINKS = "model=gpt_oss_20b hw=h100 gpus=16 data.mask_documents=true"
REGISTERED = "model=gpt_oss_20b hw=gb200 precision=nvfp4"
RECOMPUTED = "model=deepseek_v3 hw=h100 precision=bf16 dispatch=alltoall"
PINS = Path(__file__).parents[3] / "requirements"


def pinned(package):
    text = "".join(path.read_text() for path in PINS.glob("*.txt"))
    return re.search(rf"^{package}==(.*)", text, re.MULTILINE)[1]


def numbers(version):
    return tuple(map(int, version.split(".")[:3]))


@pytest.fixture
def node(monkeypatch):
    """By default, one after `make gpu`, with the packages that are built from source."""

    def describe(
        nccl=None, cublas=None, cudnn=None, frontend=None, nvcc="/bin/nvcc", wheel=(2, 21), without=(),
        tool=None, unlinked=(),
    ):  # fmt: skip
        modules = {
            "transformer_engine.pytorch.ep": SimpleNamespace(tex=SimpleNamespace(ep_initialize=print)),
            "deep_ep": SimpleNamespace(HybridEPBuffer=object),
            "cudnn": SimpleNamespace(__version__=frontend or pinned("nvidia-cudnn-frontend")),
        }
        for name in (
            "torch",
            "transformer_engine.pytorch",
            "cutlass",
            "causal_conv1d",
            "mamba_ssm",
            "lm_eval",
            *modules,
        ):
            monkeypatch.setitem(sys.modules, name, None if name in without else modules.get(name, object()))
        monkeypatch.setattr(releases, "nccl", lambda: nccl or numbers(pinned("nvidia-nccl-cu13")))
        monkeypatch.setattr(releases, "cublas", lambda: cublas or numbers(pinned("nvidia-cublas")))
        monkeypatch.setattr(releases, "cudnn", lambda: cudnn or numbers(pinned("nvidia-cudnn-cu13")))
        monkeypatch.setattr(releases, "nvcc", lambda: nvcc)
        monkeypatch.setattr(toolchain, "missing_tool", lambda: tool)
        monkeypatch.setattr(
            toolchain, "link_error", lambda name: f"no -l{name}" if name in unlinked else None
        )
        monkeypatch.setattr(libraries, "installed_release", lambda package: wheel)

    return describe


def findings(line):
    job = resolve(composed(*line.split()))
    unmet = [
        f"{each.title}: {each.obstacle()}" for each in libraries.needed_libraries(job) if each.obstacle()
    ]
    return unmet, list(libraries.slower_paths(job))


def test_the_pinned_releases_meet_every_need(node):
    node()

    for line in (HEADLINE, ULTRA, IN_A_GRAPH, RESIDUAL_NORM, FP8_ATTENTION, CLIPPED, MASKED_SINKS):
        assert findings(line) == ([], []), line


def test_gtp_needs_only_one_of_its_two_allocators(node):
    for library in ("cuda", "nccl"):
        node(unlinked=[library])
        assert findings(ULTRA) == ([], [])


def test_a_plain_job_demands_no_release(node):
    node(
        nccl=(2, 28, 9),
        cublas=(13, 1, 0),
        cudnn=(9, 19, 0),
        nvcc=None,
        tool="ninja is not on the PATH",
        without=("cudnn", "cutlass", "mamba_ssm", "deep_ep"),
    )

    assert findings("model=llama3_8b hw=h100") == findings("experiment=qwen3_30b_4l hw=h100") == ([], [])


@pytest.mark.parametrize(
    ("line", "differences", "unmet"),
    [
        (HEADLINE, {"nccl": (2, 28, 9), "wheel": None}, "NCCL 2.30.4 or later.*2.28.9 is loaded"),
        (HEADLINE, {"nccl": (2, 30, 7)}, "NCCL 2.32.3 or later.*2.30.7 is loaded"),
        (HEADLINE, {"nvcc": None}, "nvcc"),
        (ULTRA, {"frontend": "1.29.1"}, "frontend 1.33 or later: 1.29.1 is loaded"),
        (ULTRA, {"without": ["causal_conv1d"]}, "causal-conv1d"),
        (ULTRA, {"unlinked": ["cuda", "nccl"]}, "allocator of registered buffers: no -lnccl"),
        (REGISTERED, {"unlinked": ["nccl"]}, "allocator of registered buffers: no -lnccl"),
        ("hw=cpu eval.tasks=[piqa]", {"without": ["lm_eval"]}, "lm-eval"),
        (RECOMPUTED, {"tool": "ninja is not on the PATH"}, "for this recomputation: ninja is not"),
        (FP8_ATTENTION, {"cudnn": (9, 19, 0)}, "cuDNN 9.21 or later, for this attention.*9.19.0 is loaded"),
        (RESIDUAL_NORM, {"cudnn": (9, 19, 0)}, "cuDNN 9.21 or later, for a norm"),
        (CLIPPED, {"cudnn": (9, 19, 0)}, "cuDNN 9.21 or later, for attention's largest logits"),
        (MASKED_SINKS, {"cudnn": (9, 25, 1)}, "cuDNN 9.26 or later, for sinks"),
        (IN_A_GRAPH, {"cublas": (13, 3, 0)}, "cuBLAS 13.4 or later.*13.3.0 is loaded"),
    ],
)
def test_an_unmet_need_is_named_with_what_was_found(line, differences, unmet, node):
    node(**differences)

    (found,), _ = findings(line)
    assert re.search(unmet, found)


@pytest.mark.parametrize(
    ("line", "absent", "consequence"),
    [
        (HEADLINE, "cutlass", "not fused"),
        (ULTRA, "mamba_ssm", "norm runs in plain PyTorch"),
        (f"{ULTRA} ++megatron.mamba_kernel_backend=triton", "causal_conv1d", "scan runs in plain PyTorch"),
    ],
)
def test_a_slower_path_is_never_taken_in_silence(line, absent, consequence, node):
    node(without=[absent])

    unmet, (notice,) = findings(line)
    assert not unmet and consequence in notice


def test_a_worker_names_an_old_cublas_before_it_imports_megatron(tmp_path):
    """The packages here stand for a Transformer Engine that cannot load, and for what it never gets to."""
    site, symbol = tmp_path / "site", "cublasLtGroupedMatrixLayoutInit_internal"
    site.mkdir()
    (site / "transformer_engine.py").write_text(f"raise OSError('undefined symbol: {symbol}')")
    (site / "megatron.py").write_text("raise SystemExit('Megatron was imported')")
    (site / "torch.py").touch()
    folder = RunFolder(tmp_path)
    folder.logs.mkdir()
    folder.write_job(resolve(composed(*HEADLINE.split())))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *filter(None, sys.path)])}

    ended = subprocess.run([sys.executable, "-m", WORKER, tmp_path], env=environment, capture_output=True)

    error = folder.error(0).read_text()
    assert ended.returncode == 1 and error.count("The job needs") == 1
    assert "needs Transformer Engine" in error and "cuBLAS older than 13.3" in error


def test_a_node_checks_the_release_of_megatron(node, monkeypatch):
    node()
    stored = Job(replace(resolve(composed("hw=cpu")).config, context=Context()))
    monkeypatch.setattr(machine, "installed_release", lambda package: (0, 20))

    with pytest.raises(RunError, match=r"megatron-core>=0\.21"):
        startup.probe_libraries(stored)


def test_nvcc_is_looked_for_where_nccl_ep_looks(tmp_path, monkeypatch):
    def compiler(folder):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "nvcc").touch(0o755)
        return str(tmp_path / folder / "nvcc")

    for name in ("NCCL_EP_JIT_NVCC", "NVCC", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.setattr(releases.sysconfig, "get_path", lambda name: str(tmp_path))

    assert releases.nvcc() is None
    for folder in ("nvidia/cu13/bin", "path", "toolkit/bin"):
        assert compiler(folder) == releases.nvcc()


def test_a_norm_that_cudnn_lacks_on_hopper_is_warned_of():
    def fixes(*line):
        found = check(resolve(composed(*line, "norm=cudnn")))
        return [problem.fix for problem in found if "norm.cudnn" in problem.keys]

    assert fixes("model=llama31_405b", "hw=h100") == [("norm.cudnn=false",)]
    assert fixes("model=llama3_70b", "hw=h100") == fixes("model=llama31_405b", "hw=gb200") == []


def test_a_rehearsal_on_hopper_does_without_that_norm():
    job = resolve(composed("model=llama31_405b", "hw=gb200", "precision=fp8_cs"))

    adapted = for_one_rank(job, Machine(replace(composed("hw=h100").hw, local=True), 1, True))

    assert "NVTE_NORM_BWD_USE_CUDNN" in job.env.keys() - adapted.env.keys()
