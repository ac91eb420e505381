"""A plan as text."""

import io
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from train.checks.problem import Problem
from train.config.keys import spell
from train.config.origins import Tier
from train.estimate.flops import flops_per_token, peak
from train.estimate.parameters import count_parameters
from train.job import Job

if TYPE_CHECKING:
    from train.planning import Plan


def abbreviated(count: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= size:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.3g}"


def summary_rows(job: Job) -> Iterator[tuple[str, str]]:
    config, m, parameters = job.config, job.megatron, count_parameters(job)
    active = f", {abbreviated(parameters.active)} active" if parameters.active < parameters.total else ""
    yield "model", f"{config.model.name}: {abbreviated(parameters.total)} parameters{active}"
    recipe = f", recipe {config.context.tuned_recipe}" if config.context.tuned_recipe else ""
    yield "hardware", f"{job.gpus} x {config.hw.description}{recipe}"
    yield "precision", job.precision + (" (emulated)" if job.emulated else "")
    sizes = {name: size for name, size in vars(config.parallel).items() if size and size > 1}
    layout = [f"{name.upper()} {size}" for name, size in sizes.items()]
    yield (
        "layout",
        ", ".join([*layout, f"{'FSDP' if m.use_megatron_fsdp else 'DP'} {job.data_parallel_size}"]),
    )
    batch = f"{job.global_batch_size} x {job.seq_length} tokens, micro-batch {job.micro_batch_size}"
    yield "batch", f"{batch}, {config.steps} steps"
    if m.num_moe_experts:
        flex = m.moe_token_dispatcher_type == "flex"
        yield "dispatch", m.moe_flex_dispatcher_backend if flex else m.moe_token_dispatcher_type
    if m.cuda_graph_impl != "none":
        yield "graphs", " ".join([m.cuda_graph_impl, *m.cuda_graph_modules])
    ceiling = peak(job)
    against = f"; MFU is against {ceiling.tflops:g} TFLOP/s, dense {ceiling.dtype}" if ceiling else ""
    yield "compute", f"{flops_per_token(job) / 1e9:.4g} GFLOP a token{against}"
    if job.labels:
        yield "labels", ", ".join(job.labels)


def _grid(rows: list[tuple[str, ...]]) -> Table:
    table = Table.grid(padding=(0, 2))
    for index in range(len(rows[0])):
        table.add_column(style="" if index else "bold", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def _changes(job: Job) -> Iterator[RenderableType]:
    by_reason: dict[str, list[str]] = {}
    for change in job.changes:
        shown = f"{change.key.removeprefix('megatron.')} {spell(change.old)} -> {spell(change.new)}"
        by_reason.setdefault(change.reason, []).append(shown)
    if by_reason:
        yield Text("\nAdapted", "bold")
        yield _grid([(reason, ", ".join(shown)) for reason, shown in by_reason.items()])


def _settings(job: Job) -> Iterator[RenderableType]:
    origins = sorted(job.config.context.origins.items())
    rows = [
        (key, spell(setting.value), setting.source)
        for key, setting in origins
        if setting.tier > Tier.DEFAULT and setting.value is not None and not key.startswith(("hw.", "proxy."))
    ]
    yield Text("\nSettings that differ from the defaults", "bold")
    yield _grid(list(rows))


def problem_text(problem: Problem) -> Text:
    text = Text.assemble((problem.severity, "bold red" if problem.severity == "error" else "bold yellow"))
    text.append(": " + problem.message.replace("\n", "\n    "))
    if problem.fix:
        text.append(f"\n    fix: {shlex.join(problem.fix)}", "green")
    return text


def render(plan: "Plan", detailed: bool) -> RenderableType:
    job = plan.job
    parts: list[RenderableType] = [_grid(list(summary_rows(job)))]
    if detailed:
        parts += _settings(job)
    parts += _changes(job)
    parts += [Text(f"note: {note}") for note in job.notes]
    return Group(*parts, *map(problem_text, plan.problems))


def as_text(plan: "Plan") -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=110, force_jupyter=False).print(render(plan, detailed=False))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
