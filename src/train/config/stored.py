"""A run's own `config.yaml` as an input: to run it again, or to take its model."""

from pathlib import Path
from typing import Any

from train.config.file_formats import CONFIG, read_mapping
from train.config.secrets import HIDDEN
from train.errors import ConfigError

# Megatron's fields that change the meaning of weights, and have no key under `model`.
ARCHITECTURE_FIELDS = (
    "layernorm_zero_centered_gamma", "rotary_interleaved", "attention_output_gate", "moe_shared_expert_gate",
    "softmax_type", "apply_residual_connection_post_layernorm", "linear_attention_freq",
    "linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads",
    "linear_num_value_heads",
)  # fmt: skip


def is_stored(content: Any) -> bool:
    return isinstance(content, dict) and "version" in content and isinstance(content.get("model"), dict)


def read_stored(path: Path) -> dict[str, Any] | None:
    """None for a file that is missing, or that no run wrote."""
    try:
        content = read_mapping(path)
    except ConfigError:
        return None
    return content if is_stored(content) else None


def stored_keys(content: dict[str, Any], source: str) -> dict[str, Any]:
    """What to run again. A job that took whatever hardware was there takes whatever is here."""
    if content["version"] not in range(CONFIG.version + 1):
        raise ConfigError(f"{source} has format version {content['version']}. Upgrade Hydratron.")
    left_out = ("version", "hw") if content.get("hw", {}).get("local") else ("version",)
    # The file holds no secret, so such a variable comes from the shell.
    env = {name: value for name, value in (content.get("env") or {}).items() if HIDDEN not in str(value)}
    return {name: value for name, value in content.items() if name not in left_out} | {"env": env}


def checkpoint_model(load: str, as_trained: bool = True) -> tuple[Path, dict[str, Any]] | None:
    """The architecture that a checkpoint holds, and the file that says so. The plan reports a bad path."""
    folder = Path(load).expanduser().absolute()
    try:
        steps = [*folder.glob("step-*[0-9]/config.yaml"), *folder.glob("checkpoints/step-*[0-9]/config.yaml")]
    except OSError:
        return None
    for path in (*sorted(steps, reverse=True), folder / "config.yaml"):
        if (content := read_stored(path)) and content["version"] in range(CONFIG.version + 1):
            fields = content.get("megatron") or {}
            changes = _model_of_phase(content, path.parent.name) if as_trained else {}
            return path, {
                "model": for_any_layout(content["model"] | changes),
                "megatron": {name: fields[name] for name in ARCHITECTURE_FIELDS if name in fields},
            }
    return None


def _model_of_phase(content: dict[str, Any], folder: str) -> dict[str, Any]:
    """What the phase that saved the checkpoint in this folder had changed, such as its RoPE."""
    step, last = folder.removeprefix("step-"), content.get("checkpoint", {}).get("branch_step") or 0
    for phase in (content.get("phases") or []) if step.isdigit() else []:
        if int(step) <= (last := last + phase["steps"]):
            return {
                key.removeprefix("model."): value for key, value in phase.items() if key.startswith("model.")
            }
    return {}


def for_any_layout(model: dict[str, Any]) -> dict[str, Any]:
    """Without that run's pipeline cuts and its code."""
    model = {n: value for n, value in model.items() if n != "layer_spec"}
    if pattern := model.get("hybrid_layer_pattern"):
        if model.get("mtp_hybrid_override_pattern"):
            pattern = pattern.partition("/")[0]
        model["hybrid_layer_pattern"] = pattern.replace("|", "")
    return model
