"""Users' own rules, actions and trackers among the settings. Files store their names, and never their code."""

import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import cloudpickle
from pydantic import BaseModel

from lhopt_env.policy.settings import PolicySettings
from lhopt_env.references import is_reference, resolve

# The settings that can hold a user's objects.
OWN = ("rule", "actions", "observers", "tensor_actions", "tensor_observers")
# The settings that a trained policy cannot work without.
FIXED = (*OWN, "scopes", "layers", "memory")


def _entries(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    return [function(entry) for entry in value] if isinstance(value, list | tuple) else function(value)


def name_of(entry: Any) -> Any:
    if isinstance(entry, str | int | None):
        return entry
    if isinstance(entry, partial):
        return name_of(entry.func)
    name = getattr(entry, "name", None)
    return name if isinstance(name, str) and name else getattr(entry, "__name__", type(entry).__name__)


def names_of(value: Any) -> Any:
    return _each(name_of, value)


def to_stored(value: Any) -> Any:
    """A setting for JSON, in which each object is `{"own": its name}`."""
    if isinstance(value, Mapping):
        value = [f"{entry}={weight}" if isinstance(entry, str) else entry for entry, weight in value.items()]
    return _each(lambda entry: entry if isinstance(entry, str) else {"own": name_of(entry)}, value)


def dump(settings: BaseModel, keys: tuple[str, ...] = OWN) -> dict[str, Any]:
    """All the settings for JSON. `keys` are those that can hold objects."""
    plain = settings.model_dump(mode="json", exclude=set(keys))
    return {key: to_stored(value) if key in keys else plain[key] for key, value in settings}


def hand_in(stored: Mapping[str, Any], given: Mapping[str, Any], keys: tuple[str, ...] = OWN) -> dict[str, Any]:
    """Stored settings, with each object that they name taken from the settings that the user gave."""

    def find(key: str, offered: list[Any], entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        for index, candidate in enumerate(offered):
            if not isinstance(candidate, str) and name_of(candidate) == entry["own"]:
                return offered.pop(index)
        raise ValueError(
            f"It was made with your own {entry['own']!r}, of which a file holds only the name. Pass it again, as "
            f"{key}= in Python. `lhopt train` takes --{key.replace('_', '-')} file.py:name, and the other commands "
            "take --policy file.py:name, a function that loads the policy."
        )

    return {
        key: _each(partial(find, key, _entries(given.get(key, []))), value) if key in keys else value
        for key, value in stored.items()
    }


class _Portable(dict[str, Any]):
    """Plain pickle can send it between processes, with the lambdas that it holds."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(dict(self)),)


def for_agent(settings: PolicySettings) -> dict[str, Any]:
    """The part of a run's settings that belongs to an agent which is trained there."""
    return _Portable({name: getattr(settings, name) for name in PolicySettings.model_fields})


def load_references(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that the user typed, with the objects in place of each "file.py:name". This runs those files."""

    def load(key: str, entry: Any) -> Any:
        return resolve(entry, f"setting {key}") if is_reference(entry) else entry

    return {key: _each(partial(load, key), value) if key in OWN else value for key, value in settings.items()}


def merge_settings(policy: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A policy's settings under those that the user gave, which may not change what it sees or does.

    Of a list, the user may give all, or just their own objects.
    """
    merged = {**policy, **given}
    for key in (key for key in FIXED if key in given and key in policy):
        trained, offered = (_entries(names_of(settings[key])) for settings in (policy, given))
        own = [name_of(entry) for entry in _entries(policy[key]) if not isinstance(entry, str | int)]
        if offered != trained:
            if not own or sorted(offered, key=str) != sorted(own):
                old, new = (names_of(settings[key]) for settings in (policy, given))
                raise ValueError(f"The policy was trained with {key}={old!r}, and cannot work with {new!r}.")
            merged[key] = policy[key]
    return merged
