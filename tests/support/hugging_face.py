"""Tiny `transformers` models and tokenizers, made without any of our code, and our side of a comparison."""

import copy
import json

SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4,
         "max_position_embeddings": 16384, "pad_token_id": None}  # fmt: skip
GROUPED = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 4}
SIGMOID = EXPERTS | {"n_routed_experts": 16, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1}
LATENT = SIZES | SIGMOID | {
    "num_hidden_layers": 2, "num_key_value_heads": 4, "first_k_dense_replace": 1, "kv_lora_rank": 32,
    "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 48,
}  # fmt: skip
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0,
               "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}  # fmt: skip
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 4096,
        "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}  # fmt: skip
PLAIN_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "truncate": False,
              "original_max_position_embeddings": 4096}  # fmt: skip
HYBRID = SIZES | SIGMOID | {
    "num_key_value_heads": 2, "head_dim": 32, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2,
    "ssm_state_size": 16, "moe_shared_expert_intermediate_size": 96, "chunk_size": 8,
}  # fmt: skip
WINDOWED = GROUPED | {"sliding_window": 8}
LINEAR = GROUPED | {
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
    "linear_key_head_dim": 8, "linear_num_value_heads": 4, "linear_value_head_dim": 16,
}  # fmt: skip
LINEAR_MOE = LINEAR | EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 32}

# Between them they have every feature of the models in conf/model.
MODELS = {
    "llama": ("llama", GROUPED | {"rope_parameters": LLAMA3_ROPE}),
    "llama_yarn": (
        "llama",
        GROUPED | {"rope_parameters": YARN | {"mscale_all_dim": None, "truncate": False}},
    ),
    "llama_biases": ("llama", GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "qwen3": ("qwen3", GROUPED | {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", GROUPED | EXPERTS | {"num_experts": 8, "norm_topk_prob": True}),
    "qwen3_moe_mixed": ("qwen3_moe", GROUPED | EXPERTS | {"num_experts": 8, "mlp_only_layers": [0]}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": 48, "n_group": 4, "topk_group": 2, "rope_parameters": YARN},
    ),
    "moonlight": ("deepseek_v3", LATENT | {"q_lora_rank": None, "n_shared_experts": 2}),
    "qwen2": ("qwen2", GROUPED),
    "mistral": ("mistral", WINDOWED),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4}),
    "glm4_moe": ("glm4_moe", GROUPED | SIGMOID | {"attention_bias": True, "use_qk_norm": True}),
    "gpt_oss": ("gpt_oss", WINDOWED | {"num_local_experts": 8, "swiglu_limit": 1.5}),
    "qwen3_next": ("qwen3_next", LINEAR_MOE),
    "qwen35": ("qwen3_5_text", LINEAR),
    "qwen35_moe": ("qwen3_5_moe_text", LINEAR_MOE),
    "nemotron_h": ("nemotron_h", HYBRID | {"hybrid_override_pattern": "M*-E"}),
    "nemotron_latent": ("nemotron_h", HYBRID | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 32}),
}


def random_model(name, **changes):
    """No norm is one and no bias is zero, so that a tensor in the wrong place shows."""
    import torch
    import transformers

    kind, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for tensor_name, tensor in model.state_dict().items():
        tensor.copy_(torch.randn(tensor.shape) * 0.15 + ("norm" in tensor_name))
    for module in model.modules():
        if hasattr(module, "limit"):  # transformers 5.17 clamps GPT-OSS's experts at 7, whatever the config.
            module.limit = config.swiglu_limit
    return model.eval()


def save_reference(name, folder):
    """A model, its logits and loss on some tokens, and its gradients saved as if they were a model."""
    import torch

    model, tokens = random_model(name), random_tokens(300)
    model.save_pretrained(folder / "weights")
    logits = model(tokens[:, :-1]).logits
    torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:]).backward()
    gradients = copy.deepcopy(model)
    for target, source in zip(gradients.parameters(), model.parameters(), strict=True):
        target.data = source.grad
    gradients.save_pretrained(folder / "gradients")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    sample, loss = favourite_text(model, tokens[:1, :1])
    facts = {"logits": logits.detach(), "sample_loss": loss, "parameters": parameters}
    torch.save(facts, folder / "facts.pt")
    write_tokens(folder / "sample", sample)
    return folder


def favourite_text(model, tokens, length=32):
    """And its loss. Any other model would give it a far higher one."""
    import torch

    with torch.no_grad():
        for _ in range(length):
            logits = model(tokens, use_cache=False).logits
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
    return tokens.tolist(), torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:]).item()


def write_tokens(prefix, documents, dtype="<i4"):
    """A dataset as another tool would leave it, from the published layout of the files."""
    import numpy as np

    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(dtype).itemsize
    code = {"<i4": b"\4", "<u2": b"\10"}[dtype]
    counts = np.array([len(documents), len(documents) + 1], "<u8").tobytes()
    starts = np.arange(len(documents) + 1, dtype="<i8")
    header = b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + code + counts
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + starts.tobytes())
    np.concatenate(documents).astype(dtype).tofile(prefix.with_suffix(".bin"))
    return prefix


def tensors_in(folder):
    from safetensors.torch import load_file

    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def load(folder):
    """In FP32. Every tensor must be there, and no other."""
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def random_tokens(vocab_size, length=32):
    import torch

    return torch.randint(vocab_size, (2, length + 1), generator=torch.Generator().manual_seed(1))


def our_logits(model, tokens):
    """Of a model that is whole on this rank."""
    import torch

    device = next(model.parameters()).device
    positions = torch.arange(tokens.shape[1], device=device).expand_as(tokens)
    return model.eval()(tokens.to(device), positions, None).float()


def relative_error(ours, theirs):
    return float(
        (ours.detach().cpu().float() - theirs.detach()).norm() / theirs.detach().norm().clamp(min=1e-12)
    )


def train_tokenizer(folder, text="the quick brown fox jumps over the lazy dog", bos=False):
    """A small byte-level BPE that ends a sequence with </s>."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=280, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([text], trainer)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return tokenizer
