"""Secrets reach only the workers, and a value beyond any real job is refused at once."""

import json
import resource
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import train
from support.checkpoints import FIXTURE, FIXTURE_RUN
from support.ranks import run_ranks, train_in_forks
from train.cli.main import main
from train.config import keys, limits
from train.config.secrets import shown, shown_override
from train.data.writer import Encoded, write_dataset
from train.report.__main__ import main as report
from train.report.runs import find_runs
from train.storage.run_folder import RunFolder

SECRETS = ("++env.HF_TOKEN=hunter2", "++env.HTTPS_PROXY='http://me:hunter2@proxy.invalid:3128'",
           "++env={PGPASSWORD:hunter2}")  # fmt: skip


def files_with_the_secret():
    return [str(path) for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize(
    ("key", "value", "seen"),
    [
        ("env.AWS_SECRET_ACCESS_KEY", "a", "(hidden)"),
        ("env.github_pat", "a", "(hidden)"),
        ("env.MYSQL_PWD", "a", "(hidden)"),
        ("env.SLURM_JWT", "a", "(hidden)"),
        ("env.SECRETKEY", "a", "(hidden)"),
        ("env.PWD", "/a", "/a"),
        ("env.ALLOC_CONF", "expandable_segments:True", "expandable_segments:True"),
        ("env.DB", "Server=h;Password=abc;User=me", "Server=h;Password=(hidden);User=me"),
        ("env.DB", "postgres://me:a/b@host/x", "postgres://me:(hidden)@host/x"),
        ("env.HEADER", "Bearer abc", "Bearer (hidden)"),
        ("env.COPY", f"hf_{'a' * 34}", "(hidden)"),
        ("launcher.directives", "{export:'ALL,HF_TOKEN=abc,A=1'}", "{export:'ALL,HF_TOKEN=(hidden),A=1'}"),
        ("launcher.image", "docker://ubuntu:24.04@sha256:abc", "docker://ubuntu:24.04@sha256:abc"),
        ("checkpoint.load", "/here/https:/me:abc@host/x", "/here/https:/me:(hidden)@host/x"),
        ("env.NCCL_IB_PKEY", "0x7fff", "0x7fff"),
        ("env.TOKENIZERS_PARALLELISM", "false", "false"),
        ("env.PATH", "/a:/b@2/c", "/a:/b@2/c"),
        ("env.http_proxy", "me:p@ss@host:80", "me:(hidden)@host:80"),
        ("env.INDEX", "a https://me:p@ss:@host/x@y", "a https://me:(hidden)@host/x@y"),
        ("env.REPOSITORY", "https://abc@host/x.git", "https://(hidden)@host/x.git"),
        ("env.BLOB", "https://host:80/x?se=1&sig=abc&b=2", "https://host:80/x?se=1&sig=(hidden)&b=2"),
        ("launcher.image", "docker://me:abc@host#x:1", "docker://me:(hidden)@host#x:1"),
        ("launcher.image", "docker://host:5000/x@sha256:abc", "docker://host:5000/x@sha256:abc"),
    ],
)
def test_only_the_secret_is_hidden(key, value, seen):
    assert shown(key, value) == seen
    assert shown_override(f"++{key}={value}") == f"++{key}={seen}"


def test_secrets_reach_the_workers_and_nothing_that_travels(capsys):
    plan = train.plan(train.compose(*FIXTURE_RUN, *SECRETS))
    train_in_forks(Path("runs/trained").absolute(), *FIXTURE_RUN, *SECRETS, "steps=1")
    swept = ("++env.OTHER_KEY=hunter2,hunter22", "hydra.sweep.dir=runs/sweep")
    assert main(["-m", "action=plan", "hw=cpu", *SECRETS, *swept]) == 0
    assert report(["runs", "--all", "--csv", "runs.csv", "--json", "runs.json"]) == 0

    folder = RunFolder(Path("runs/trained"))
    assert files_with_the_secret() == [str(folder.secrets)]
    assert stat.S_IMODE(folder.secrets.stat().st_mode) == 0o600
    assert folder.read_job().env == plan.job.env and plan.job.env["PGPASSWORD"] == "hunter2"
    shown_texts = (*capsys.readouterr(), repr(plan), plan._repr_html_(), plan.explain("env.HF_TOKEN"))
    assert not [text for text in shown_texts if "hunter2" in text]


def test_neither_hydra_s_files_nor_a_batch_script_give_a_secret_away():
    by_hydra = ("action=plan", "hw=cpu", "+hydra.job.env_set.HF_TOKEN=hunter2", "hydra.output_subdir=.hydra")
    on_slurm = ("hw=cpu", "data=mock", "launcher=slurm", "launcher.dry_run=true")
    assert main(["-m", *by_hydra, "hydra.sweep.dir=sweep"]) == 0
    assert main(["-m", "hw=cpu", "hydra/sweeper=optuna", "++env.HF_TOKEN=hunter2,b"]) == 2
    assert main([*on_slurm, "launcher.directives={export:'ALL,HF_TOKEN=hunter2'}", "hydra.run.dir=run"]) == 0

    assert Path("sweep/multirun.yaml").exists() and Path("sweep/0/.hydra/hydra.yaml").exists()
    modes = {path: stat.S_IMODE(Path(path).stat().st_mode) for path in files_with_the_secret()}
    assert modes == {"run/job.sbatch": 0o600, "run/secrets.json": 0o600}
    assert main(["--config-name", "run", "action=plan"]) == 2


@pytest.mark.parametrize(
    ("key", "limit"),
    [
        ("model.num_layers", limits.LAYERS),
        ("model.mtp_num_layers", limits.LAYERS),
        ("steps", limits.STEPS),
        ("parallel.pp", limits.STAGES),
        ("parallel.vpp", limits.STAGES),
        ("gpus", limits.RANKS),
    ],
)
def test_a_limit_is_taken_and_one_more_is_refused(key, limit):
    assert keys.checked(key, limit, "in a test") == limit
    for beyond in (limit + 1, 1e308):
        with pytest.raises(train.ConfigError, match=f"{key}=.*at most {limit:,}"):
            keys.checked(key, beyond, "in a test")


def test_a_seed_is_refused_only_where_a_worker_would_reject_it():
    def accepted(*overrides):
        return train.plan(train.compose("hw=cpu", *overrides)).ok

    assert accepted(f"seed={2**32 - 1}") and not accepted(f"seed={2**32}")
    assert accepted("action=grpo", f"seed={2**32}")


def test_other_people_s_files_are_not_interpolated(monkeypatch, capsys):
    monkeypatch.setenv("MY_SECRET", "hunter2")
    text = "${oc.env:MY_SECRET}"
    sizes = {"vocab_size": 257, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    Path("model").mkdir()
    config = sizes | {"model_type": "llama", "num_hidden_layers": 1, "rms_norm_eps": text}
    Path("model/config.json").write_text(json.dumps(config))
    tokenizer = {"source": text, "fingerprint": "0", "vocab_size": 257}
    write_dataset("d", [Encoded(np.arange(90_000) % 256, np.full(900, 100))], 257, {"tokenizer": tokenizer})

    assert main(["action=plan", "hw=cpu", "pretrained=model"]) == 2
    assert main(["action=plan", "hw=cpu", "data.paths=d", "hydra.run.dir=planned"]) == 0

    said = "".join(capsys.readouterr())
    assert text in said and "hunter2" not in said and not files_with_the_secret()
    assert RunFolder(Path("planned")).read_job().config.data.tokenizer == text


@pytest.mark.parametrize(("name", "number"), [("int", 10**30), ("float", 1e308)])
def test_no_number_is_too_large_to_be_refused(name, number):
    for key in (key for key, kind in keys.OWN_KEYS.items() if name in kind.types):
        with pytest.raises(train.ConfigError, match="at most"):
            keys.checked(key, number, "in a test")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("tokens=9e18 seq_length=16", "steps, and the limit is"),
        ("phases=[{steps:1e12},{steps:1}]", "steps, and the limit is"),
        ("gpus=64 parallel.pp=64 parallel.vpp=17", "at most 1,024 stages"),
        ("engine.timeout_minutes=1e15", "at most 100,000,000"),
        ("launcher=slurm launcher.directives={nodes:0}", "1 or more"),
        ("-m seed=range(0,5,0)", "its step is 0"),
    ],
)
def test_an_absurd_job_is_refused(overrides, cause, capsys):
    assert main(["action=plan", "hw=cpu", *overrides.split()]) == 2
    assert cause in " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize(
    "grid",
    [
        ["seed=range(0,1000000000000)"],
        ["seed=range(200)", "optim.lr=range(0.1,0.9,0.001)"],
    ],
)
def test_a_sweep_beyond_the_limit_is_refused_before_it_makes_a_folder(grid, capsys):
    assert main(["-m", "action=plan", "hw=cpu", *grid]) == 2
    assert "the limit is 10,000" in capsys.readouterr().err and not any(Path().iterdir())


def _sweep_with_files_of(size, folder):
    from train.errors import RunError

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    with pytest.raises(RunError) as caught:
        train.multirun("action=plan", "hw=cpu", "seed=1,2", f"hydra.sweep.dir={folder}")
    return str(caught.value)


def test_a_sweep_on_a_full_disk_says_so(tmp_path):
    (message,) = run_ranks(1, _sweep_with_files_of, 10, tmp_path)

    assert "File too large" in message and str(tmp_path) in message


def test_a_damaged_line_of_metrics_stops_neither_a_resume_nor_a_report():
    run = Path("run").absolute()
    straight = train_in_forks(run, *FIXTURE_RUN, "checkpoint.keep=null")
    first, _, *rest = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(
        b"".join([first, b'\0\xff{"st\n[2]\n{"stap": 2}\n{"step": 2e999}\n', *rest])
    )
    (run / "checkpoints/step-00000004").rename("last")

    assert report(["run", "--json", "runs.json"]) == 0
    resumed = train_in_forks(run, *FIXTURE_RUN, "checkpoint.keep=null")

    (reported,) = json.loads(Path("runs.json").read_text())["runs"]
    assert [line["step"] for line in reported["metrics"]] == [1, 3, 4] and "line 2 and 3 more" in reported[
        "error"
    ]
    assert [line["loss"] for line in resumed] == [straight[index]["loss"] for index in (0, 2, 3)]
    assert "metrics.jsonl is damaged at line 2" in RunFolder(run).notices.read_text()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plan.json", {"problems": [{"sevErity": "warning"}]}),
        ("result.json", {"status": "done", "labels": 3}),
        ("hardware.json", {"count": "1"}),
        ("sweep.json", {"jobs": [{"foldEr": "0"}]}),
    ],
)
def test_a_report_names_a_damaged_file_that_still_parses(name, content):
    run = shutil.copytree(FIXTURE, Path("run"))
    (run / name).write_text(json.dumps(content))

    assert f"{name} is damaged" in find_runs([run])[-1].error


def test_a_dataset_s_damaged_notes_are_named(capsys):
    tokenizer = {"sourcE": "bytes", "fingerprint": "0", "vocab_size": 257}
    write_dataset("d", [Encoded(np.arange(900) % 256, np.full(9, 100))], 257, {"tokenizer": tokenizer})

    assert main(["action=plan", "hw=cpu", "data.paths=d"]) == 2
    assert "d.meta.json is damaged" in "".join("".join(capsys.readouterr()).splitlines())


@pytest.mark.parametrize("flags", [("--cfg", "job"), ("--cfg", "all"), ("--info",)])
def test_a_printed_config_hides_secrets(flags, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "250")
    assert main([*flags, "++env.HF_TOKEN=hunter2", "+hydra.job.env_set.MY_PASSWORD=hunter3"]) == 0
    printed = capsys.readouterr().out
    assert "HF_TOKEN" in printed and "hunter" not in printed


@pytest.mark.parametrize("key", ["checkpoint.load", "checkpoint.dir", "sft.conversations", "grpo.prompts"])
def test_a_plan_hides_the_password_of_a_url_in_place_of_a_path(key, capsys):
    main(["hw=cpu", "action=plan", f"{key}=https://me:hunter2@host.invalid/m"])
    printed = "".join(capsys.readouterr())
    assert "me:(hidden)@host.invalid" in printed and "hunter2" not in printed


@pytest.mark.parametrize("key", ["pretrained", "data.tokenizer"])
def test_a_url_in_place_of_a_model_is_refused_without_its_password(key, capsys):
    assert main(["hw=cpu", "action=plan", f"{key}=https://me:hunter2@host.invalid/m"]) == 2
    printed = "".join(capsys.readouterr())
    assert "not by a URL" in " ".join(printed.split()) and "hunter2" not in printed
