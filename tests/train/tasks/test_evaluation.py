"""Named validation sets, `action=eval`, and lm-eval's scores against those of the exported model."""

import json
from pathlib import Path

import numpy as np
import pytest

import train
from support import hugging_face as hf
from support.ranks import on_ranks, train_in_forks
from train.report.page import as_html
from train.report.runs import read_run
from train.storage.run_folder import RunFolder

SMALL = ("hw=cpu", "seq_length=16", "global_batch_size=2", "micro_batch_size=1", "logger=none")
PRETRAINED = (*SMALL, "action=eval", "pretrained=model", "data.tokenizer=bytes", "seq_length=32")
TEXTS = ["The sky is", "Two and two make four, and four and four make", "A"]


@pytest.fixture
def model():
    found = hf.random_model("llama")
    found.save_pretrained("model")
    return found


def test_each_set_has_its_loss_and_a_checkpoint_scores_as_in_its_run(tmp_path):
    for name, first in (("low", 0), ("high", 100)):
        hf.write_tokens(Path(name).absolute(), np.random.default_rng(0).integers(first, first + 9, (20, 30)))
    sizes = ("model.num_layers=1", "model.hidden_size=32", "model.vocab_size=128", "optim.lr=3e-2")
    data = ("data.paths=low", "data.split=100", "validation.sets={low:low,high:[high]}")

    last = train_in_forks(tmp_path / "run", *SMALL, *sizes, *data, "steps=4")[-1]
    scoring = ("hw=cpu", *sizes, "action=eval", "checkpoint.load=run")
    [scored] = train_in_forks(tmp_path / "scored", *scoring)

    losses = {name: last[name] for name in ("val_loss/low", "val_loss/high")}
    assert losses["val_loss/low"] < losses["val_loss/high"] - 1
    assert last["val_loss"] == pytest.approx(sum(losses.values()) / 2) and scored["step"] == 4
    assert json.loads(RunFolder(tmp_path / "scored").result.read_text())["scores"] == pytest.approx(losses)
    assert "Loss over FLOPs" in as_html([read_run(tmp_path / "run")])
    assert "has a run's records" in str(train.plan(train.compose(*scoring, "hydra.run.dir=run")))
    assert "absent.idx" in str(train.plan(train.compose(*SMALL, "validation.sets.x=absent")))


def answers(job, pairs):
    from train.checkpoint.pretrained import pretrained_weights
    from train.checkpoint.state import TrainingState
    from train.engine.build import build_model
    from train.engine.trainer import Trainer
    from train.tasks.evaluation.queries import likeliest_completions, log_likelihoods

    TrainingState(chunks := build_model(job)).set_weights(pretrained_weights(job))
    trainer = Trainer(job, chunks)
    return log_likelihoods(trainer, pairs), likeliest_completions(trainer, [(pairs[0][0], 3)], 256, 300)


def test_the_sharded_model_answers_as_transformers_does(model):
    import torch

    context = list(TEXTS[0].encode())
    likeliest = model.generate(torch.tensor([context]), max_new_tokens=3, do_sample=False)[0, -3:].tolist()
    pairs = [(context, likeliest), (context, [1, 2]), (list(TEXTS[1].encode()), [7])]

    def expected(context, continuation):
        tokens = torch.tensor([*context, *continuation][-33:])
        rows = model(tokens[None, :-1]).logits[0, -len(continuation) :].log_softmax(-1)
        return rows[range(len(continuation)), continuation].sum().item()

    (found, [completion]), *_ = on_ranks((*PRETRAINED, "parallel.tp=2", "parallel.pp=2"), answers, pairs)

    assert [likelihood for likelihood, _ in found] == pytest.approx(
        [expected(*pair) for pair in pairs], rel=1e-4
    )
    assert [greedy for _, greedy in found] == [True, False, False] and completion == likeliest


TASKS = {
    "choice": "output_type: multiple_choice\ndoc_to_text: text\ndoc_to_choice: choices\ndoc_to_target: label",
    "word": "output_type: loglikelihood\ndoc_to_text: text\ndoc_to_target: word",
    "whole": "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: text",
    "written": "output_type: generate_until\ndoc_to_text: text\ndoc_to_target: word\n"
    "generation_kwargs: {until: ['.'], max_gen_toks: 3, do_sample: false}",
}


def test_scores_equal_those_that_lm_eval_gives_the_hugging_face_model(model, tmp_path):
    lm_eval = pytest.importorskip("lm_eval", reason="lm-eval is the extra `eval`")
    import torch
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from train.tasks.tokenizer import exported_tokenizer

    tokenizer = exported_tokenizer("bytes")
    written = model.generate(
        torch.tensor([[65]]), max_new_tokens=3, do_sample=False, suppress_tokens=range(257, 300)
    )
    words = [" blue", " eight", tokenizer.decode(written[0, 1:])]
    rows = [
        {"text": t, "choices": ["x", "y", "zz"], "label": 1, "word": w}
        for t, w in zip(TEXTS, words, strict=True)
    ]
    Path("tasks").mkdir()
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = f"{{data_files: {tmp_path}/rows.jsonl, cache_dir: {tmp_path}/cache}}"
    source = f"dataset_path: json\ntest_split: train\ndataset_kwargs: {files}"
    for name, task in TASKS.items():
        Path(f"tasks/{name}.yaml").write_text(f"task: {name}\n{source}\n{task}\n")
    asked = (
        f"eval.tasks=[{','.join(TASKS)}]",
        "eval.include_path=tasks",
        "eval.prompts=[A]",
        "eval.max_new_tokens=3",
    )

    [ours] = train_in_forks(tmp_path / "run", *PRETRAINED, *asked, "gpus=2")

    model.generation_config.suppress_tokens = list(range(257, 300))  # The tokenizer has no such tokens.
    manager = TaskManager(include_path="tasks", include_defaults=False)
    reference = HFLM(model, tokenizer=tokenizer, max_length=32)
    theirs = lm_eval.simple_evaluate(reference, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0)
    expected = {
        f"eval/{task}/{name.removesuffix(',none')}": value
        for task, metrics in theirs["results"].items()
        for name, value in metrics.items()
        if name.endswith(",none") and "stderr" not in name
    }
    assert len(expected) >= 7 and {name: ours[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert f"'A' -> {words[2]!r}" in RunFolder(tmp_path / "run").notices.read_text()


def test_a_checkpoint_of_a_later_phase_scores_on_the_samples_of_its_run(tmp_path):
    tiny = ("model.num_layers=1", "model.hidden_size=32")
    phases = "phases=[{steps:1},{steps:1,seq_length:32,global_batch_size:4}]"

    last = train_in_forks(tmp_path / "run", *SMALL, *tiny, phases, "validation.batches=2")[-1]
    [scored] = train_in_forks(tmp_path / "scored", "hw=cpu", *tiny, "action=eval", "checkpoint.load=run")

    assert scored["val_loss"] == pytest.approx(last["val_loss"], rel=1e-5)
