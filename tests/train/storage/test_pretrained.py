"""Our models against `transformers`: the independent proof that they are the published architectures."""

import functools
import json
import shutil

import pytest

import train
from support import hugging_face as hf
from support.ranks import accepted_job, run_ranks, train_in_forks
from train.actions import perform
from train.hub import fetch_weights
from train.storage.pretrained import require_weights

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = ("seq_length=32", "global_batch_size=2", "micro_batch_size=1")
# One step that measures the loss and moves no weight.
STILL = ("steps=1", "optim.lr=1e-12", "data.split=100", "validation.every=0")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return functools.cache(lambda name: hf.save_reference(name, tmp_path_factory.mktemp(name)))


def imported(job):
    from train.checkpoint.pretrained import pretrained_weights
    from train.checkpoint.state import TrainingState
    from train.engine.build import build_model

    chunks = build_model(job)
    TrainingState(chunks).set_weights(pretrained_weights(job))
    return chunks[0]


def errors_of(folder, job, gradient_job):
    """Importing their gradients as if they were weights lays them out like our parameters."""
    import torch

    ours, wanted = imported(job), dict(imported(gradient_job).named_parameters())
    tokens, facts = hf.random_tokens(300), torch.load(folder / "facts.pt")
    logits = hf.our_logits(ours, tokens[:, :-1])
    torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:].to(logits.device)).backward()
    assert sum(parameter.numel() for parameter in ours.parameters()) == facts["parameters"]
    errors = {name: hf.relative_error(p.grad, wanted[name].cpu()) for name, p in ours.named_parameters()}
    found = {"logits": hf.relative_error(logits, facts["logits"]), "gradients": max(errors.values())}
    print(folder.name, found, max(errors, key=errors.get), flush=True)
    return found


def errors_of_each(cases, compiled):
    import torch

    from train.engine import ranks

    with ranks.joined(cases[0][1]):
        if compiled:  # As on a GPU, but for the kernels that the compiler would write.
            torch.compiler.set_stance("default", force_backend="eager")
        return [errors_of(*case) for case in cases]


def compare(folders, *overrides, compiled=False):
    def job(folder):
        return accepted_job(*SMALL, "data=mock", *overrides, f"pretrained={folder}")

    cases = [(folder, job(folder / "weights"), job(folder / "gradients")) for folder in folders]
    environment = cases[0][1].env | {"NVIDIA_TF32_OVERRIDE": "0", "TORCHDYNAMO_DISABLE": "0"}
    return run_ranks(1, errors_of_each, cases, compiled, env=environment, afresh=compiled)[0]


@pytest.mark.parametrize("name", hf.MODELS)
def test_logits_and_gradients_match(name, reference):
    [errors] = compare([reference(name)], "hw=cpu")

    # Gated DeltaNet's chunks differ in size between the two, and so round differently.
    bound = 5e-5 if "layer_types" in hf.MODELS[name][1] else 1e-5
    assert errors["logits"] < 1e-5 and errors["gradients"] < bound, errors


def test_gradients_match_when_megatrons_small_functions_are_compiled(reference):
    names = ("qwen3_next", "deepseek_v3", "gpt_oss", "nemotron_h")
    errors = dict(zip(names, compare(map(reference, names), "hw=cpu", compiled=True), strict=True))

    assert all(each["gradients"] < 5e-5 for each in errors.values()), errors


@pytest.mark.gpu
def test_logits_and_gradients_match_on_transformer_engine(reference):
    plain = (
        "precision=fp32",
        "kernels=stock",
        "graphs=none",
        "++megatron.gradient_accumulation_fusion=false",
    )
    errors = dict(zip(hf.MODELS, compare(map(reference, hf.MODELS), *plain), strict=True))

    assert all(error < 1e-4 for each in errors.values() for error in each.values()), errors


def round_trip(folder, run, *overrides):
    """The first step's loss over that of `transformers`, once the export is seen to be the model again."""
    import torch

    data = (f"pretrained={folder / 'weights'}", f"data.paths={folder / 'sample'}")
    [record] = train_in_forks(run, *SMALL, *STILL, *data, *overrides)
    export = (
        "action=export",
        f"checkpoint.load={run}",
        f"export.output={run / 'out'}",
        "export.dtype=float32",
    )
    assert perform(train.compose(*export)) == 0

    before, after = hf.tensors_in(folder / "weights"), hf.tensors_in(run / "out")
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        moved = 2e-3 if name.endswith("correction_bias") else 1e-9  # The router balances at its own rate.
        torch.testing.assert_close(after[name], tensor, atol=moved, rtol=0, msg=name)
    return record["loss"] / torch.load(folder / "facts.pt")["sample_loss"]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3", "parallel.tp=2 parallel.pp=2 gpus=4"),
        ("llama_biases", "parallel=fsdp gpus=2"),
        ("deepseek_v3", "parallel.ep=2 gpus=2"),
        ("nemotron_latent", "parallel.tp=2 gpus=2"),
        ("mixtral", "gpus=1"),
        ("gpt_oss", "parallel.tp=2 parallel.ep=2 gpus=2"),
        ("qwen3_next", "parallel.tp=2 gpus=2"),
    ],
)
def test_any_layout_imports_and_exports(name, layout, reference, tmp_path):
    assert round_trip(reference(name), tmp_path, "hw=cpu", *layout.split()) == pytest.approx(1, abs=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        ("qwen3_moe", "precision=fp8_cs precision.quantized_weights=true", 0.1),
        ("qwen3_moe", "precision=bf16 ++megatron.moe_mlp_glu_interleave_size=32", 0.03),
        ("deepseek_v3", "precision=bf16 kernels=fused", 0.03),
    ],
)
def test_gpu_settings_import_and_export(name, settings, tolerance, reference, tmp_path):
    ratio = round_trip(reference(name), tmp_path, *settings.split())

    print(f"{name} {settings}: loss ratio {ratio}")
    assert ratio == pytest.approx(1, abs=tolerance)


def test_vocabulary_padding_hardly_changes_the_loss(reference, tmp_path):
    ratio = round_trip(reference("qwen3"), tmp_path, "hw=cpu", "model.make_vocab_size_divisible_by=32")

    assert 1 < ratio < 1.02  # Twenty rows are added to three hundred.


def test_block_scaled_fp8_weights_are_read(reference, tmp_path):
    """As DeepSeek publishes them, in several files."""
    import torch
    from safetensors.torch import save_file

    source, quantized, restored = reference("llama") / "weights", {}, {}
    for name, tensor in hf.tensors_in(source).items():
        quantized[name] = restored[name] = tensor
        if "proj" in name:
            scales = torch.rand(-(-len(tensor) // 48), -(-tensor.shape[1] // 48)) + 0.5
            spread = torch.kron(scales, torch.ones(48, 48))[: len(tensor), : tensor.shape[1]]
            quantized |= {name: (tensor / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            restored[name] = quantized[name].float() * spread
    for folder in ("weights", "restored"):
        shutil.copytree(source, tmp_path / folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(restored, tmp_path / "restored/model.safetensors")
    places = {name: f"{len(name) % 2}.safetensors" for name in quantized}
    for file in set(places.values()):
        save_file({n: t for n, t in quantized.items() if places[n] == file}, tmp_path / "weights" / file)
    (tmp_path / "weights/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    edit_config(
        tmp_path / "weights", quantization_config={"quant_method": "fp8", "weight_block_size": [48, 48]}
    )

    jobs = [
        accepted_job("hw=cpu", "data=mock", f"pretrained={tmp_path / f}") for f in ("weights", "restored")
    ]
    assert run_ranks(1, import_alike, *jobs) == [True]


def import_alike(job, other):
    from train.engine import ranks

    with ranks.joined(job):
        pairs = zip(imported(job).parameters(), imported(other).parameters(), strict=True)
        return all(ours.equal(theirs) for ours, theirs in pairs)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def loss_of(job, tokens):
    import torch

    from train.engine import ranks

    with ranks.joined(job), torch.no_grad():
        tokens = torch.tensor([tokens])
        logits = hf.our_logits(imported(job), tokens[:, :-1])
        return float(torch.nn.functional.cross_entropy(logits[0], tokens[0, 1:]))


def test_a_real_model_has_the_loss_that_transformers_gives_it():
    import transformers

    try:
        fetch_weights(SMOL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    except (train.ConfigError, OSError) as error:
        pytest.skip(f"{SMOL} cannot be downloaded: {error}")
    text = "The capital of France is Paris, and the capital of Germany is Berlin. Both are large cities."
    tokens = tokenizer(text, return_tensors="pt").input_ids
    expected = hf.load(SMOL)(tokens, labels=tokens).loss.item()
    job = accepted_job("hw=cpu", f"pretrained={SMOL}", *SMALL)

    [loss] = run_ranks(1, loss_of, job, tokens[0].tolist())

    print(f"ours {loss}, transformers {expected}")
    assert (job.config.data.tokenizer, job.config.name) == (SMOL, "SmolLM2-135M-Instruct")
    assert loss == pytest.approx(expected, rel=1e-5) and loss < 2.5


def errors(*overrides):
    problems = train.plan(train.compose("hw=cpu", *SMALL, *overrides)).problems
    return [problem for problem in problems if problem.severity == "error"]


@pytest.mark.parametrize(
    "change", ["model.rotary_base=10", "model=qwen3_0p6b", "++megatron.rotary_interleaved=true"]
)
def test_another_architecture_is_refused_with_the_fix(change, reference):
    start = (f"pretrained={reference('llama') / 'weights'}", change)

    [problem] = [problem for problem in errors(*start) if "pretrained" in problem.keys]

    assert not errors(*start, *problem.fix)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
    ],
)
def test_what_we_cannot_build_is_refused(change, cause, reference, tmp_path):
    shutil.copy(reference("llama") / "weights/config.json", tmp_path)
    edit_config(tmp_path, **change)

    with pytest.raises(train.ConfigError, match=cause):
        train.compose(f"pretrained={tmp_path}")


def test_missing_weights_are_refused_before_launch(reference, tmp_path):
    folder = shutil.copytree(reference("deepseek_v3") / "weights", tmp_path / "model")
    start, weights = ("hw=cpu", f"pretrained={folder}"), folder / "model.safetensors"
    require_weights(accepted_job(*start))

    with pytest.raises(train.ConfigError, match=r"model\.mtp_num_layers=0"):
        require_weights(accepted_job(*start, "model.mtp_num_layers=1"))
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(train.ConfigError, match="cut short"):
        train.run(train.compose(*start), quiet=True)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(train.ConfigError, match="Pickled"):
        require_weights(accepted_job(*start))
    with pytest.raises(train.ConfigError, match="no folder"):
        train.compose(f"pretrained={tmp_path / 'absent'}")


def test_offline_a_name_is_read_from_the_cache(reference, tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    snapshot = shutil.copytree(reference("llama") / "weights", repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text("abc")
    (snapshot / "model.safetensors").rename(snapshot / "part")
    (snapshot / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "part"}}')
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    require_weights(accepted_job("hw=cpu", "pretrained=someone/tiny@v1"))
    with pytest.raises(train.ConfigError, match="cannot be fetched"):
        train.compose("pretrained=someone/other")


def test_data_of_another_tokenizer_is_refused(reference, tmp_path):
    folder = shutil.copytree(reference("llama") / "weights", tmp_path / "model")
    hf.train_tokenizer(folder)
    (tmp_path / "a.txt").write_text("some text " * 100)
    for name, tokenizer in (("right", folder), ("wrong", "bytes")):
        keys = ("prepare.inputs=a.txt", f"prepare.output={name}", f"data.tokenizer={tokenizer}")
        perform(train.compose("action=prepare", *keys))

    assert not errors(f"pretrained={folder}", "data.paths=right")
    [problem] = errors(f"pretrained={folder}", "data.paths=wrong")
    assert "another tokenizer" in problem.message
