"""Run ranks as forks of one process that has imported Megatron, which saves seconds on each."""

import faulthandler
import multiprocessing
import os
import sys
import time
import traceback
from multiprocessing.connection import wait

import train
from train.config.machine import has_transformer_engine
from train.job.phases import handovers
from train.launch.local import shared_gpu_environment
from train.launch.rendezvous import free_port
from train.launch.result import conclude
from train.storage import checkpoints
from train.storage.run_folder import RunFolder, write_json

# Transformer Engine reads its variables and touches CUDA on import, so beside it ranks start afresh.
multiprocessing.set_forkserver_preload(["support.preload"])
_FORKS = multiprocessing.get_context("spawn" if has_transformer_engine() else "forkserver")


def _rank_main(function, arguments, environment, answer):
    faulthandler.enable()
    os.environ.update(environment)
    if environment.get("CUDA_VISIBLE_DEVICES") == "":
        sys.modules.setdefault("transformer_engine", None)
    try:
        answer.send((True, function(*arguments)))
    except BaseException:
        answer.send((False, traceback.format_exc()))
    sys.stdout.flush()
    os._exit(0)


def run_ranks(world_size, function, *arguments, env=None, timeout=300, afresh=False):
    """Call a module-level function on each rank, with torchrun's variables set, and list the results.

    `env` holds more variables, or is a function that gives those of a rank. With `afresh`, a rank imports
    everything itself, and so with the compiler on.
    """
    port = free_port("127.0.0.1")
    shared = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, sys.path)))  # For the preload.
    pending, processes, answers = {}, [], {}
    context = multiprocessing.get_context("spawn") if afresh else _FORKS
    for rank in range(world_size):
        receiver, sender = context.Pipe(duplex=False)
        environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        environment |= env(rank) if callable(env) else env or {}
        processes.append(context.Process(target=_rank_main, args=(function, arguments, environment, sender)))
        processes[-1].start()
        sender.close()
        pending[receiver] = rank
    deadline = time.monotonic() + timeout
    try:
        while pending:
            ready = wait(list(pending), deadline - time.monotonic())
            assert ready, f"ranks {sorted(pending.values())} did not finish in {timeout} s"
            for receiver in ready:
                rank = pending.pop(receiver)
                try:
                    succeeded, answers[rank] = receiver.recv()
                except EOFError:
                    processes[rank].join()
                    raise AssertionError(f"rank {rank} died with status {processes[rank].exitcode}") from None
                assert succeeded, f"rank {rank} raised:\n{answers[rank]}"
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [answers[rank] for rank in range(world_size)]


def environment_of(job):
    return lambda rank: job.env | shared_gpu_environment(job, rank)


def accepted_job(*overrides):
    plan = train.plan(train.compose(*overrides))
    assert plan.ok, plan
    return plan.job


def _joined(job, function, arguments):
    from train.engine import ranks

    with ranks.joined(job):
        return function(job, *arguments)


def on_ranks(overrides, function, *arguments):
    """Call `function(job, *arguments)` on each rank of the job, with Megatron's process groups ready."""
    job = accepted_job(*overrides)
    return run_ranks(job.gpus, _joined, job, function, arguments, env=environment_of(job))


def _worker(folder):
    from train.worker.run import run_rank

    run_rank(folder.read_job(), folder)


def train_in_forks(path, *overrides):
    """Run the workers of a job in `path`, without the launcher. Returns the lines of metrics.jsonl."""
    plan, folder = train.plan(train.compose(*overrides, f"hydra.run.dir={path}")), RunFolder(path)
    assert plan.ok, plan
    folder.logs.mkdir(parents=True, exist_ok=True)
    folder.write_job(plan.job)
    write_json(folder.plan, plan.to_dict())
    first = checkpoints.first_step(plan.job, path)
    for step in [first, *(last + 1 for last in handovers(plan.job) if last >= first)]:
        run_ranks(plan.job.all_gpus, _worker, folder, env=environment_of(plan.job.at(step)))
    conclude(plan.job, folder, 0)
    return folder.read_metrics()


# A few steps of a few tokens, for tests that compare runs.
BRIEF = ("hw=cpu", "proxy=tiny", "steps=3", "seq_length=32", "global_batch_size=8", "micro_batch_size=2",
         "validation.batches=1")  # fmt: skip
