"""Time one job on Megatron-LM's own training loop, as the wheel ships it: `run_megatron.py FLAG...`."""

import socket
import sys
from functools import partial
from importlib import import_module
from os import environ
from types import SimpleNamespace
from typing import Any

import stopwatch
from transformer_engine.pytorch.cpp_extensions import general_gemm


def _add_gradient(inputs: Any, grad: Any, total: Any) -> None:
    general_gemm(inputs, grad, total.dtype, out=total, accumulate=True, layout="NT", grad=True)


def _forward(batches: Any, model: Any) -> tuple[Any, Any]:
    from megatron.training.losses import language_model_loss

    batch = next(batches)
    tokens, positions, labels, mask = (
        batch[key].cuda(non_blocking=True) for key in ("tokens", "position_ids", "labels", "loss_mask")
    )
    return model(tokens, positions, None, labels=labels), partial(language_model_loss, mask)


def _add_hidden_flag(parser: Any) -> Any:
    """Megatron-LM has no flag for this field of Megatron-Core's. The baseline should not lack it."""
    parser.add_argument("--fused-single-qkv-rope", action="store_true")
    return parser


def main() -> None:
    # Without this function of Apex's, the baseline would lose its fused gradient accumulation.
    apex = SimpleNamespace(wgrad_gemm_accum_fp32=_add_gradient, wgrad_gemm_accum_fp16=_add_gradient)
    sys.modules["fused_weight_gradient_mlp_cuda"] = apex  # type: ignore[assignment]
    if "muon" in sys.argv:  # Megatron imports this module by the name that it gets after release 0.3.0.
        sys.modules["emerging_optimizers.legacy_soap"] = import_module("emerging_optimizers.soap")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE="1", RANK="0", LOCAL_RANK="0")

    from megatron.core.datasets import utils
    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, arguments, global_vars, training
    from megatron.training.datasets.providers import build_gpt_datasets

    def datasets(sizes: Any, vp_stage: int | None = None) -> Any:
        return build_gpt_datasets(sizes, vp_stage)

    datasets.is_distributed = True  # type: ignore[attr-defined]
    utils.compile_helpers = lambda: None  # It calls make, on a library that the wheel has built already.
    training.train_step = stopwatch.timed(
        training.train_step, lambda *args: args[2], stopwatch.wait_for_turn()
    )

    args = arguments.parse_and_validate_args(extra_args_provider=_add_hidden_flag)
    model, data = argument_utils.gpt_config_from_args(args), argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    global_vars.set_run_config(config)
    training.pretrain(config, datasets, ModelType.encoder_or_decoder, _forward)


if __name__ == "__main__":
    main()
