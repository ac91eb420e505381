"""How a run ended."""

import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from train.job import Job
from train.run_folder import FORMAT_VERSION, RunFolder, write_json


@dataclass(frozen=True)
class Result:
    """The content of `result.json`. Speeds are medians over the second half of the steps."""

    status: Literal["done", "failed"]
    folder: Path
    labels: list[str]
    error: str | None
    step: int
    loss: float | None
    val_loss: float | None
    step_ms: float | None
    tokens_per_s: float | None
    tflops_per_gpu: float | None
    mfu: float | None
    memory_gib: float | None

    @property
    def ok(self) -> bool:
        return self.status == "done"


def _first_error(folder: RunFolder, exit_status: int) -> str:
    """The rank that failed first has the cause; the others only lost their partner."""
    errors = sorted(folder.logs.glob("rank-*.error"), key=lambda path: path.stat().st_mtime_ns)
    if errors:
        return errors[0].read_text(encoding="utf-8").strip()
    return f"The workers ended with status {exit_status}. Their output is in {folder.logs}."


def conclude(job: Job, folder: RunFolder, exit_status: int) -> Result:
    records = folder.read_metrics()

    def last(name: str) -> Any:
        return next((record[name] for record in reversed(records) if name in record), None)

    def steady(name: str) -> float | None:
        values = [record[name] for record in records[len(records) // 2 :] if name in record]
        return statistics.median(values) if values else None

    result = Result(
        status="failed" if exit_status else "done",
        folder=folder.path,
        labels=job.labels,
        error=_first_error(folder, exit_status) if exit_status else None,
        step=last("step") or 0,
        loss=last("loss"),
        val_loss=last("val_loss"),
        step_ms=steady("step_ms"),
        tokens_per_s=steady("tokens_per_s"),
        tflops_per_gpu=steady("tflops_per_gpu"),
        mfu=steady("mfu"),
        memory_gib=last("memory_gib"),
    )
    write_json(folder.result, {"version": FORMAT_VERSION} | asdict(result) | {"folder": str(folder.path)})
    return result
