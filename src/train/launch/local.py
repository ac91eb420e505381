"""Start a job's workers on this machine."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from train.job import Job
from train.run_folder import RunFolder


def worker_environment(job: Job) -> dict[str, str]:
    threads = max(len(os.sched_getaffinity(0)) // job.gpus, 1)
    merged = {"OMP_NUM_THREADS": str(threads), **os.environ, **job.config.env}
    return {name: value for name, value in merged.items() if value is not None}


def _command(job: Job, folder: RunFolder) -> list[str]:
    worker = ["-m", "train.engine.worker", str(folder.path)]
    if job.gpus == 1:  # torchrun would only add its own import of torch to the start-up.
        return [sys.executable, *worker]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={job.gpus}",
        *rendezvous,
        *worker,
    ]


@contextmanager
def workers(job: Job, folder: RunFolder) -> Iterator[subprocess.Popen[bytes]]:
    with open(folder.logs / "launcher.log", "ab") as log:
        process = subprocess.Popen(
            _command(job, folder), env=worker_environment(job), stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()
