"""`lhopt train` and `lhopt run`."""

import io
import itertools
import math
import re
import sys
from pathlib import Path
from typing import Any

from pydantic import Field
from tabulate import tabulate

from lhopt_env.agents.recipe import TrainSettings
from lhopt_env.agents.rollout import Episode, play
from lhopt_env.attach.history import windows
from lhopt_env.files import check_writable, write_atomically
from lhopt_env.names import unknown
from lhopt_env.policy.loading import load_agent, run_settings
from lhopt_env.policy.settings import TENSOR_SCOPE
from lhopt_env.settings import Settings
from lhopt_env.tasks.registry import find_task

__all__ = ["RunSettings", "TrainSettings", "run_command", "train_command"]
ROWS = 9


def train_command(flags: dict[str, Any]) -> None:
    from lhopt_env.agents.comparison import verdict
    from lhopt_env.agents.plan import make_plan
    from lhopt_env.agents.train import carry_out

    plan = make_plan(flags)
    out = plan.settings.out
    try:
        tally = carry_out(plan)
    except KeyboardInterrupt:
        print(f"\nThe work so far is kept. Go on with: lhopt train --resume --out {out}", file=sys.stderr)
        raise
    print(f"{tally.episodes:,} episodes and {tally.steps:,} inner steps in {tally.seconds:.0f} s.")
    print(f"The policy is {out / 'policy.safetensors'}. Curves: tensorboard --logdir {out}")
    if tally.comparison:
        print(verdict(tally.comparison))


class RunSettings(Settings):
    task: str
    """A name from `lhopt tasks`, or file.py:name."""
    policy: str = "default"
    """A policy file, a shipped policy's name, or file.py:name."""
    lr: float | None = Field(None, gt=0)
    """The starting rate of both runs."""
    seed: int = Field(0, ge=0)
    """Decides the weights and the batches."""
    plot: Path | None = None
    """Where to write the plot. By default a new file in the folder runs."""
    device: str = "cpu"
    """Where the job runs."""


def _table(steered: Episode, uncontrolled: Episode, actions: list[str]) -> str:
    rows = []
    for index in sorted({round(row * (len(steered.infos) - 1) / (ROWS - 1)) for row in range(ROWS)}):
        info = steered.infos[index]
        other = uncontrolled.infos[index]["loss"] if index < len(uncontrolled.infos) else math.nan
        rows.append([info["steps"], other, info["loss"], *(info["hyperparameters"][name] for name in actions)])
    headers = ("lr before the schedule" if name == "lr" else name for name in actions)
    return tabulate(rows, ["step", "uncontrolled loss", "policy's loss", *headers], floatfmt=".3g")


def _plot_path(wanted: Path | None, task: str) -> Path:
    from matplotlib.backend_bases import FigureCanvasBase

    stem = re.sub(r"[^\w-]+", "-", task)
    fresh = (Path("runs") / f"{stem}-{number}.png" for number in itertools.count(1))
    plot = wanted or next(path for path in fresh if not path.exists())
    # The format pgf needs TeX.
    formats = FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}
    if plot.is_dir():
        raise IsADirectoryError(f"--plot must be a file, and {plot} is a folder.")
    if (plot.suffix[1:].lower() or "png") not in formats:
        raise unknown("plot format", plot.suffix[1:], formats)
    check_writable(plot.parent, "The folder of the plot")
    return plot


def run_command(settings: RunSettings) -> None:
    from lhopt_env.plots import draw

    given = settings.model_dump(include={"lr", "device"}, exclude_unset=True)
    task, policy = find_task(settings.task), load_agent(settings.policy)
    plot = _plot_path(settings.plot, task.name)
    episodes = {
        "uncontrolled": play(task, "neutral", settings.seed, watched=True, **run_settings(policy, given)),
        "policy": play(task, policy, settings.seed, watched=True, **given),
    }
    actions = [name for name in episodes["policy"].infos[0]["hyperparameters"] if not TENSOR_SCOPE.search(name)]
    print(_table(episodes["policy"], episodes["uncontrolled"], actions), end="\n\n")
    print(episodes["policy"].run.explain(policy), end="\n\n")
    for name, episode in episodes.items():
        outcome = "diverged" if episode.diverged else f"{episode.validation_loss:.4g}"
        print(f"Final {'training' if task.validation is None else 'validation'} loss, {name}: {outcome}")
    image = io.BytesIO()
    figure = draw({name: windows(e.run.optimizer, e.run.history or ()) for name, e in episodes.items()}, actions)
    figure.savefig(image, format=plot.suffix[1:] or "png", dpi=120)
    write_atomically(plot, image.getvalue())
    print(f"Plot: {plot}")
