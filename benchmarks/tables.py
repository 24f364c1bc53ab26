"""The results as tables of text, for the terminal and the report."""

import math
import re
from dataclasses import dataclass, field

from tabulate import tabulate

from lhopt_env.benchmarks.measure import Estimate, typical_loss
from lhopt_env.benchmarks.methods import METHODS
from lhopt_env.benchmarks.results import Entry, Results, Summary, TaskResult, WorstLoss

NOTHING = "-"


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)


def show(estimate: Estimate | None, digits: int = 2) -> str:
    if estimate is None:
        return NOTHING
    if estimate.value == math.inf:
        return "diverged"
    interval = "" if estimate.low is None else f" ({estimate.low:z.{digits}f} to {estimate.high:z.{digits}f})"
    return f"{estimate.value:z.{digits}f}{interval}"


def _worst(worst: WorstLoss | None) -> str:
    return NOTHING if worst is None else f"{show(Estimate(worst.ratio))} {worst.task}"


def _summary_row(row: Summary) -> dict[str, str]:
    return {
        "Method": row.label,
        "Tuning runs": f"{row.tuning_runs:.0f}",
        "Speed-up": show(row.speed_up),
        "Test split": NOTHING if row.test_speed_up is None else f"{row.test_speed_up.value:.2f}",
        "Wall-clock": show(row.wall_clock_speed_up),
        "Worst task": NOTHING if row.worst_task is None else f"{row.worst_speed_up:.2f} {row.worst_task}",
        "Worst loss": _worst(row.worst_loss),
        "Worst loss, overfitting": _worst(row.worst_overfit_loss),
        "Loss ratio": show(row.loss_ratio, 3),
        "Clipped": NOTHING if row.speed_up is None else f"{row.clipped}/{row.runs}",
        "Diverged": f"{row.diverged}/{row.runs}",
    }


def _without_empty_columns(title: str, rows: list[dict[str, str]], notes: list[str]) -> Table:
    headers = [header for header in rows[0] if any(row[header] != NOTHING for row in rows)]
    return Table(title, headers, [[row[header] for header in headers] for row in rows], notes)


def summary_table(results: Results) -> Table:
    notes = ["Geometric means, with 95% intervals over tasks (over seeds for one task). Tuning runs are per task."]
    if any(row.worst_loss or row.worst_overfit_loss for row in results.summary):
        notes.append("The worst loss is the highest over tuned AdamW's on any task, with the tasks that overfit apart.")
    if any(row.loss_ratio for row in results.summary):
        notes.append("The loss ratio is over the tasks that have no speed-up.")
    return _without_empty_columns("Against tuned AdamW", [_summary_row(row) for row in results.summary], notes)


def _loss(entry: Entry) -> str:
    return "diverged" if entry.diverged else f"{typical_loss([run.outcome.loss for run in entry.runs]):.4g}"


def _marks(entry: Entry) -> str:
    return "!" if entry.diverged else "*" if any(run.clipped for run in entry.runs) else ""


def _cell(entry: Entry) -> str:
    if entry.speed_up:
        return f"{entry.speed_up.value:.2f}{_marks(entry)}"
    if entry.diverged:
        return "diverged"
    return f"loss x{entry.loss_ratio.value:.3f}" if entry.loss_ratio else f"loss {_loss(entry)}"


def _title(task: TaskResult) -> str:
    marks = [mark for mark, holds in (("test", task.split == "test"), ("overfits", task.overfits)) if holds]
    return f"{task.name} ({', '.join(marks)})" if marks else task.name


def tasks_table(results: Results) -> Table:
    rows = [[_title(task), *map(_cell, task.methods.values())] for task in results.tasks]
    meanings = {
        "*": "A * marks a run clipped to the budget sweep.",
        "!": "A ! marks a run that diverged.",
    }
    marks = {_marks(entry) for task in results.tasks for entry in task.methods.values() if entry.speed_up}
    notes = [meaning for mark, meaning in meanings.items() if mark in marks]
    for task in results.tasks:
        if not task.no_speed_up and (reach := task.sweep.falling.budgets[-1]) < task.sweep.budgets[-1]:
            notes.append(f"The budget sweep of {task.name} stops falling at {reach:g}x, and is cut there.")
    for reason in dict.fromkeys(task.no_speed_up for task in results.tasks if task.no_speed_up):
        names = ", ".join(task.name for task in results.tasks if task.no_speed_up == reason)
        notes.append(f"No speed-up for {names}: {reason}. The loss over tuned AdamW's stands instead; lower is better.")
    return Table("By task", ["Task", *results.tasks[0].methods], rows, notes)


def comparisons_table(results: Results) -> Table:
    rows = [[METHODS[c.method].label, METHODS[c.over].label, show(c.ratio)] for c in results.comparisons]
    return Table("Paired ratios of speed-ups", ["Method", "Over", "Ratio"], rows)


def training_seeds_table(results: Results) -> Table:
    rows = [
        [METHODS[row.method].label, show(row.interquartile_mean), show(row.policy_is_better)]
        for row in results.over_training_seeds
    ]
    headers = ["Method", "Interquartile mean of the speed-up", "P(the policy is better)"]
    note = (
        "Intervals of 95%, by a bootstrap of the training seeds within each task. They leave out the choice of tasks."
    )
    return Table("Over training seeds", headers, rows, [note])


def task_table(task: TaskResult) -> Table:
    rows = [
        {
            "Method": METHODS[name].label,
            "Rate": f"{entry.settings['lr']:g}" if "lr" in entry.settings else NOTHING,
            "Tuning runs": str(entry.tuning_runs),
            "Validation loss": _loss(entry),
            "Loss ratio": show(entry.loss_ratio, 3),
            "Speed-up": show(entry.speed_up) + (_marks(entry) if entry.speed_up else ""),
            "Step, ms": NOTHING if entry.step_seconds is None else f"{1000 * entry.step_seconds:.2f}",
        }
        for name, entry in task.methods.items()
    ]
    return _without_empty_columns(task.name, rows, [f"No speed-up: {task.no_speed_up}."] if task.no_speed_up else [])


def overview(results: Results) -> list[Table]:
    tables = (make(results) for make in (summary_table, training_seeds_table, comparisons_table, tasks_table))
    return [table for table in tables if table.rows]


def _plain(text: str) -> str:
    """A task's name is the user's text, and must not become markup."""
    return re.sub(r"([\\|<>`\[\]])", r"\\\1", "".join(c if c.isprintable() else " " for c in text))


def markdown(table: Table) -> str:
    rows = [[_plain(cell) for cell in row] for row in table.rows]
    parts = [f"{table.title}:", tabulate(rows, table.headers, "github", disable_numparse=True)]
    parts += ["\n".join(map(_plain, table.notes))] if table.notes else []
    return "\n\n".join(parts)


def as_markdown(results: Results) -> str:
    return "\n\n".join(map(markdown, overview(results)))
