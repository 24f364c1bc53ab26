"""Reads training checkpoints of earlier formats as ones of today's."""

import re
import warnings
from typing import Any

from lhopt_env.env.versions import V0
from lhopt_env.policy.actor import TENSOR
from lhopt_env.policy.migration import in_todays_terms, with_card_values

# They set up the critic, the teacher and the ranking within a cohort.
_GONE = ("focus", "yardsticks", "tail_weight", "imitate", "teacher", "entropy", "gae_lambda")
# The settings of format 3 that have gone, with the values that now hold for every run.
_FIXED = {"compare": 12, "noise": 0.2, "fault_rate": None, "lr": None, "ppo_epochs": 2}


def from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    # As for a policy file of that format.
    return state | {"references": {}, "recipe": {"stand_ins": True} | state["recipe"]}


def _actor(network: dict[str, Any], layers: int) -> dict[str, Any]:
    """The actor's tensors, under their names in a policy file."""
    weights = {f"{layers}.{name}": network[f"action_net.{name}"] for name in ("weight", "bias")}
    for key, tensor in network.items():
        if layer := re.fullmatch(r"mlp_extractor\.(actor|shared)\.(\d+)\.(\w+)", key):
            weights[f"{TENSOR * (layer[1] == 'shared')}{int(layer[2]) // 2}.{layer[3]}"] = tensor
        elif own := re.fullmatch(r"mlp_extractor\.(centre|spread|gru\.\w+)", key):
            weights[own[1]] = tensor
    shared = ("centre", "spread") if f"{TENSOR}0.bias" in weights else ()
    return weights | {TENSOR + name: weights[name] for name in shared}


def from_format_2(state: dict[str, Any]) -> dict[str, Any]:
    """The policy goes on as it is. PPO has no critic any more, and its optimiser starts afresh."""
    recipe = {
        key: value for key, value in with_card_values(state["recipe"]).items() if key not in (*_GONE, "ppo_epochs")
    }
    recipe |= {"task": recipe["task"] or list(V0["task"]), "tensors": None, "open_share": 0}
    weights = _actor(state["network"], len(recipe["layers"]))
    tally = {key: value for key, value in state["tally"].items() if key != "trailing"}
    learner = {"design": {}, "weights": weights, "kept": {}, "optimizer": {}}
    return state | {"recipe": recipe, "tally": tally, "learner": learner}


def from_format_3(state: dict[str, Any]) -> dict[str, Any]:
    recipe = in_todays_terms(state["recipe"])
    for key, fixed in _FIXED.items():
        if (stored := recipe.pop(key, fixed)) != fixed:
            warnings.warn(f"The run had {key}={stored}, which is no setting any more. It is now {fixed}.", stacklevel=1)
    return state | {"recipe": recipe, "pending": []}


# The one at an index reads the format after that index.
MIGRATIONS = (from_format_1, from_format_2, from_format_3)
