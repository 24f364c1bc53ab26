"""A training run's folder: the checkpoint that it resumes from, and the policy and summary that it delivers."""

import io
import json
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from lhopt_env.agents.episodes import Episodes
from lhopt_env.agents.learner import Learner
from lhopt_env.agents.migration import MIGRATIONS
from lhopt_env.agents.recipe import Recipe
from lhopt_env.files import write_atomically
from lhopt_env.policy.own import OWN, dump

FORMAT = 4
STAGES = "stages"
CHECKPOINT, POLICY, SUMMARY, START = "checkpoint.pt", "policy.safetensors", "summary.json", "start.safetensors"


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
    """A running mean of log(the final loss with no moves / that with the policy's)."""
    updated_at: int = 0
    """The cohorts before the last update."""
    stage: int = 0
    """The tenths of the budget that were spent when a policy was last kept in `STAGES`."""
    comparison: dict[str, Any] | None = None
    """The finished policy against the one that it started from."""


def save(
    out: Path, recipe: Recipe, references: dict[str, list[str]], learner: Learner, tally: Tally, pending: list[Episodes]
) -> None:
    """`pending` are the cohorts that await an update. A batch can take minutes, which a kill would lose."""
    state = {
        "format": FORMAT,
        "recipe": dump(recipe, (*OWN, "task")),
        "references": references,
        "tally": asdict(tally),
        "learner": learner.state_dict(),
        "pending": tree_map_only(np.ndarray, torch.from_numpy, [*map(list, pending)]),
    }
    content = io.BytesIO()
    torch.save(state, content)
    write_atomically(out / CHECKPOINT, content.getvalue())
    learner.export().save(out / POLICY)
    summary = {"format": FORMAT, **asdict(tally), "recipe": state["recipe"]}
    write_atomically(out / SUMMARY, json.dumps(summary, indent=2, default=np.generic.item).encode())


def damaged(out: Path) -> ValueError:
    return ValueError(
        f"{out / CHECKPOINT} is damaged, or is not from `lhopt train`. "
        f"Go on from the policy instead, with --start-from {out / POLICY} and another --out."
    )


def load(out: Path) -> dict[str, Any]:
    """The checkpoint, in today's format."""
    path = out / CHECKPOINT
    if not path.is_file():
        raise FileNotFoundError(f"There is nothing to resume: {path} does not exist.")
    content = io.BytesIO(path.read_bytes())
    try:
        # torch does not check the archive's checksums, and fails on foreign bytes in many ways.
        if zipfile.ZipFile(content).testzip() is not None:
            raise zipfile.BadZipFile
        content.seek(0)
        state = torch.load(content, weights_only=True)
        version = int(dict(state)["format"])
        for migrate in MIGRATIONS[version - 1 :]:
            state = migrate(state)
        if version <= FORMAT:
            Tally(**state["tally"])
            pending = [Episodes(*each) for each in tree_map_only(torch.Tensor, torch.Tensor.numpy, state["pending"])]
            state = {key: dict(state[key]) for key in ("recipe", "references", "tally", "learner")}
            state["pending"] = pending
    except Exception:
        raise damaged(out) from None
    if version > FORMAT:
        raise ValueError(f"{path} has format version {version}, and this release reads versions up to {FORMAT}.")
    return state
