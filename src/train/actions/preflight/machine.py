"""Fit a miniature to this machine: stand in for what it lacks, and switch off what cannot be stood in for."""

from importlib.util import find_spec

from train.actions.preflight.pinned import fix
from train.checks.startup import unmet_libraries
from train.checks.terms import is_set
from train.config import keys
from train.config.origins import Tier, put
from train.config.schema import Machine
from train.job import Job
from train.job.layers import dispatcher
from train.resolve.attention import fla_obstacle
from train.resolve.draft import Draft
from train.resolve.kernels import obstacle
from train.resolve.proxy import share_gpus
from train.traits.fields import Need, needing
from train.traits.kernels import is_hopper
from train.traits.stand_ins import STAND_INS

NO_GPU = "it needs a GPU and Transformer Engine"
ONE_GPU = "it needs a GPU for each rank"

# What follows from the device, and is derived again on another.
_OF_THE_DEVICE = ("transformer_impl", "moe_grouped_gemm", "gradient_reduce_div_fusion", "data.workers")


def _keeps_hardware(job: Job, machine: Machine) -> bool:
    """Whether this machine runs the job's code paths, by itself or with stand-ins."""
    here, wanted = machine.hardware.capability, job.config.hw.capability
    if here is None or wanted is None:
        return wanted is None
    usable = machine.has_transformer_engine or job.megatron.transformer_impl == "local"
    return usable and (here // 1 == wanted // 1 or (is_hopper(here) and 10 <= wanted < 11))


def move_here(draft: Draft, job: Job, machine: Machine) -> None:
    """Before the job is shrunk, since its sizes depend on the device."""
    if _keeps_hardware(job, machine):
        return
    for key, value in keys.flatten(machine.hardware, "hw.").items():
        put(draft.settings, key, value, Tier.PROXY, "this machine")
    native = draft.on_gpu and machine.has_transformer_engine
    if job.quantized and not (native and job.precision_traits.runs_on(draft["hw.capability"])):
        draft.adapt("precision.emulate", True, f"this machine has no native {job.precision}")
    if not native:
        lacking = (*needing(Need.TRANSFORMER_ENGINE), *(() if draft.on_gpu else needing(Need.GPU)))
        for key in (*lacking, *_OF_THE_DEVICE, "grpo.generation.graphs"):
            draft.drop(key, NO_GPU)


def _stand_ins(draft: Draft, job: Job, machine: Machine, on_the_cluster: bool) -> list[str]:
    """On a node of the cluster itself, a missing library is a finding, and nothing stands in for it."""
    m, here = job.megatron, machine.hardware.capability or 0
    if job.config.preflight.stand_ins is not None:
        return job.config.preflight.stand_ins
    older = draft.on_gpu and here < 10 <= draft["hw.capability"]
    apart = draft.on_gpu and not older and draft["proxy.ranks_per_gpu"] == 1
    name = dispatcher(m) if m.num_moe_experts else None
    grouped = bool(m.num_moe_experts and (m.moe_use_grouped_tensor or m.use_transformer_engine_op_fuser))
    lacking = set[str]()
    worth_asking = m.fused_residual_rmsnorm or (not older and (name in STAND_INS or grouped))
    if draft.on_gpu and not on_the_cluster and worth_asking:  # Asking imports the libraries.
        lacking = {key for library in unmet_libraries(job) for key in library.keys}
    wanted = {
        # NCCL EP is reached through Transformer Engine.
        str(name): (not apart or "moe_flex_dispatcher_backend" in lacking)
        and (name != "ncclep" or (draft.on_gpu and machine.has_transformer_engine)),
        "formats": older and not job.emulated and not job.precision_traits.runs_on(here),
        "grouped_gemm": grouped and (older or bool(lacking & set(STAND_INS["grouped_gemm"].covers))),
        "attention": older and m.fp8_dot_product_attention,
        "norm": "fused_residual_rmsnorm" in lacking,
        "mamba": older and m.mamba_kernel_backend == "cudnn",
    }
    if wanted["formats"]:  # It includes these.
        wanted |= {"grouped_gemm": False, "attention": False}
    return [name for name in STAND_INS if wanted.get(name)]


def _replace_fla(draft: Draft, job: Job, machine: Machine, on_the_cluster: bool) -> None:
    """Megatron has a second backend for Gated DeltaNet, so this needs no stand-in."""
    if not (draft.on_gpu and job.megatron.linear_attention_freq and draft["gdn_kernel_backend"] == "fla"):
        return
    missing = None if on_the_cluster or find_spec("fla") else "fla-core is not installed"
    if reason := fla_obstacle(job.megatron, machine.hardware.capability) or missing:
        fix(draft, {"gdn_kernel_backend": "torch"}, reason)


def fit_to_machine(draft: Draft, job: Job, machine: Machine, on_the_cluster: bool) -> None:
    """Once the job is shrunk."""
    share_gpus(draft)
    _replace_fla(draft, job, machine, on_the_cluster)
    if draft["proxy.ranks_per_gpu"] > 1:
        for name in needing(Need.PEER_MEMORY):
            if is_set(job, name):
                draft.drop(name, ONE_GPU)
        draft.adapt("engine.tp_overlap", {}, ONE_GPU)
    fix(
        draft,
        {"preflight.stand_ins": _stand_ins(draft, job, machine, on_the_cluster)},
        "what is lacking here",
    )


def keep_usable_kernels(draft: Draft, small: Job) -> None:
    """`small` is the settled draft."""
    use = small.config.kernels.use or []
    reasons = {name: obstacle(small, name) for name in use}
    if blocked := [f"kernel {name}: {reason}" for name, reason in reasons.items() if reason]:
        usable = [name for name in use if not reasons[name]]
        draft.adapt("kernels.use", usable, "; ".join(blocked))
        draft.adapt("kernels.fp8_head", "fp8_head" in usable, "; ".join(blocked))
