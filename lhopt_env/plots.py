"""Curves of the loss and the hyperparameters. Uses no pyplot, so it leaves the user's backend and figures alone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

History = Sequence[Mapping[str, Any]]
# More tensors than these get no legend.
MOST_NAMED = 8


def _draw_rates(axes: Axes, histories: Mapping[str, History]) -> list[float]:
    """A line for each tensor, in its run's colour if there are several runs. Returns the rates."""
    for number, history in enumerate(histories.values()):
        for name in dict.fromkeys(name for entry in history for name in entry["rates"]):
            points = [(entry["steps"], entry["rates"][name]) for entry in history if name in entry["rates"]]
            colour = f"C{number}" if len(histories) > 1 else None
            axes.plot(*zip(*points, strict=True), color=colour, linewidth=1, label=_plain(name))
    if len(histories) == 1 and 1 < len(lines := list(axes.lines)) <= MOST_NAMED:
        axes.legend(lines, [str(line.get_label()) for line in lines], fontsize=6, ncols=2)
    return [rate for history in histories.values() for entry in history for rate in entry["rates"].values()]


def _draw_values(axes: Axes, histories: Mapping[str, History], name: str) -> list[float]:
    drawn = []
    for label, history in histories.items():
        values = [entry["loss"] if name == "loss" else entry["hyperparameters"][name] for entry in history]
        drawn += [value for value in values if value is not None]
        # A value holds over the window that ends at its step.
        style = "default" if name == "loss" else "steps-pre"
        axes.plot([entry["steps"] for entry in history], values, drawstyle=style, label=_plain(label))
        if name == "loss" and (points := [(e["steps"], e["validation"]) for e in history if e.get("validation")]):
            steps, validated = zip(*points, strict=True)
            axes.plot(steps, validated, "--", color=axes.lines[-1].get_color(), label=f"{_plain(label)}, validation")
            drawn += filter(math.isfinite, validated)
    return drawn


def _plain(label: str) -> str:
    return label.replace("$", r"\$")


def draw(histories: Mapping[str, History], action_names: Sequence[str]) -> Figure:
    """A panel for the loss, one for the rates and one for each other action.

    A history's entries have "steps", "loss", "hyperparameters", and the "rates" in force there by tensor.
    """
    names = ["loss", "lr", *(name for name in action_names if name.split("-")[0] != "lr")]
    columns = 2 if len(names) <= 4 else 3
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(4 * columns, 2.4 * rows), dpi=80)
    figure.subplots_adjust(0.1, 0.5 / (2.4 * rows), 0.98, 1 - 0.3 / (2.4 * rows), 0.35, 0.5)
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1)
        drawn = _draw_rates(axes, histories) if name == "lr" else _draw_values(axes, histories, name)
        if drawn and min(drawn) > 0 and max(drawn) > 10 * min(drawn):
            axes.set_yscale("log")
        axes.set_title(name, fontsize=10, parse_math=False)
        axes.grid(alpha=0.3)
        if index >= len(names) - columns:
            axes.set_xlabel("step")
        if index == 0 and len(axes.lines) > 1:
            axes.legend(fontsize=8)
    return figure


def frame(history: History, action_names: Sequence[str]) -> np.ndarray:
    """`[height, width, 3]` bytes."""
    canvas = FigureCanvasAgg(draw({"run": history}, action_names))
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3].copy()
