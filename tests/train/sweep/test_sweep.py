import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import hydra.version
import pytest
import yaml
from packaging.version import Version

import train
from support.stored_runs import Launcher
from train import launch
from train.cli import main as cli
from train.sweep.sweepers import split

CPU = ("hw=cpu", "steps=2", "hydra.sweep.dir=sweep")


@pytest.fixture
def launcher(monkeypatch):
    monkeypatch.setattr(launch, "run", Launcher())
    return launch.run


def jobs(folder="sweep"):
    listed = json.loads(Path(folder, "sweep.json").read_text())["jobs"]
    return {" ".join(job["overrides"]): job for job in listed}


def column(name):
    return {overrides: job[name] for overrides, job in jobs().items()}


def worker_of(sweep, folder):
    """The process, started by this sweep, that trains in the folder."""
    while sweep.poll() is None:
        for child in Path(f"/proc/{sweep.pid}/task/{sweep.pid}/children").read_text().split():
            if str(folder).encode() in Path(f"/proc/{child}/cmdline").read_bytes():
                return int(child)
        time.sleep(0.05)
    raise AssertionError(sweep.communicate()[0])


def test_a_sweep_outlives_a_refused_and_a_killed_job_and_then_runs_only_what_is_left(tmp_path, launcher):
    arguments = ["-m", *CPU, "proxy=tiny", "model.num_layers=1", "seq_length=32", "global_batch_size=4",
                 "micro_batch_size=1,2,4,3", "validation.batches=1", "logger=none"]  # fmt: skip
    command = [sys.executable, "-m", "train", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as sweep:
        os.kill(worker_of(sweep, tmp_path / "sweep" / "0"), signal.SIGKILL)
        output = sweep.communicate(timeout=300)[0]

    assert sweep.returncode == 1, output
    statuses = {int(key[-1]): status for key, status in column("status").items()}
    assert statuses == {1: "failed", 2: "done", 4: "done", 3: "refused"}, output
    assert output.index("micro_batch_size=3") < output.index("[1/3]"), (
        "all are checked before the first starts"
    )
    table = output[output.rindex("rank ") :]
    assert [table.count(word) for word in ("done", "failed", "refused")] == [2, 1, 1]
    assert "Traceback" not in output
    objectives = column("objective")
    result = json.loads(Path("sweep/1/result.json").read_text())
    assert objectives["micro_batch_size=2"] == result["val_loss"]
    assert objectives["micro_batch_size=4"] == pytest.approx(result["val_loss"], rel=1e-4)

    assert cli.main(arguments) == 1
    assert [(c.micro_batch_size, c.context.run_dir.name) for c in launcher.started] == [(1, "0")]


def test_jobs_are_ranked_named_and_found_again_in_a_grown_grid(launcher):
    assert cli.main(["-m", *CPU, "optim.lr=1e-5,1e-2"]) == 0
    assert [config.name for config in launcher.started] == ["small-lr_1e-05", "small-lr_0.01"]
    assert (
        yaml.safe_load(Path("sweep/0/config.yaml").read_text())["optim"]["lr"] == 1e-5
    )  # A float to PyYAML.

    assert cli.main(["-m", *CPU, "optim.lr=1e-3,1e-2,1e-5", "logger=none"]) == 0
    assert [config.optim.lr for config in launcher.started] == [1e-5, 1e-2, 1e-3]
    ranked = [("optim.lr=0.001", "2"), ("optim.lr=0.01", "1"), ("optim.lr=1e-05", "0")]
    assert list(column("folder").items()) == ranked


def test_a_job_whose_file_has_changed_is_not_taken_for_done(tmp_path, launcher):
    (experiment := tmp_path / "mine/experiment/trial.yaml").parent.mkdir(parents=True)
    for content in ("seed: 1", "seed: 1", "seed: 1\nenv: {A: b}"):
        experiment.write_text(f"# @package _global_\n{content}")
        assert cli.main(["-m", *CPU, "-cd", "mine", "experiment=trial"]) == 0

    assert [config.context.run_dir.name for config in launcher.started] == ["0", "1"]


def test_a_stopped_job_ends_the_sweep(launcher, capsys):
    launcher.statuses = {2: "stopped"}

    assert cli.main(["-m", *CPU, "seed=1,2,3"]) == 1
    assert column("status") == {"seed=1": "done", "seed=2": "stopped", "seed=3": "not run"}
    assert "not run" in capsys.readouterr().out


def test_shared_text_reaches_each_job_byte_for_byte_and_whole_numbers_stay_whole(launcher):
    shared = ["++env.NCCL_IB_HCA='=mlx5_0:1,mlx5_1:1'", "++env.LAYOUT=Et*3|(tt|)*29mL", "data.split=90,10,0"]

    assert cli.main(["-m", *CPU, *shared, "seed=1e5,2", "++env.LIST='a,b',c", "++env.LIST='a,b'"]) == 0
    assert [config.seed for config in launcher.started] == [100000, 2]
    for config in launcher.started:
        assert config.env == {"NCCL_IB_HCA": "=mlx5_0:1,mlx5_1:1", "LAYOUT": "Et*3|(tt|)*29mL", "LIST": "a,b"}
        assert type(config.seed) is int and config.data.split == "90,10,0"


def test_only_what_hydra_reads_as_a_sweep_varies():
    swept = ["model=glob(*)", "seed=range(3)", "graphs.modules=[attn],[mlp]", "data.split='9,1,0','8,2,0'"]
    shared = [
        "data.paths=[a,b]",
        "checkpoint.load=/runs/lr=3e-4/0",
        "~env.A",
        "name='a,b'",
        "hydra.sweep.dir=a,b",
    ]

    assert split([*swept, *shared]) == (shared, swept)


def test_plans_are_ranked_by_predicted_speed_and_a_bad_one_gives_status_2(capsys):
    shared = ("model=llama3_8b", "gpus=8", "action=plan")

    assert cli.main(["-m", *shared, "hw=h100,b200,h1000", "hydra.sweep.dir=sweep"]) == 2
    assert list(column("status").items()) == [
        ("hw=b200", "planned"),
        ("hw=h100", "planned"),
        ("hw=h1000", "refused"),
    ]
    alone = train.plan(train.compose(*shared, "hw=h100")).to_dict()
    assert jobs()["hw=h100"]["objective"] == alone["tokens_per_s_per_gpu"]
    assert json.loads(Path("sweep/0/plan.json").read_text())["megatron"] == alone["megatron"]
    assert "Did you mean hw=h100?" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=1,2 optim.lrr=1", "Did you mean optim.lr?"),
        ("seed=1,2 hydra/sweeper=nothing", "hydra/sweeper/nothing"),
        ("seed=1,2 hydra.sweeper.n_trials=3", "n_trials"),
        ("seed=1,2 hydra.sweep.subdir=a,b", "cannot be swept"),
        ("optim.lr=interval(0.1,1)", "INTERVAL_SWEEP"),
        ("model=glob(nothing*)", "no job"),
        ("sweep.objective=reward", "only action=grpo"),
        ("sweep.objective=mfu", "no known peak"),
        ("sweep.objective=val_los", "Did you mean"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_before_any_job(overrides, message, launcher, capsys):
    assert cli.main(["-m", *CPU, *overrides.split()]) == 2
    output = "".join(capsys.readouterr())
    assert message in output and "Traceback" not in output
    assert not launcher.started


def test_an_experiment_file_can_hold_the_sweep_and_name_its_folders(tmp_path, launcher):
    (experiment := tmp_path / "mine/experiment/search.yaml").parent.mkdir(parents=True)
    sweep = {"dir": "by_${model.name}", "subdir": "${hydra.job.override_dirname}_${steps}"}
    hydra = {
        "mode": "MULTIRUN",
        "sweep": sweep,
        "sweeper": {"params": {"seed": "1,2", "optim.lr": "0.1,0.2"}},
    }
    experiment.write_text("# @package _global_\n" + yaml.safe_dump({"hydra": hydra}))

    for _ in range(2):
        assert cli.main(["-cd", "mine", "experiment=search", "hw=cpu", "steps=2", "optim.lr=0.3"]) == 0
    folders = [str(config.context.run_dir.relative_to(tmp_path)) for config in launcher.started]
    assert folders == ["by_small/seed=1_2", "by_small/seed=2_2"]
    assert {config.optim.lr for config in launcher.started} == {0.3}


def test_under_slurm_all_are_submitted_once_and_then_awaited(launcher, monkeypatch):
    def wait(path):
        assert len(launcher.started) == 2
        launcher.end(path)

    monkeypatch.setattr(launch, "accepted", lambda config, console: train.plan(config))
    monkeypatch.setattr(launch, "is_queued", lambda path: (path / "result.json").exists())
    monkeypatch.setattr(launch, "wait", wait)
    arguments = ["-m", *CPU, "launcher=slurm", "optim.lr=0.1,0.01"]

    assert cli.main([*arguments, "sweep.wait=false"]) == 0
    assert set(column("status").values()) == {"submitted"}
    assert cli.main(arguments) == 0
    assert column("objective") == {"optim.lr=0.01": 3, "optim.lr=0.1": 4}


def test_another_action_is_swept_and_not_repeated(monkeypatch):
    seeds = []
    monkeypatch.setattr(
        "train.actions.verify.action.main", lambda config: seeds.append(config.seed) or config.seed - 1
    )

    assert [cli.main(["-m", *CPU, "action=verify", "seed=1,2"]) for _ in range(2)] == [1, 1]
    assert seeds == [1, 2, 2]


@pytest.mark.parametrize("version_base", ["1.1", "1.3"])  # The user's own hydra.initialize may have set it.
def test_optuna_gets_each_objective_in_the_right_direction_and_goes_on_after_a_failure(
    version_base, launcher, monkeypatch
):
    monkeypatch.setattr(hydra.version.VersionBase.instance(), "version_base", Version(version_base))
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    launcher.statuses = {2: "failed"}
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.sampler.seed=0"]

    assert cli.main(["-m", *CPU, *search, "seq_length=range(8,512,8)", "sweep.objective=tokens_per_s"]) == 1
    lengths = [config.seq_length for config in launcher.started]
    assert len(set(lengths)) == 4
    best = max(lengths[:1] + lengths[2:])
    found = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert (found["best_params"], found["best_value"]) == ({"seq_length": best}, best)


def test_a_sweepers_params_can_be_given_as_one_mapping(launcher):
    assert cli.main(["-m", *CPU, '+hydra.sweeper.params={seed:"1,2"}']) == 0
    assert [config.seed for config in launcher.started] == [1, 2]
