"""The process of one rank: `python -m train.worker.main RUN_FOLDER`. It reads the resolved config."""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from train.checks import releases, toolchain
from train.checks.libraries import compiled_allocators
from train.checks.startup import probe_libraries
from train.config import targets
from train.errors import ConfigError, RunError
from train.job import Job
from train.signals import STOPPED, SUPERVISOR
from train.storage.run_folder import RunFolder, write_text

_PR_SET_PDEATHSIG = 1
_SHOWN_FRAMES = 12  # The last ones. Those before are the loop's and Megatron's schedule.


def _die_with_supervisor() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(os.environ.get(SUPERVISOR, os.getppid())):
        os._exit(1)


def _see_only_own_gpu() -> None:
    """NCCL EP maps its buffers into every GPU that a process sees, which slows the host."""
    index, visible = int(os.environ.get("LOCAL_RANK", 0)), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else None
    os.environ["CUDA_VISIBLE_DEVICES"] = names[index % len(names)].strip() if names else str(index)


def _train(job: Job, folder: RunFolder) -> int:
    gc.disable()  # These imports leave almost no garbage, and looking for it takes about a second.
    probe_libraries(job)
    from train.worker.run import run_rank

    gc.freeze()
    gc.enable()
    return 0 if run_rank(job, folder) else STOPPED


def _is_the_users(error: BaseException, job: Job) -> bool:
    """Whether it passed through the user's own code, or through a data loader that runs it."""
    objects = list(targets.with_targets(targets.objects_of(job.values.__getitem__)))
    packages = {each[targets.TARGET].partition(".")[0] for each in objects} - {"torch", "megatron"}
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    in_loader = job.config.data.dataset is not None and "DataLoader worker" in str(error)
    return in_loader or any(str(f.f_globals.get("__name__")).partition(".")[0] in packages for f in frames)


def main(work: Callable[[Job, RunFolder], int | None] = _train) -> NoReturn:
    """`work` may return an exit status. Its error is left in the folder, for the supervisor."""
    _die_with_supervisor()
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    folder, rank = RunFolder(Path(sys.argv[1])), int(os.environ.get("RANK", 0))
    job = None
    try:
        job = folder.read_job()
        dispatcher = (job.megatron.moe_token_dispatcher_type, job.megatron.moe_flex_dispatcher_backend)
        if not job.on_gpu:  # Megatron would pick up an installed Transformer Engine, which needs CUDA.
            sys.modules["transformer_engine"] = None  # type: ignore[assignment]
            os.environ["TORCHDYNAMO_DISABLE"] = "1"  # A CPU compiles nothing, so the compiler need not load.
        else:  # For a few counts on the host, the compiler would first try each vector extension with g++.
            os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
        if job.on_gpu and dispatcher == ("flex", "ncclep"):
            _see_only_own_gpu()
            if compiler := releases.nvcc():  # NCCL EP would not find the one that pip installs.
                os.environ["NCCL_EP_JIT_NVCC"] = compiler
        os.environ.update(toolchain.environment(with_cuda=bool(compiled_allocators(job))))
        status = work(job, folder) or 0
    except Exception as error:
        status, cause = 1, "".join(traceback.format_exception_only(error)).strip()
        if job and _is_the_users(error, job):
            cause += "\n" + "".join(traceback.format_exception(error, limit=-_SHOWN_FRAMES)).strip()
        unexpected = f"Rank {rank} failed: {cause}\nThe traceback is in {folder.log(rank)}."
        with suppress(OSError):  # The disk may be full.
            write_text(
                folder.error(rank), str(error) if isinstance(error, ConfigError | RunError) else unexpected
            )
            traceback.print_exc()
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # An orderly exit could wait for ever on other ranks' collectives, or on data loaders.


if __name__ == "__main__":
    main()
