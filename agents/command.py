"""`lhopt train` and `lhopt run`."""

import io
import itertools
import math
import re
import sys
from pathlib import Path

from pydantic import Field
from tabulate import tabulate

from lhopt_env.agents.recipe import TrainSettings
from lhopt_env.agents.rollout import Episode, play
from lhopt_env.files import write_atomically
from lhopt_env.policy.network import Policy
from lhopt_env.settings import Settings
from lhopt_env.tasks.registry import find_task

__all__ = ["RunSettings", "TrainSettings", "run_command", "train_command"]
ROWS = 9


def train_command(settings: TrainSettings) -> None:
    from lhopt_env.agents.train import train

    try:
        tally = train(**{name: getattr(settings, name) for name in settings.model_fields_set})
    except KeyboardInterrupt:
        print(f"\nThe work so far is kept. Go on with: lhopt train --resume --out {settings.out}", file=sys.stderr)
        raise
    print(f"{tally.episodes:,} episodes and {tally.steps:,} inner steps in {tally.seconds:.0f} s.")
    print(f"The policy is {settings.out / 'policy.safetensors'}. Curves: tensorboard --logdir {settings.out}")


class RunSettings(Settings):
    task: str
    """A name from `lhopt tasks`, or file.py:name."""
    policy: str = "default"
    """A policy file, or a shipped policy's name."""
    lr: float | None = Field(None, gt=0)
    """The starting rate of both runs."""
    seed: int = Field(0, ge=0)
    """Decides the weights and the batches."""
    update_cost: float = Field(0.0, ge=0)
    """The budget that each update uses up, in micro-batches."""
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
    return tabulate(rows, ["step", "uncontrolled loss", "policy's loss", *actions], floatfmt=".3g")


def run_command(settings: RunSettings) -> None:
    from lhopt_env.plots import draw

    task, policy = find_task(settings.task), Policy.load(settings.policy)
    stem = re.sub(r"[^\w-]+", "-", task.name)
    fresh = (Path("runs") / f"{stem}-{number}.png" for number in itertools.count(1))
    plot = settings.plot or next(path for path in fresh if not path.exists())
    given = settings.model_dump(include={"lr", "update_cost", "device"})
    episodes = {
        "uncontrolled": play(task, "neutral", settings.seed, **policy.settings, **given),
        "policy": play(task, policy, settings.seed, **given),
    }
    print(_table(episodes["policy"], episodes["uncontrolled"], policy.action_names), end="\n\n")
    for name, episode in episodes.items():
        outcome = "diverged" if episode.diverged else f"{episode.validation_loss:.4g}"
        print(f"Final {'training' if task.validation is None else 'validation'} loss, {name}: {outcome}")
    image = io.BytesIO()
    figure = draw({name: episode.infos for name, episode in episodes.items()}, policy.action_names)
    figure.savefig(image, format=plot.suffix[1:] or "png", dpi=120)
    write_atomically(plot, image.getvalue())
    print(f"Plot: {plot}")
