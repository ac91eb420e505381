"""Write a run's metrics and notices to its folder. Only the first rank does."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import torch.distributed as dist

from train.job import Job
from train.run_folder import FORMAT_VERSION, RunFolder, strict_json, write_text

Record = Callable[[dict[str, float]], None]

# The console shows what is logged here. Megatron's logger says when a step overflowed and was run again.
notices = logging.getLogger("train")
_SHOWN_LOGGERS = (notices, logging.getLogger("megatron.core.transformer.moe.paged_stash"))


def show_notices(folder: RunFolder) -> None:
    if dist.get_rank() == 0:
        handler = logging.FileHandler(folder.notices, encoding="utf-8")
        for logger in _SHOWN_LOGGERS:
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)


@contextmanager
def recording(job: Job, folder: RunFolder, first_step: int) -> Iterator[Record]:
    """Steps from `first_step` on that an earlier attempt recorded are about to be taken again, and go."""
    if dist.get_rank() != 0:
        yield lambda metrics: None
        return
    from torch.utils.tensorboard import SummaryWriter

    kept = [record for record in folder.read_metrics() if record["step"] < first_step]
    write_text(folder.metrics, "".join(json.dumps(record) + "\n" for record in kept))
    board = SummaryWriter(folder.path / "tensorboard", purge_step=first_step)
    with open(folder.metrics, "a", buffering=1, encoding="utf-8") as lines, closing(board):

        def record(metrics: dict[str, float]) -> None:
            lines.write(json.dumps(strict_json(metrics) | {"version": FORMAT_VERSION}) + "\n")
            for name in metrics.keys() - {"step"}:
                board.add_scalar(name, metrics[name], metrics["step"])

        yield record
