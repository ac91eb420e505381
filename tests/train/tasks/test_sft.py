"""Fine-tuning against `transformers`, and conversations as people save them."""

import json
from pathlib import Path

import pytest

import train
from support import hugging_face as hf
from support.checkpoints import step_folder
from support.ranks import train_in_forks
from train.actions import perform
from train.data.conversations import read_conversations
from train.errors import ConfigError

# Like Qwen3's, it writes the last answer otherwise than those before it.
TEMPLATE = (
    "{% for m in messages %}{{ '[' + m.role + ']' }}"
    "{{ '<think>' if loop.last and m.role == 'assistant' else '' }}{{ m.content + eos_token }}{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt else '' }}"
)
TURNS = [("Hi", "Hello."), ("2+2?", "4", "And 3+3?", "Six, née 6."), ("Name a fruit.", "Pear"), ("a", "b")]
SFT = ("action=sft", "hw=cpu", "data.tokenizer=bytes", "seq_length=96", "global_batch_size=2", "logger=none",
       "micro_batch_size=1", "sft.conversations=chats.jsonl", "sft.chat_template=chat.jinja")  # fmt: skip


def record(turns):
    return {
        "messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    }


@pytest.fixture(autouse=True)
def _files(_in_scratch_folder):
    Path("chats.jsonl").write_text("".join(json.dumps(record(turns)) + "\n" for turns in TURNS))
    Path("chat.jinja").write_text(TEMPLATE)


def loss_by_transformers(model):
    """Each conversation alone, with its tokens and labels written out by hand."""
    import torch

    total, count = 0.0, 0
    for turns in TURNS:
        tokens, labels = [], []
        for n, text in enumerate(turns):
            head = list(b"[assistant]" if n % 2 else b"[user]")
            body = [*(b"<think>" if n == len(turns) - 1 else b""), *text.encode(), 256]
            tokens += head + body
            labels += [-100] * len(head) + (body if n % 2 else [-100] * len(body))
        learnt = sum(label >= 0 for label in labels)
        total += model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item() * learnt
        count += learnt
    return total / count


def test_the_loss_is_that_of_transformers_and_the_export_keeps_the_template(tmp_path):
    from transformers import AutoTokenizer

    model = hf.random_model("qwen3", vocab_size=384)
    model.save_pretrained("base")
    job = (*SFT, "pretrained=base", "steps=2", "checkpoint.every=1", "validation.every=1", "optim.lr=1e-3",
           "sft.validation_conversations=chats.jsonl")  # fmt: skip

    first, second = train_in_forks(run := tmp_path / "run", *job, "gpus=2")
    load = (f"checkpoint.load={step_folder(run, 1)}", "checkpoint.weights_only=false")
    [resumed] = train_in_forks(tmp_path / "resumed", *job, *load)
    Path("chat.jinja").unlink()
    perform(train.compose("action=export", f"checkpoint.load={run}", "export.output=tuned"))

    assert first["loss"] == pytest.approx(loss_by_transformers(model), rel=1e-5)
    assert second["loss"] == pytest.approx(first["val_loss"], rel=1e-5) and second["loss"] < first["loss"]
    assert (resumed["loss"], resumed["grad_norm"]) == pytest.approx(
        (second["loss"], second["grad_norm"]), rel=1e-4
    )
    assert AutoTokenizer.from_pretrained("tuned").chat_template == TEMPLATE


def test_an_overlong_conversation_is_named_by_its_line(tmp_path):
    with pytest.raises(AssertionError, match=r"chats\.jsonl:2: it has 70 tokens"):
        train_in_forks(tmp_path / "run", *SFT, "model.num_layers=1", "seq_length=64", "steps=1")


def test_files_as_people_save_them_give_the_same_conversations():
    import pyarrow
    import pyarrow.parquet

    lines = [json.dumps(record(turns), ensure_ascii=False) for turns in TURNS]
    Path("windows.jsonl").write_bytes(("\r\n\r\n".join(lines)).encode("utf-8-sig"))
    Path("powershell.jsonl").write_bytes(("\r\n".join(lines)).encode("utf-16"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(record, TURNS))), "chats.parquet")

    for name in ("windows.jsonl", "powershell.jsonl", "chats.parquet"):
        assert [each.messages for each in read_conversations(name, "messages")] == [
            record(turns)["messages"] for turns in TURNS
        ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"messages": [', "not valid JSON"),
        (b'{"conversation": []}', "no field 'messages', only ['conversation']"),
        (b'{"messages": [{"from": "human", "value": "Hi"}]}', 'message 1 needs a "role"'),
        (json.dumps(record(["Hi"])).encode(), "nothing to learn"),
        ('{"messages": "née"}'.encode("cp1252"), "not valid Unicode"),
    ],
)
def test_a_broken_record_is_named_by_its_line(line, cause):
    Path("chats.jsonl").write_bytes(Path("chats.jsonl").read_bytes() + b"\n" + line)

    with pytest.raises(ConfigError, match=r"chats\.jsonl:6: ") as raised:
        list(read_conversations("chats.jsonl", "messages"))
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("sft.chat_template=null", "has no chat template"),
        ("sft.chat_template=absent.jinja", "is not a file"),
        ("sft.conversations=chat.jinja", "chat.jinja:1: not valid JSON"),
        ("data=mock", "reads sft.conversations"),
    ],
)
def test_the_plan_refuses_what_cannot_be_tuned_on(override, cause):
    [problem] = [
        each for each in train.plan(train.compose(*SFT, override)).problems if each.severity == "error"
    ]

    assert cause in problem.message


def test_a_recipes_pretraining_rate_gives_way_and_the_users_does_not():
    def rates(*overrides):
        optim = train.plan(train.compose("model=nemotron_3_nano", "hw=h100", *overrides)).job.config.optim
        return optim.lr, optim.min_lr

    tuning = ("action=sft", "sft.conversations=chats.jsonl", "sft.chat_template=plain")
    assert rates() == (1.6e-3, 1.6e-5)
    assert rates(*tuning) == (1e-5, 1e-6)
    assert rates(*tuning, "optim.lr=2e-4") == (2e-4, 2e-5)
