"""Next-token prediction: the task that `action=train` gives the loop."""

from contextlib import suppress
from statistics import fmean
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedTensor

from train.engine.data.batches import DATA_CACHE, Batches, build_datasets, first_batches
from train.engine.data.reading import Position
from train.engine.data.samples import Samples, build_sets
from train.engine.trainer import Trainer
from train.errors import ConfigError
from train.estimate.flops import flops_per_token
from train.job import Job
from train.storage.checkpoints import Checkpoint, find
from train.storage.run_folder import RunFolder
from train.tasks import TaskSetup
from train.tasks.evaluation.evaluator import Evaluator
from train.tasks.next_token import held_out_loss, next_token_loss


def _work_of(job: Job, steps: int) -> dict[str, float]:
    tokens = steps * job.tokens_per_step
    return {"tokens_seen": tokens, "flops_seen": float(tokens * flops_per_token(job))}


def _tokens_of_a_validation_batch(job: Job) -> int:
    """An evaluation takes its sizes from its checkpoint's phase, and must score what that run did."""
    if job.action.only_evaluates and job.config.checkpoint.load:
        trained = find(job.config.checkpoint.load).job
        if trained.tokens_per_step == job.tokens_per_step:
            return trained.whole.tokens_per_step
    return job.whole.tokens_per_step


class Pretraining:
    """Next-token prediction on token files. It follows the trainer from phase to phase."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self._trainer, self._folder = trainer, folder
        self._job: Job | None = None  # The one whose data is open.
        self._position, self._step, self._seen = Position(), 0, _work_of(trainer.job, 0)
        self._tokens_of_a_batch = _tokens_of_a_validation_batch(trainer.job)
        asked = trainer.job.config.eval
        self._evaluator = Evaluator(trainer) if asked.tasks or asked.prompts else None

    def step(self, step: int) -> dict[str, float]:
        job = self._open_data()
        batch = self._batches.get(step - self._first_step)
        metrics = self._trainer.update(step, next_token_loss(job), batch)
        self._step = step
        self._seen = {name: self._seen[name] + more for name, more in self._work_of_a_step.items()}
        return metrics | {"tokens": job.tokens_per_step} | self._seen

    def validate(self) -> dict[str, float]:
        """Without a held-out share, `val_loss` is the mean of the named sets."""
        job = self._open_data()
        losses = {
            f"val_loss/{name}": self._loss_on(
                samples, min(self._validation_samples(job, samples), samples.epoch)
            )
            for name, samples in self._sets.items()
        }
        if self._held_out is not None:
            losses["val_loss"] = self._loss_on(self._held_out, self._validation_samples(job, self._held_out))
        elif losses:
            losses["val_loss"] = fmean(losses.values())
        return losses | (self._evaluator.evaluate() if self._evaluator else {})

    def _validation_samples(self, job: Job, samples: Samples) -> int:
        """As many tokens in every phase, and so the same samples in those of one sequence length."""
        return max(job.config.validation.batches * self._tokens_of_a_batch // job.seq_length, 1)

    def _loss_on(self, samples: Samples, count: int) -> float:
        trainer = self._trainer
        return held_out_loss(trainer, first_batches(trainer.job, samples, trainer.device, count))

    def sharded_state(self) -> dict[str, ShardedTensor]:
        return {}

    def state(self) -> dict[str, Any]:
        return {"position": self._position_now().to_plain(), **self._seen}

    def restore(self, sharded: dict[str, Any], state: dict[str, Any], source: Checkpoint) -> None:
        self._job, self._step = None, source.step
        if "position" in state:
            self._position = Position.from_plain(state["position"])
        else:
            self._position = self._position_by_step(source)
        self._seen = {
            name: state.get(name, so_far) for name, so_far in _work_of(source.job, source.step).items()
        }

    def close(self) -> None:
        pass

    def _open_data(self) -> Job:
        job = self._trainer.job
        if job is not self._job:
            self._samples, self._held_out = self._build_samples(job, self._position_now())
            self._sets = build_sets(job, self._folder.path / DATA_CACHE)
            self._batches = Batches(job, self._samples, self._trainer.device, job.config.data.workers or 0)
            self._job, self._first_step, self._work_of_a_step = job, self._step + 1, _work_of(job, 1)
        return job

    def _build_samples(self, job: Job, position: Position) -> tuple[Samples, Samples | None]:
        return build_datasets(job, self._folder, position)

    def _position_now(self) -> Position:
        if self._job is None:
            return self._position
        return self._samples.position_after((self._step + 1 - self._first_step) * self._job.global_batch_size)

    def _position_by_step(self, source: Checkpoint) -> Position:
        """A checkpoint of format version 1 has read one blend from the start. Its files may have moved."""
        drawn = source.step * source.job.global_batch_size
        if self._trainer.job.config.checkpoint.allow_changes:
            with suppress(ConfigError):
                return build_datasets(source.job, self._folder)[0].position_after(drawn)
        return build_datasets(self._trainer.job.at(source.step), self._folder)[0].position_after(drawn)


def setup(job: Job, folder: RunFolder) -> TaskSetup:
    return TaskSetup(lambda trainer: Pretraining(trainer, folder))
