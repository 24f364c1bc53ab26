"""Reads the settings in files from before the agent for every tensor: policies, states and training checkpoints."""

from collections.abc import Mapping
from typing import Any

from lhopt_env.policy.card import CARD

# Those of the heuristics that have gone.
_GONE = ("balance_embeddings", "damp_dominant", "most_decay")
_GONE_CONSTANTS = (
    "dominance",
    "most_damping",
    "embedding_range",
    "long_run",
    "long_run_power",
    "most_growth",
    "new_headroom",
)
_OLD_CONSTANTS = {"every_step": 0.9, "enough_passes": 12, "longest_pass": 1}


def without_old_heuristics(stored: Mapping[str, Any]) -> dict[str, Any]:
    constants = {k: v for k, v in stored.get("heuristics", {}).items() if k not in _GONE_CONSTANTS}
    return {k: v for k, v in stored.items() if k not in _GONE} | {"heuristics": _OLD_CONSTANTS | constants}


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that such a file lacks had the design card's value."""
    return {k: list(v) if isinstance(v, tuple) else v for k, v in CARD.items()} | without_old_heuristics(stored)
