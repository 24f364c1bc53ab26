"""Settles what a training run is to do. Flags beat the recipe, which beats the checkpoint or the starting policy."""

import typing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lhopt_env.agents import checkpoint
from lhopt_env.agents.recipe import Launch, Recipe, TrainSettings, find_recipe, read_recipe
from lhopt_env.names import unknown
from lhopt_env.policy.network import Policy
from lhopt_env.policy.own import FIXED, OWN, hand_in, load_references, merge_settings
from lhopt_env.policy.settings import PolicySettings
from lhopt_env.references import is_reference

DEFAULT_MINUTES = 10.0
_BUDGET = ("minutes", "episodes")
_LISTS = {name for name, field in Recipe.model_fields.items() if typing.get_origin(field.annotation) is tuple}


class Plan(NamedTuple):
    settings: TrainSettings
    state: dict[str, Any] | None
    """The checkpoint that it resumes from."""
    references: dict[str, list[str]]
    """The "file.py:name" of the rule, actions and trackers, with which a resumed run finds them again."""


def _as_lists(values: dict[str, Any]) -> dict[str, Any]:
    """A list of one may be written as its entry."""
    listed = {key for key in values.keys() & {*_LISTS, "task"} if not isinstance(values[key], list | tuple | dict)}
    return values | {key: [] if values[key] is None else [values[key]] for key in listed}


def _references(value: Any) -> list[str]:
    return [entry for entry in (value if isinstance(value, list | tuple) else [value]) if is_reference(entry)]


def with_recipes(flags: dict[str, Any], within: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The flags over the recipe that they name, which may name another in its turn."""
    if not flags.get("recipe"):
        return _as_lists(flags)
    path = find_recipe(flags["recipe"])
    if path.resolve() in within:
        raise ValueError(f"The recipe {path} leads back to itself.")
    below = with_recipes(read_recipe(path), (*within, path.resolve()))
    # A flag for one kind of budget also beats a recipe's value for the other.
    beaten = set(_BUDGET) if any(flags.get(key) for key in _BUDGET) else set()
    if flags.get("start_from"):
        # The policy brings these, all but the user's own objects, which it needs again.
        beaten |= {key for key in FIXED if not _references(below.get(key))} - {"rule", "memory"}
    return {key: value for key, value in below.items() if key not in beaten} | _as_lists(flags)


def _from_policy(given: dict[str, Any]) -> dict[str, Any]:
    policy = Policy.load(str(given["start_from"]), **given)
    network = policy.network
    if policy.design.output == "likeliest":
        raise ValueError(f"{given['start_from']} picks its likeliest move, which noise on the moves cannot improve.")
    inherited = (
        dict(policy.settings) | {"layers": tuple(network.widths)} | ({"memory": network.hidden} if network.cell else {})
    )
    # What a policy has learned under one rule is a good start under another.
    inherited |= {"rule": given["rule"]} if "rule" in given else {}
    # Flags are text until they are parsed.
    parsed = TrainSettings.parse(**inherited | {key: value for key, value in given.items() if key not in OWN})
    return merge_settings(inherited, given | {key: getattr(parsed, key) for key in given if key not in OWN})


def _from_checkpoint(state: dict[str, Any], given: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    try:
        found = hand_in(state["recipe"], load_references(state["references"]) | given)
        stored = Recipe.parse(**found | ({"task": ()} if "task" in given else hand_in(found, {}, ("task",))))
    except ValueError as error:
        raise ValueError(f"The run in {given['out']} cannot be resumed. {error}") from None
    wanted = TrainSettings.parse(**merge_settings(dict(stored), given))
    for name in (*PolicySettings.model_fields, "layers", "memory"):
        if name not in OWN and getattr(wanted, name) != getattr(stored, name):
            raise ValueError(f"The run in {wanted.out} has {name}={getattr(stored, name)!r}; it cannot change now.")
    done = {"minutes": state["tally"]["seconds"] / 60, "episodes": state["tally"]["episodes"]}
    budget = {name: getattr(stored, name) for name in _BUDGET}
    more = {name: getattr(wanted, name) if name in given else None for name in _BUDGET}
    # The recipe that began an unfinished run asks only for the rest of it.
    unfinished = all(done[name] < (budget[name] or np.inf) for name in _BUDGET)
    if any(more.values()) and (flags.keys() & _BUDGET or more != budget or not unfinished):
        budget = {name: more[name] and done[name] + more[name] for name in _BUDGET}
    return dict(wanted) | budget


def make_plan(flags: dict[str, Any]) -> Plan:
    typed = with_recipes(flags)
    references = {key: _references(typed[key]) for key in typed.keys() & OWN}
    given, state = load_references(typed), None
    # A misspelt key is named before a missing one.
    for key in given.keys() - TrainSettings.model_fields.keys():
        raise unknown("setting", key, TrainSettings.model_fields)
    launch = Launch.parse(**{key: value for key, value in given.items() if key in Launch.model_fields})
    if launch.resume:
        state = checkpoint.load(launch.out)
        given, references = _from_checkpoint(state, given, flags), state["references"] | references
    elif given.get("start_from"):
        given = _from_policy(given | {"start_from": str(given["start_from"])})
    if all(given.get(name) is None for name in _BUDGET):
        given["minutes"] = DEFAULT_MINUTES
    return Plan(TrainSettings.parse(**given), state, references)
