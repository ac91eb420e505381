"""One rank's share of a run: build, train, record."""

from itertools import islice

from train.engine import ranks
from train.engine.build import build_model
from train.engine.loop import train_steps
from train.engine.pretraining import Pretraining
from train.engine.recording import recording, show_notices
from train.engine.trainer import Trainer
from train.job import Job
from train.run_folder import RunFolder
from train.verify.probe import ProbedTrainer


def run_rank(job: Job, folder: RunFolder) -> None:
    with ranks.joined(job):
        show_notices(folder)
        verifying, chunks = job.config.action == "verify", build_model(job)
        trainer = ProbedTrainer(job, chunks, folder) if verifying else Trainer(job, chunks)
        task = Pretraining(trainer, folder)
        with recording(job, folder, first_step=1) as record:
            for metrics in islice(train_steps(trainer, task), job.config.verify.steps if verifying else None):
                record(metrics)
        trainer.close()
