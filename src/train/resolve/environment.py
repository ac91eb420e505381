"""Derive the workers' environment. A null removes a variable that the shell may have left."""

from train.config.origins import Tier, put
from train.resolve.draft import Draft

_DETERMINISTIC = {
    "NCCL_ALGO": "Ring",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}


def _set(draft: Draft, reason: str, **variables: str | None) -> None:
    for name, value in variables.items():
        if not draft.is_stated(f"env.{name}"):
            put(draft.settings, f"env.{name}", value, Tier.DERIVED, f"derived: {reason}")


def derive_environment(draft: Draft) -> None:
    m = draft.megatron
    if not draft.on_gpu:
        _set(draft, "the job runs on the CPU", CUDA_VISIBLE_DEVICES="")
        return
    _set(draft, "Megatron sets it", NVTE_FLASH_ATTN=None, NVTE_FUSED_ATTN=None, NVTE_UNFUSED_ATTN=None)
    cudnn = "1" if draft["norm.cudnn"] else None
    _set(draft, "norm", NVTE_NORM_FWD_USE_CUDNN=cudnn, NVTE_NORM_BWD_USE_CUDNN=cudnn)
    allocator = "expandable_segments:True"
    if m.cuda_graph_impl == "full_iteration":
        allocator += ",graph_capture_record_stream_reuse:True"
    _set(draft, "less fragmentation", PYTORCH_CUDA_ALLOC_CONF=allocator, NCCL_GRAPH_REGISTER="0")
    if draft["gpus"] > 1:
        in_order = draft["hw.capability"] < 10 and max(draft["parallel.tp"], draft["parallel.cp"]) > 1
        connections = "1" if in_order and not m.use_megatron_fsdp else "32"
        _set(
            draft,
            "communication overlap",
            CUDA_DEVICE_MAX_CONNECTIONS=connections,
            TORCH_NCCL_HIGH_PRIORITY="1",
        )
    if m.fine_grained_activation_offloading:
        _set(draft, "activation offload", NVTE_CPU_OFFLOAD_V1="1")
    if m.deterministic_mode:
        _set(draft, "deterministic mode", **_DETERMINISTIC)
