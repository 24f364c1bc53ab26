"""A training run's folder: the checkpoint that it resumes from, and the policy and summary that it delivers."""

import io
import json
import pickle
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lhopt_env.agents.learner import Learner
from lhopt_env.agents.recipe import Recipe
from lhopt_env.files import write_atomically
from lhopt_env.policy.network import Policy

FORMAT = 1
CHECKPOINT, POLICY, SUMMARY = "checkpoint.pt", "policy.safetensors", "summary.json"


@dataclass
class Tally:
    episodes: int = 0
    steps: int = 0
    """Inner steps, over all members."""
    seconds: float = 0.0
    updates: int = 0
    cohorts: int = 0
    lost_cohorts: int = 0
    """Cohorts whose worker died or hung."""
    calibrated: bool = False
    gain: float = 0.0
    """A running mean of log(final loss with neutral actions / final loss with the policy)."""


def save(out: Path, recipe: Recipe, learner: Learner, tally: Tally) -> None:
    state = {
        "format": FORMAT,
        "recipe": recipe.model_dump(mode="json"),
        "tally": asdict(tally),
        "network": learner.policy.state_dict(),
        "optimizer": learner.policy.optimizer.state_dict(),
    }
    content = io.BytesIO()
    torch.save(state, content)
    write_atomically(out / CHECKPOINT, content.getvalue())
    Policy(recipe.policy_settings(), learner.policy.export()).save(out / POLICY)
    summary = {"format": FORMAT, **asdict(tally), "recipe": state["recipe"]}
    write_atomically(out / SUMMARY, json.dumps(summary, indent=2, default=np.generic.item).encode())


def load(out: Path) -> dict[str, Any]:
    path = out / CHECKPOINT
    if not path.is_file():
        raise FileNotFoundError(f"There is nothing to resume: {path} does not exist.")
    try:
        state = torch.load(path, weights_only=True)
        version = state["format"]
    except (RuntimeError, pickle.UnpicklingError, EOFError, KeyError, TypeError, OSError):
        raise ValueError(
            f"{path} is damaged. Go on from the policy instead, with --start-from {out / POLICY}."
        ) from None
    if version != FORMAT:
        raise ValueError(f"{path} has format version {version}, and this release reads version {FORMAT}.")
    return state
