"""Cohorts that have been played and not yet learned from. A batch can take minutes, which a kill would lose."""

import io
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from lhopt_env.agents.checkpoint import Tally
from lhopt_env.agents.episodes import Episodes
from lhopt_env.files import write_atomically

PENDING = "pending.npz"


def _stamp(tally: Tally) -> list[int]:
    return [tally.updates, tally.calibrated]


def save(out: Path, batch: list[Episodes], tally: Tally) -> None:
    if not batch:
        (out / PENDING).unlink(missing_ok=True)
        return
    arrays = {f"{index}-{name}": part for index, each in enumerate(batch) for name, part in each._asdict().items()}
    content = io.BytesIO()
    np.savez(content, stamp=_stamp(tally), count=len(batch), **arrays)
    write_atomically(out / PENDING, content.getvalue())


def load(out: Path, tally: Tally) -> list[Episodes]:
    """None, if the file is missing, damaged, or from before the checkpoint's last update. They can be played again."""
    try:
        with np.load(out / PENDING) as arrays:
            if arrays["stamp"].tolist() != _stamp(tally):
                return []
            parts = ([arrays[f"{index}-{name}"] for name in Episodes._fields] for index in range(arrays["count"]))
            return [Episodes(*(part if part.ndim else part.item() for part in each)) for each in parts]
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return []
