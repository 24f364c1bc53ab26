"""The report's figures, as SVG."""

import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from lhopt_env.benchmarks.aggregates import Profile
from lhopt_env.benchmarks.measure import BUDGETS, typical_loss
from lhopt_env.benchmarks.methods import METHODS
from lhopt_env.benchmarks.results import Summary, TaskResult
from lhopt_env.policy.settings import TENSOR_SCOPE

STYLE: Any = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9.5,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}
POLICY, GREY = "#d1495b", "#555555"
OTHERS = ("#00798c", "#edae49", "#7b4fa3", "#4c9a2a", "#8c564b", "#e377c2", "#3b7dd8", "#9a9a9a")
WIDTH = 10.5


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _budget_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.set_xticks(BUDGETS, [f"{budget:g}x" if budget >= 1 else f"1/{1 / budget:g}" for budget in BUDGETS])
    axes.xaxis.set_minor_locator(NullLocator())


def _scale_y(axes: Axes, values: Sequence[float]) -> None:
    """Logarithmic where the values are positive and far apart."""
    if values and 0 < 5 * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(values) < 100 * min(values) else (1,)))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def speed_ups(summary: Sequence[Summary], tasks: Sequence[TaskResult]) -> str:
    """Each method's mean and interval, over a faint dot for each task."""
    with mpl.rc_context(STYLE):
        figure = Figure((WIDTH, 0.8 + 0.3 * len(summary)), layout="constrained")
        axes = figure.subplots()
        axes.axvline(1, color=GREY, linewidth=0.7, linestyle=":")
        for place, row in enumerate(summary):
            assert row.speed_up is not None
            colour = POLICY if row.method == "policy" else OTHERS[0]
            each = [found.value for task in tasks if (found := task.methods[row.method].speed_up)]
            axes.plot(each, [place] * len(each), "o", color=colour, alpha=0.25, markersize=4, markeredgewidth=0)
            axes.plot(row.speed_up.value, place, "D", color=colour, markersize=6)
            if row.speed_up.low is not None and row.speed_up.high is not None:
                axes.plot([row.speed_up.low, row.speed_up.high], [place, place], color=colour, linewidth=2)
        _budget_axis(axes)
        axes.set_yticks(range(len(summary)), [row.label for row in summary])
        axes.set(xlim=(BUDGETS[0] / 1.1, BUDGETS[-1] * 1.1), ylim=(len(summary) - 0.5, -0.5))
        axes.set_xlabel("speed-up over tuned AdamW, in steps")
        return _svg(figure)


def profiles(by_label: Mapping[str, Profile], measure: str) -> str:
    """Performance profiles, with their bands. A method whose line is above another's everywhere is the better one."""
    with mpl.rc_context(STYLE):
        figure = Figure((WIDTH, 3.4), layout="constrained")
        axes, colours = figure.subplots(), (POLICY, *OTHERS)
        for index, (label, profile) in enumerate(by_label.items()):
            colour, style = colours[index % len(colours)], "-" if index < len(colours) else "--"
            axes.plot(profile.thresholds, [each.value for each in profile.shares], style, color=colour, label=label)
            if profile.shares[0].low is not None:
                lows, highs = zip(*((each.low, each.high) for each in profile.shares), strict=True)
                axes.fill_between(profile.thresholds, lows, highs, color=colour, alpha=0.15, linewidth=0)
        if measure == "speed-up":
            _budget_axis(axes)
        axes.set(xlabel=measure, ylabel=f"share of runs with a higher {measure}", ylim=(0, 1.02))
        figure.legend(loc="outside right center")
        return _svg(figure)


def _colours(task: TaskResult) -> dict[str, str]:
    """The methods to draw. The tables hold them all; more lines than colours could not be told apart."""
    fixed = {"policy": POLICY, "adamw": GREY}
    others = dict(zip((name for name in task.methods if name not in fixed), OTHERS, strict=False))
    return {name: (fixed | others)[name] for name in task.methods if name in fixed | others}


def losses(task: TaskResult) -> str:
    """Training curves of the first seed, and each method's final loss beside the sweep."""
    with mpl.rc_context(STYLE):
        figure = Figure((WIDTH, 2.9), layout="constrained")
        curves, sweep = figure.subplots(1, 2)
        sweep.plot(task.sweep.budgets, task.sweep.losses, "o-", color=GREY, markersize=3, linewidth=1)
        drawn, finals = [], [loss for loss in task.sweep.losses if loss < math.inf]
        for name, colour in _colours(task).items():
            entry, on_top = task.methods[name], 3 if name == "policy" else 2
            points = entry.runs[0].outcome.curve
            progress, values = [point[0] for point in points], [point[1] for point in points]
            curves.plot(progress, values, color=colour, linewidth=on_top - 1, label=METHODS[name].label, zorder=on_top)
            drawn += values
            if not entry.diverged:
                finals.append(typical_loss([run.outcome.loss for run in entry.runs]))
                sweep.plot(1, finals[-1], "o", color=colour, markersize=5, zorder=on_top)
                if entry.speed_up:
                    sweep.plot([1, entry.speed_up.value], finals[-1:] * 2, ":", color=colour, linewidth=1)
        curves.set(title="Training loss", xlabel="share of the run")
        sweep.set(title="Final validation loss, beside tuned AdamW's budget sweep", xlabel="budget")
        _budget_axis(sweep)
        _scale_y(curves, drawn)
        _scale_y(sweep, finals)
        figure.legend(loc="outside right center")
        return _svg(figure)


def decisions(task: TaskResult, method: str) -> str:
    """One panel per hyperparameter, with a line per seed. One that each tensor has shows the first seed's tensors."""
    histories = [run.outcome.decisions for run in task.methods[method].runs if run.outcome.decisions]
    panels = defaultdict[str, list[Any]](list)
    for name in histories[0][0]["hyperparameters"]:
        title = TENSOR_SCOPE.sub("each tensor", name).replace("-each", " of each")
        panels[title] += [(name, history) for history in (histories if title == name else histories[:1])]
    columns = min(len(panels), 4)
    rows = math.ceil(len(panels) / columns)
    with mpl.rc_context(STYLE):
        figure = Figure((WIDTH, 1.8 * rows), layout="constrained")
        for place, (title, lines) in enumerate(panels.items(), start=1):
            axes, drawn = figure.add_subplot(rows, columns, place), []
            for name, history in lines:
                values = [made["hyperparameters"][name] for made in history]
                progress = [made["progress"] for made in history]
                axes.step(progress, values, where="post", color=POLICY, alpha=0.7, linewidth=1)
                drawn += values
            axes.set(title=title, xlim=(0, 1))
            _scale_y(axes, drawn)
        return _svg(figure)
