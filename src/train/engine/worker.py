"""The process of one rank: `python -m train.engine.worker RUN_FOLDER`. It reads the resolved config."""

import os
import sys
import traceback
from pathlib import Path

from train.errors import ConfigError, RunError
from train.run_folder import RunFolder, write_text


def _send_output_to(path: Path) -> None:
    """By file descriptor, so that the native libraries' output goes there too."""
    with open(path, "ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)


def main(folder: RunFolder) -> int:
    rank = os.environ.get("RANK", "0")
    log = folder.logs / f"rank-{rank}.log"
    _send_output_to(log)
    try:
        job = folder.read_job()
        if not job.on_gpu:  # Megatron would pick up an installed Transformer Engine, which needs CUDA.
            sys.modules["transformer_engine"] = None  # type: ignore[assignment]
        from train.engine.run import run_rank

        run_rank(job, folder)
    except Exception as error:
        traceback.print_exc()
        expected = isinstance(error, ConfigError | RunError)
        cause = "".join(traceback.format_exception_only(error)).strip()
        message = str(error) if expected else f"Rank {rank} failed: {cause}\nThe traceback is in {log}."
        write_text(log.with_suffix(".error"), message)
        return 1
    return 0


if __name__ == "__main__":
    status = main(RunFolder(Path(sys.argv[1])))
    sys.stdout.flush()
    if status:  # An orderly exit could wait for ever on the collectives of the other ranks.
        os._exit(status)
