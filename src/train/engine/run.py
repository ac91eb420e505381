"""One rank's share of a run: build, resume, and then train, record and save."""

from collections.abc import Callable
from importlib import import_module
from itertools import islice
from typing import Any

from train.checkpoint.keeper import Keeper
from train.engine import ranks
from train.engine.build import build_model
from train.engine.loop import Task, train_steps
from train.engine.pretraining import Pretraining
from train.engine.recording import recording, show_notices
from train.engine.trainer import Trainer
from train.engine.watchdog import watching
from train.job import Job
from train.run_folder import RunFolder
from train.stopping import noting_signals
from train.verify.probe import ProbedTrainer


def run_rank(job: Job, folder: RunFolder) -> bool:
    """Whether the run reached its last step. It does not if a signal stops it."""
    grpo = import_module("train.grpo.run") if job.config.grpo.enabled else None
    if grpo and grpo.only_generates(job):
        with noting_signals():  # It ends when the training ranks say so.
            grpo.serve(job)
        return True
    bridge = grpo and grpo.join_trainers(job)

    with ranks.joined(job), watching(job, folder) as moved:
        show_notices(folder)
        chunks = build_model(job)
        if grpo:
            grpo.freeze(job, chunks)
        checkpoints = Keeper(job, folder, chunks)
        trainer = (
            ProbedTrainer(job, chunks, folder) if job.config.action == "verify" else Trainer(job, chunks)
        )
        checkpoints.attach(trainer)
        task: Any = grpo.Grpo(trainer, bridge) if grpo else Pretraining(trainer, folder)
        finished = _train(trainer, task, checkpoints, folder, moved)
        if grpo:
            task.close()
        trainer.close()
    return finished


def _train(
    trainer: Trainer, task: Task, checkpoints: Keeper, folder: RunFolder, moved: Callable[[], None]
) -> bool:
    job, first_step = trainer.job, checkpoints.resume(task)
    steps = train_steps(trainer, task, first_step)
    with recording(job, folder, first_step) as record, noting_signals() as signals:
        for metrics in islice(steps, job.config.verify.steps if job.config.action == "verify" else None):
            moved()
            record(metrics)
            if checkpoints.after_step(int(metrics["step"]), asked_to_stop=bool(signals)):
                return False
    return True
