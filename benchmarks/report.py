"""The results as one self-contained page."""

from pathlib import Path

import jinja2

from lhopt_env.benchmarks import figures, tables
from lhopt_env.benchmarks.methods import METHODS
from lhopt_env.benchmarks.results import Results, TaskResult


def _decisions(task: TaskResult) -> dict[str, str]:
    """Figures by label: the policy's decisions, or the agents' where no policy was run."""
    shown = ["policy"] if "policy" in task.methods else task.methods
    steered = [name for name in shown if any(run.outcome.decisions for run in task.methods[name].runs)]
    return {METHODS[name].label: figures.decisions(task, name) for name in steered}


def render(results: Results) -> str:
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = pages.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    profiles = {METHODS[row.method].label: row.profile for row in results.over_training_seeds if row.profile}
    return template.render(
        profiles=figures.profiles(profiles, "speed-up") if profiles else None,
        results=results,
        speed_ups=figures.speed_ups(results.summary, results.tasks) if results.summary[0].speed_up else None,
        overview=tables.overview(results),
        sections=[(task, tables.task_table(task), figures.losses(task), _decisions(task)) for task in results.tasks],
    )
