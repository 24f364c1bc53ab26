"""Curves of the loss and the hyperparameters. Uses no pyplot, so it leaves the user's backend and figures alone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

History = Sequence[Mapping[str, Any]]


def draw(histories: Mapping[str, History], action_names: Sequence[str]) -> Figure:
    """A panel for the loss and one per action. A history's entries have "steps", "loss" and "hyperparameters"."""
    names = ["loss", *action_names]
    columns = 2 if len(names) <= 4 else 3
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(4 * columns, 2.4 * rows), dpi=80)
    figure.subplots_adjust(0.1, 0.5 / (2.4 * rows), 0.98, 1 - 0.3 / (2.4 * rows), 0.35, 0.5)
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1)
        drawn = []
        for label, history in histories.items():
            values = [entry["loss"] if index == 0 else entry["hyperparameters"][name] for entry in history]
            drawn += [value for value in values if value is not None]
            # A value holds over the window that ends at its step.
            style = "default" if index == 0 else "steps-pre"
            axes.plot([entry["steps"] for entry in history], values, drawstyle=style, label=label.replace("$", r"\$"))
        if drawn and min(drawn) > 0 and max(drawn) > 10 * min(drawn):
            axes.set_yscale("log")
        axes.set_title(name, fontsize=10, parse_math=False)
        axes.grid(alpha=0.3)
        if index >= len(names) - columns:
            axes.set_xlabel("step")
        if index == 0 and len(histories) > 1:
            axes.legend()
    return figure


def frame(history: History, action_names: Sequence[str]) -> np.ndarray:
    """`[height, width, 3]` bytes."""
    canvas = FigureCanvasAgg(draw({"run": history}, action_names))
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3].copy()
