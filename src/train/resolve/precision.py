"""Derive the dtypes and the handling of quantized weights."""

from train.resolve.draft import Draft


def derive_precision(draft: Draft) -> None:
    m = draft.megatron
    quantized = bool(m.fp8 or m.fp4)
    draft.derive("bf16", draft.on_gpu or quantized, "BF16 on a GPU, and FP32 on a CPU")
    dtype = "bfloat16" if m.bf16 else "float32"
    draft.derive("params_dtype", dtype, "the precision")
    draft.derive("pipeline_dtype", dtype, "the precision")
    in_fp32 = m.main_grads_dtype == "float32" and not m.param_name_patterns_for_fp32_local_accumulation
    draft.derive("grad_reduce_in_fp32", in_fp32, "the dtype of the main gradients")
    if m.use_megatron_fsdp and m.grad_reduce_in_fp32:
        draft.derive("megatron_fsdp_main_grads_dtype", "float32", "FSDP keeps its own gradient dtype")

    sharded = m.use_distributed_optimizer or m.use_megatron_fsdp
    wanted = draft["precision.quantized_weights"] and sharded and not draft["precision.emulate"]
    for name in ("fp8", "fp4"):
        held, gathered = f"{name}_param", f"{name}_param_gather"
        on = draft[held] if draft.is_stated(held) else bool(draft[name] and wanted)
        draft.derive(gathered, on, "precision.quantized_weights")
        draft.derive(held, draft[gathered], gathered)
    shares_buffer = bool(m.fp8_param_gather and m.fp8_recipe == "mxfp8")
    unsupported = m.use_megatron_fsdp and m.megatron_fsdp_version == 1
    draft.derive("reuse_grad_buf_for_mxfp8_param_ag", shares_buffer and not unsupported, "MXFP8 weights")
