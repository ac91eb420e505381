"""The GPU must have the format, and every quantized matrix must be made of whole blocks."""

import math
from typing import Any

from train.checks.layout import CP, ETP, PP, TP, blocks, expert_tp, no_gtp, uses_gtp
from train.checks.problem import Fix, conflict, error, warning
from train.checks.terms import Problems, excludes, is_set, needs, off, requires, reset, round_up
from train.config.origins import Tier
from train.job import Job
from train.traits.blocks import BLOCKS
from train.traits.blocks.base import Width
from train.traits.precisions import FP8_CS
from train_models.emulation.settings import NOT_EMULATED, Emulation

_TILE = 128  # MXFP8's scales are laid out in tiles of this many rows.
# Transformer Engine 2.21 pads each row of NVFP4's scales to four, or 64 values. Its cast of master weights
# writes the rows without that padding, so other widths get the wrong scales from the first update on.
_NVFP4_SCALE_ROW = 64
_CONFIG_TYPE = "transformer_engine_config_type"
_ENDS = ("num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16")


def _format(job: Job) -> list[str]:
    return ["fp4", "fp4_recipe"] if job.megatron.fp4 else ["fp8", "fp8_recipe"]


def _native_instead(job: Job) -> Fix:
    has_fp8 = FP8_CS.runs_on(job.config.hw.capability)
    if all(job.origin(key).tier <= Tier.RECIPE for key in _format(job)):
        return ["precision=fp8_cs" if has_fp8 else "precision=bf16"]
    return {
        **reset(job, "fp4"),
        **({"fp8": "hybrid", "fp8_recipe": "tensorwise"} if has_fp8 else off("fp8", "fp8_recipe")),
    }


def gpu_has_the_format(job: Job) -> Problems:
    hw, m = job.config.hw, job.megatron
    if not job.quantized or job.emulated:
        return
    if m.transformer_impl == "local":
        message = (
            f"Native {job.precision} needs a GPU and Transformer Engine. It can be emulated without them."
        )
        yield error([*_format(job), "hw.name", "transformer_impl"], message, {"precision.emulate": True})
    elif not job.precision_traits.runs_on(hw.capability):
        first, beyond = job.precision_traits.capabilities
        too_new = (hw.capability or 0) >= beyond
        needed = (
            f"is absent from compute capability {beyond} on"
            if too_new
            else f"came with compute capability {first}"
        )
        message = (
            f"{hw.description} has no {job.precision}, which {needed}. "
            "precision.emulate=true gives its rounding without its speed."
        )
        yield error([*_format(job), "hw.name"], message, _native_instead(job))


def formats_agree(job: Job) -> Problems:
    m = job.megatron
    yield from excludes(job, "fp8", "fp4")
    dtype = "bfloat16" if m.bf16 else "float32"
    for name in ("params_dtype", "pipeline_dtype"):
        if getattr(m, name) != dtype and not (name == "pipeline_dtype" and m.fp32_residual_connection):
            yield error([name, "bf16"], f"{name} must be that of the precision, {dtype}.", {name: dtype})
    if job.quantized and not m.bf16:
        yield error(["bf16", *_format(job)], "FP8 and FP4 quantize a BF16 model.", {"bf16": True})
    for name, default in (("fp8", "tensorwise"), ("fp4", "nvfp4")):
        recipe, held, gathered = f"{name}_recipe", f"{name}_param", f"{name}_param_gather"
        custom = getattr(m, recipe) == "custom" and not getattr(m, f"{name}_quantizer_factory")
        if getattr(m, name) and (custom or getattr(m, recipe) is None):
            yield error(
                [recipe, name], f"{name} needs a recipe, and a custom one its factory.", {recipe: default}
            )
        if getattr(m, held) != getattr(m, gathered):
            yield conflict([held, gathered], f"{held} and {gathered} go together.", off(held, gathered))
        sharded = m.use_distributed_optimizer or m.use_megatron_fsdp
        yield from needs(job, gathered, sharded, "a sharded optimizer", "use_distributed_optimizer")
    by_blocks = job.precision_traits.scaling == "micro_blocks" or not job.quantized
    yield from needs(job, "fp8_output_proj", by_blocks, "MXFP8 or NVFP4", *_format(job))
    by_te = m.cross_entropy_loss_fusion and m.cross_entropy_fusion_impl == "te" and m.fp8_output_proj
    suits = by_te and not (m.use_mup or job.config.model.hybrid_layer_pattern)
    yield from needs(
        job,
        "cross_entropy_mxfp8_grad",
        suits,
        "fp8_output_proj and TE's loss in a GPT model",
        "fp8_output_proj",
    )


def gathered_weights_fit(job: Job) -> Problems:
    m, reuse = job.megatron, "reuse_grad_buf_for_mxfp8_param_ag"
    gathers = job.precision_traits.gathered_in_bf16 and m.fp8_param_gather
    yield from needs(job, reuse, gathers, "MXFP8 with fp8_param_gather", "fp8_recipe", "fp8_param_gather")
    yield from excludes(job, "grad_buffer_offload", reuse)
    if m.use_megatron_fsdp:
        first = m.megatron_fsdp_version == 1
        yield from needs(job, reuse, not first, "DDP or FSDP version 2", "use_megatron_fsdp")
    elif gathers and not getattr(m, reuse):
        message = "MXFP8 weights are gathered in BF16, through the gradient buffer."
        yield conflict([reuse, "fp8_param_gather"], message, {reuse: True})
    if uses_gtp(job) and job.precision_traits.scaling == "micro_blocks" and not job.emulated:
        gathered = f"{_format(job)[0]}_param_gather"
        if not getattr(m, gathered):
            message = f"GTP gathers {job.precision} weights only as quantized parameters."
            yield conflict([gathered, "gtp_weight_remat_size"], message, {gathered: True}, no_gtp(job))
    elif uses_gtp(job) and m.fp8 and not job.emulated:
        # On an H100, FP8 weights lost their scales, and BF16 weights reached the backward GEMM unquantized.
        message = f"GTP cannot gather weights for {job.precision}. It takes BF16, MXFP8 and NVFP4."
        yield conflict(["fp8", "gtp_weight_remat_size"], message, no_gtp(job))


def some_layers_are_quantized(job: Job) -> Problems:
    m, switch = job.megatron, "first_last_layers_bf16"
    if not (job.quantized and m.first_last_layers_bf16):
        return
    yield from needs(
        job, switch, not job.precision_traits.delayed, "a recipe other than delayed scaling", "fp8_recipe"
    )
    counts = [getattr(m, name) for name in _ENDS]
    if sum(counts) >= m.num_layers:
        message = "The BF16 layers at the two ends leave none to quantize."
        fewer = {name: min(count, (m.num_layers - 1) // 2) for name, count in zip(_ENDS, counts, strict=True)}
        yield conflict([switch, *_ENDS, "num_layers"], message, fewer)
    elif (
        m.fp8 and not job.emulated and max(counts) > (most := m.num_layers // m.pipeline_model_parallel_size)
    ):
        message = f"Megatron keeps at most one pipeline rank's {most} layers in BF16 at each end."
        yield conflict([*_ENDS, PP], message, {name: min(getattr(m, name), most) for name in _ENDS})


def attention_can_be_quantized(job: Job) -> Problems:
    m, name = job.megatron, "fp8_dot_product_attention"
    yield from requires(job, "fp8_multi_head_attention", name)
    for fused in ("use_fused_mla_q_uproj", "use_fused_mla_kv_rope_quant"):
        by_blocks = job.precision == "fp8_mx" or (m.fp4 and fused.endswith("quant"))
        yield from needs(
            job, fused, by_blocks and not m.attention_dropout, "MXFP8, and no attention dropout", "fp8_recipe"
        )
        yield from requires(job, fused, name)
    if not job.quantized or job.emulated:
        return
    yield from needs(
        job, name, job.precision != "fp8_sc", "a recipe other than blockwise, which ignores it", *_format(job)
    )
    by_cudnn = m.attention_backend in ("auto", "fused")
    yield from needs(
        job, name, by_cudnn, "cuDNN attention: no other backend trains in FP8", "attention_backend"
    )
    if (job.config.hw.capability or 0) < 10 and job.precision != "fp8_sc":
        delayed = job.precision_traits.delayed or job.env.get("NVTE_DPA_FP8_RECIPE") == "DelayedScaling"
        simple = not (m.window_size or m.multi_latent_attention or m.softmax_type != "vanilla")
        what = "Blackwell, or delayed scaling with plain causal attention and heads of 128 channels"
        possible = delayed and simple and m.kv_channels == 128
        yield from needs(job, name, possible, what, *_format(job), "hw.name")


def tokens_fill_blocks(job: Job) -> Problems:
    m, parallel = job.megatron, job.config.parallel
    if not job.quantized or job.emulated:
        return
    ranks = parallel.cp * (parallel.tp if m.sequence_parallel else 1)
    keys = ["seq_length", "micro_batch_size", *_format(job)]
    if parallel.cp > 1:
        keys.append(CP)
    if m.sequence_parallel:
        keys += [TP, "sequence_parallel"]

    def length(rows: int) -> tuple[int, str]:
        """The nearest length above that gives whole blocks of rows, and the words for it."""
        step = math.lcm(ranks * rows // math.gcd(rows, job.micro_batch_size), 2 * parallel.cp)
        above = round_up(job.seq_length, step)
        choices = f"{above - step} or {above}" if above > step else str(above)
        return above, f"seq_length could be {choices}"

    tiled = job.precision == "fp8_mx"
    rows = _TILE if tiled and m.tp_comm_overlap else job.precision_traits.multiple
    tokens = job.seq_length * job.micro_batch_size // ranks
    if tokens % rows:
        above, advice = length(rows)
        overlap = ["tp_comm_overlap"] if rows == _TILE else []
        message = f"A rank gets {tokens} tokens, and {job.precision} needs a multiple of {rows}: {advice}."
        yield conflict([*keys, *overlap], message, {"seq_length": above}, off(*overlap))
    elif tiled and tokens % _TILE and job.env.get("NVTE_NORM_FWD_USE_CUDNN") == "1":
        above, advice = length(_TILE)
        message = f"cuDNN fuses a norm with MXFP8's rounding only for multiples of {_TILE} tokens: {advice}."
        yield warning([*keys, "env.NVTE_NORM_FWD_USE_CUDNN"], message, {"seq_length": above})


def weights_fill_blocks(job: Job) -> Problems:
    if not job.quantized or job.emulated:
        return
    multiple = job.precision_traits.multiple
    m, kinds = job.megatron, blocks(job)
    widths = [Width("hidden_size", m.hidden_size, None)]
    widths += [each for kind in BLOCKS if kind in kinds for each in BLOCKS[kind].quantized_widths(m)]
    for name, size, split_by in widths:
        key, ranks = (
            (ETP, expert_tp(job)) if split_by == "etp" else (TP, job.config.parallel.tp if split_by else 1)
        )
        if (width := size // ranks) % multiple:
            split = [key] if ranks > 1 else []
            message = (
                f"{name} makes a shard {width} wide, and {job.precision} needs a multiple of {multiple}."
            )
            larger = round_up(getattr(job.megatron, name) or 1, multiple * ranks)
            yield conflict([name, *split, *_format(job)], message, {name: larger})


def nvfp4_weights_can_be_updated(job: Job) -> Problems:
    m, kinds = job.megatron, blocks(job)
    if not m.fp4_param_gather or job.emulated:
        return
    for linear in (each for kind in BLOCKS if kind in kinds for each in BLOCKS[kind].weights(m).linears):
        key, ranks = (ETP, expert_tp(job)) if linear.routed else (TP, job.config.parallel.tp)
        split = linear.split == "inputs" and ranks > 1
        width = linear.inputs // ranks if split else linear.inputs
        # `weights_fill_blocks` reports the widths that NVFP4 cannot take at all.
        if width % _NVFP4_SCALE_ROW and not width % job.precision_traits.multiple:
            message = (
                f"A shard of {linear.name} has {width} inputs, and Transformer Engine updates NVFP4 weights "
                f"correctly only for multiples of {_NVFP4_SCALE_ROW}."
            )
            keys = ["fp4_param_gather", key] if split else ["fp4_param_gather"]
            yield conflict(keys, message, off("fp4_param", "fp4_param_gather"))
            return


def _is_usable(matcher: Any, configs: Any) -> bool:
    if not (isinstance(matcher, dict) and isinstance(configs, dict)):
        return False
    config = configs.get(str(matcher.get("config")))
    by_te = isinstance(config, dict) and isinstance(config.get("training_recipe"), dict)
    return by_te and matcher.get("type") == "glob" and isinstance(matcher.get("pattern"), str)


def module_recipes_are_usable(job: Job) -> Problems:
    if not (recipe := job.megatron.quant_recipe):
        return
    matchers, configs = recipe.get("matchers"), recipe.get("configs")
    listed = list(matchers.values()) if isinstance(matchers, dict) else []
    enabled = [each for each in listed if not isinstance(each, dict) or each.get("enabled")]
    if not enabled or not all(_is_usable(matcher, configs) for matcher in enabled):
        message = (
            "quant_recipe needs matchers, each with enabled: true, type: glob, a pattern, and the name of "
            "one of its configs, which has a training_recipe."
        )
        yield error(["quant_recipe"], message, off("quant_recipe"))
    elif not job.emulated and any(
        _CONFIG_TYPE not in recipe["configs"][str(each["config"])] for each in enabled
    ):
        message = f"Each config of quant_recipe needs {_CONFIG_TYPE}: TEQuantizationParams."
        yield error(["quant_recipe"], message, off("quant_recipe"))


def can_be_emulated(job: Job) -> Problems:
    if not job.emulated:
        return
    try:
        Emulation.from_megatron(job.all_fields, job.env)
    except (ValueError, AttributeError, TypeError) as reason:  # The latter two for a malformed quant_recipe.
        fix = reset(job, "fp8_recipe_attrs", "fp4_recipe_attrs", "quant_recipe") or {
            "precision.emulate": False
        }
        yield error(["precision.emulate", *_format(job)], f"Emulation cannot do this: {reason}.", fix)
    native = ("tp_comm_overlap", "use_transformer_engine_op_fuser", "defer_embedding_wgrad_compute")
    padded = (
        "moe_router_padding_for_quantization",
        "use_grouped_gemm_for_shared_expert",
        "delay_wgrad_compute",
    )
    held = ("fp8_param", "fp8_param_gather", "fp4_param", "fp4_param_gather")
    if uses_gtp(job):
        yield conflict([*no_gtp(job), "precision.emulate"], "GTP is not emulated.", no_gtp(job))
    for name in (*native, *padded, *held, *NOT_EMULATED):
        if is_set(job, name):
            yield conflict([name, "precision.emulate"], f"{name} is not emulated.", off(name))


RULES = (
    gpu_has_the_format,
    formats_agree,
    gathered_weights_fit,
    some_layers_are_quantized,
    attention_can_be_quantized,
    tokens_fill_blocks,
    weights_fill_blocks,
    nvfp4_weights_can_be_updated,
    module_recipes_are_usable,
    can_be_emulated,
)
