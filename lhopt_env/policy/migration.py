"""Reads the settings in files of earlier formats: policies, states and training checkpoints."""

from collections.abc import Mapping
from typing import Any

from lhopt_env.policy.card import CARD

# These are constants now, or went with their heuristics.
_GONE = (
    *("balance_embeddings", "damp_dominant", "most_decay", "heuristics", "quick_start", "statistics_memory"),
    *("refresh_steps", "largest_vocabulary", "shrinkage", "fade_below"),
)


def in_todays_terms(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {"fallback_roles" if k == "stand_ins" else k: v for k, v in stored.items() if k not in _GONE}


def with_card_values(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that a file from before the agent for every tensor lacks had the design card's value."""
    return {k: list(v) if isinstance(v, tuple) else v for k, v in CARD.items()} | dict(stored)
