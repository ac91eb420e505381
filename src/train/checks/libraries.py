"""The optional libraries that a job needs, whether this machine has each, and the overrides that do without.

docs/install.md has the same list for users.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from operator import attrgetter

from train.checks import releases, toolchain
from train.checks.activations import recomputed
from train.checks.dispatch import ALLTOALL, DISPATCH, expert_ranks
from train.checks.problem import Problem, Remedy, error
from train.checks.releases import Release, spelt
from train.checks.terms import off, without
from train.config.machine import installed_release
from train.job import Job
from train.job.layers import dispatcher
from train.traits.kernels import Kernel
from train.traits.stand_ins import STAND_INS

_ENGINE = "transformer_engine.pytorch"
_DISPATCHERS = {
    "deepep": ("deep_ep", "Buffer", "DeepEP"),
    "deepepv2": ("deep_ep", "ElasticBuffer", "DeepEP version 2"),
    "hybridep": ("deep_ep", "HybridEPBuffer", "a build of DeepEP with HybridEP"),
    "ncclep": (f"{_ENGINE}.ep", "tex.ep_initialize", "Transformer Engine built with NCCL EP"),
}
_NCCL_FOR_EP = (2, 30, 4)  # Transformer Engine's own limit.
_NCCL_OF_THE_WHEEL = (2, 32, 3)  # NCCL EP refuses a release older than the one that it was built with.
# From `is_op_fuser_grouped_tensor_path_supported` and the GEMM behind it, by what one scale covers.
_CUBLAS_ON_HOPPER = {None: (13, 4), "tensor": (13, 5), "blocks": (13, 6)}
_CUBLAS_ON_BLACKWELL, _CUBLAS_FOR_FP4 = (13, 3), (13, 4)
_CUDNN, _CUDNN_FOR_PACKED_SINKS = (9, 21), (9, 26)  # Both are later than the one that torch pins.
_FRONTEND_FOR_EXPERTS, _FRONTEND_FOR_MAMBA = (1, 23), (1, 33)  # Transformer Engine's limit, and Megatron's.
_REBUILT_IN_PLACE = {"layernorm", "mla_up_proj", "moe_act"}  # By `CheckpointWithoutOutput`, which has C++.


@dataclass(frozen=True)
class Library:
    """An optional library that a job needs, or that it is slower without."""

    module: str
    member: str | None  # Some builds of the module lack it.
    title: str
    keys: tuple[str, ...]  # What asks for it.
    instead: Remedy
    fault: Callable[[], str | None] = lambda: None  # What else is wrong, once the module has loaded.
    without_it: str = ""  # What happens to a job that can start all the same.

    def obstacle(self) -> str | None:
        """Why this machine does not meet the need, if it does not. It loads the library."""
        try:
            import_module("torch")  # It loads the CUDA libraries that pip installed, which the others link.
            module = import_module(self.module)
            if self.member:
                attrgetter(self.member)(module)
            return self.fault()
        except (ImportError, AttributeError, OSError, RuntimeError) as cause:
            if "undefined symbol: cublas" in str(cause):
                return "it does not load under a cuBLAS older than 13.3, such as the one that torch pins"
            return str(cause)

    def missing(self, why: str = "") -> Problem:
        message = f"The job needs {self.title}, which this machine lacks.{why}"
        return error(self.keys, f"{message} docs/install.md says how to get it.", self.instead)


def _at_least(oldest: Release, loaded: Callable[[], Release]) -> Callable[[], str | None]:
    return lambda: f"{spelt(loaded())} is loaded" if loaded() < oldest else None


def _lacks_nvcc() -> str | None:
    return None if releases.nvcc() else "it is neither under CUDA_HOME nor on the PATH"


def _lacks_fla() -> str | None:
    """Megatron passes over a release whose modules are not where it looks."""
    found = import_module("megatron.core.ssm.gated_delta_net.common").HAVE_FLA
    return None if found else "Megatron cannot import it, as it can release 0.5.1"


def _for_the_dispatcher(job: Job) -> Iterator[Library]:
    name = dispatcher(job.megatron)
    if name in _DISPATCHERS:
        yield Library(*_DISPATCHERS[name], DISPATCH, ALLTOALL)
    if name == "ncclep":
        oldest = _NCCL_OF_THE_WHEEL if installed_release("transformer-engine-cu13") else _NCCL_FOR_EP
        title = f"NCCL {spelt(oldest)} or later, for NCCL EP"
        yield Library(_ENGINE, None, title, DISPATCH, ALLTOALL, _at_least(oldest, releases.nccl))
        yield Library(_ENGINE, None, "nvcc, to compile NCCL EP's kernels", DISPATCH, ALLTOALL, _lacks_nvcc)


def _oldest_cublas(job: Job) -> Release:
    if (job.config.hw.capability or 0) < 10:
        return _CUBLAS_ON_HOPPER.get(None if job.emulated else job.precision_traits.scaling, (13, 4))
    return _CUBLAS_FOR_FP4 if job.megatron.fp4 and not job.emulated else _CUBLAS_ON_BLACKWELL


def _for_the_experts(job: Job) -> Iterator[Library]:
    """Transformer Engine takes a slower path in silence where it lacks one of these."""
    m, fuser = job.megatron, "use_transformer_engine_op_fuser"
    if Kernel.EXPERTS in (job.config.kernels.use or ()):
        return
    if (
        m.use_transformer_engine_op_fuser
        and job.precision_traits.scaling == "micro_blocks"
        and not job.emulated
    ):
        title = f"cuDNN's Python frontend {spelt(_FRONTEND_FOR_EXPERTS)} or later, with the CuTe DSL"
        too_old = _at_least(_FRONTEND_FOR_EXPERTS, releases.cudnn_frontend)
        slower = "the experts' GEMMs are not fused with their activation"
        yield Library("cutlass", None, title, (fuser,), {}, too_old, slower)
    elif m.use_transformer_engine_op_fuser or m.moe_use_grouped_tensor:
        oldest, in_graph = _oldest_cublas(job), m.cuda_graph_impl == "full_iteration"
        title = f"cuBLAS {spelt(oldest)} or later, for a grouped GEMM that reads its sizes on the GPU"
        instead: Remedy = {"graphs.impl": "none"} if in_graph else {}
        if m.moe_single_grouped_weight:  # One parameter for all experts has no other path.
            instead = {**instead, "moe_single_grouped_weight": False, "moe_single_grouped_bias": False}
        slower = "" if instead else "the host waits for each layer's token counts"
        keys = ("moe_use_grouped_tensor", fuser)
        yield Library(_ENGINE, None, title, keys, instead, _at_least(oldest, releases.cublas), slower)


def _for_mamba(job: Job) -> Iterator[Library]:
    keys = ("mamba_kernel_backend",)
    if job.megatron.mamba_kernel_backend == "cudnn":
        title = f"cuDNN's Python frontend {spelt(_FRONTEND_FOR_MAMBA)} or later"
        too_old, instead = _at_least(_FRONTEND_FOR_MAMBA, releases.cudnn_frontend), {keys[0]: "triton"}
        yield Library("cudnn", None, title, keys, instead, too_old)
        yield Library("causal_conv1d", None, "causal-conv1d", keys, instead)
        slower = "Mamba's norm runs in plain PyTorch, and again in the backward pass"
        yield Library("mamba_ssm", None, "mamba-ssm", keys, {}, without_it=slower)
    elif job.on_gpu and any("mamba" in layer for layer in job.layers):
        slower = "Mamba's scan runs in plain PyTorch, which is slower and takes more memory"
        yield Library("mamba_ssm", None, "mamba-ssm", keys, {}, without_it=slower)
        yield Library("causal_conv1d", None, "causal-conv1d", keys, {}, without_it=slower)


def _cudnn(oldest: Release, what: str, keys: tuple[str, ...], instead: Remedy, slower: str = "") -> Library:
    title = f"cuDNN {spelt(oldest)} or later, for {what}"
    return Library(_ENGINE, None, title, keys, instead, _at_least(oldest, releases.cudnn), slower)


def _for_the_norms(job: Job) -> Iterator[Library]:
    name = "fused_residual_rmsnorm"
    if job.megatron.fused_residual_rmsnorm and job.env.get("NVTE_NORM_BWD_USE_CUDNN") == "1":
        yield _cudnn(_CUDNN, "a norm that adds the residual's gradient", (name,), {name: False})


def _for_attention(job: Job) -> Iterator[Library]:
    """Only under `attention_backend=auto` may Transformer Engine turn to another backend."""
    m, has_sinks = job.megatron, job.megatron.softmax_type != "vanilla"
    if m.attention_backend not in ("auto", "fused"):
        return
    slower = "attention does not run in cuDNN" if m.attention_backend == "auto" else ""
    unfused: Remedy = {"attention_backend": "unfused"}
    in_mxfp8 = m.fp8_recipe == "mxfp8" or job.env.get("NVTE_DPA_FP8_RECIPE") == "MXFP8BlockScaling"
    if m.fp8_dot_product_attention and (in_mxfp8 or has_sinks or m.window_size):
        name = "fp8_dot_product_attention"
        yield _cudnn(_CUDNN, "this attention in FP8", (name,), {name: False})
    if m.qk_clip or m.log_max_attention_logit:
        keys = ("qk_clip", "log_max_attention_logit")
        yield _cudnn(_CUDNN, "attention's largest logits", keys, unfused, slower)
    if has_sinks and job.config.data.mask_documents:
        keys = ("softmax_type", "data.mask_documents")
        yield _cudnn(_CUDNN_FOR_PACKED_SINKS, "sinks with document masking", keys, unfused, slower)


def compiled_allocators(job: Job) -> list[str]:
    """The fields for whose buffers Megatron compiles an allocator. FSDP version 2 uses PyTorch's."""
    m = job.megatron
    names = ["gtp_remat_nccl_ub", "gtp_expert_remat_nccl_ub"]
    if not (m.use_megatron_fsdp and m.megatron_fsdp_version == 2):
        names.append("nccl_ub")
    return [name for name in names if getattr(m, name)]


def _cannot_build_for_gtp() -> str | None:
    """Megatron turns to NCCL's allocator where the driver's does not build."""
    return toolchain.link_error("cuda") and toolchain.link_error("nccl")


def _for_extensions(job: Job) -> Iterator[Library]:
    """Megatron compiles these as it first needs them, which for recomputation is in a backward pass."""
    name = "recompute_modules"
    by_our_kernel = {"moe_act"} if Kernel.EXPERTS in (job.config.kernels.use or ()) else set()
    compiled = _REBUILT_IN_PLACE - by_our_kernel
    if compiled & recomputed(job):
        instead = (
            without(job, name, *compiled)
            if recomputed(job) - compiled
            else off(name, "recompute_granularity")
        )
        title = "ninja and a C++ compiler, for this recomputation"
        yield Library("torch", None, title, (name,), instead, toolchain.missing_tool)
    for name in compiled_allocators(job):
        title = "a C++ compiler and the headers of CUDA and NCCL, for the allocator of registered buffers"
        fault = partial(toolchain.link_error, "nccl") if name == "nccl_ub" else _cannot_build_for_gtp
        yield Library("torch", None, title, (name,), off(name), fault)


def _libraries(job: Job) -> Iterator[Library]:
    m = job.megatron
    if m.transformer_impl != "local":
        yield Library(
            _ENGINE, None, "Transformer Engine", ("transformer_impl",), {"transformer_impl": "local"}
        )
        yield from _for_the_norms(job)
        yield from _for_attention(job)
    if m.num_moe_experts:
        yield from _for_the_dispatcher(job)
    if m.num_moe_experts and m.transformer_impl != "local":
        yield from _for_the_experts(job)
    yield from _for_mamba(job)
    yield from _for_extensions(job)
    if m.linear_attention_freq and m.gdn_kernel_backend == "fla":
        name = "gdn_kernel_backend"
        yield Library(
            "megatron.core.ssm.gated_delta_net.common", None, "fla-core", (name,), {name: "torch"}, _lacks_fla
        )
    if job.config.eval.tasks:
        yield Library("lm_eval", None, "lm-eval", ("eval.tasks",), {"eval.tasks": []})
    if library := job.optimizer_traits.library:
        module, package = library
        yield Library(module, None, package, ("optimizer",), {"optimizer": "adam"})


def _unless_stood_in(job: Job) -> list[Library]:
    covered = {key for name in job.stand_ins for key in STAND_INS[name].covers}
    return [library for library in _libraries(job) if not covered.issuperset(library.keys)]


def needed_libraries(job: Job) -> list[Library]:
    """Those without which the job cannot run."""
    return [library for library in _unless_stood_in(job) if not library.without_it]


def slower_paths(job: Job) -> Iterator[str]:
    """A notice for each library that this machine lacks, and that the job can do without."""
    for library in _unless_stood_in(job):
        if library.without_it and (reason := library.obstacle()):
            yield f"This node lacks {library.title} ({reason}), so {library.without_it}."


def needs_rdma(job: Job) -> bool:
    """DeepEP and HybridEP reach another NVLink domain only through RDMA."""
    by_deepep = job.megatron.num_moe_experts and dispatcher(job.megatron) in (
        "deepep",
        "deepepv2",
        "hybridep",
    )
    return bool(by_deepep) and expert_ranks(job) > job.config.hw.nvlink_domain
