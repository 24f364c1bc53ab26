"""`LHOpt`'s arguments. Each option of torch's, as a keyword or in a group, is honoured or refused by name."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lhopt_env.names import unknown
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.loading import load_agent, run_settings
from lhopt_env.policy.network import SHIPPED_RULES

_OWN = {"params", "defaults", "lr", "weight_decay", "maximize", "betas", "eps", "momentum"}


def _other_options(*optimizers: Any) -> set[str]:
    return {name for each in optimizers for name in inspect.signature(each).parameters} - _OWN


_UNSUPPORTED = _other_options(
    *(c for c in vars(torch.optim).values() if inspect.isclass(c) and hasattr(c, "zero_grad"))
)
# Wrappers such as SAM keep their own options in our groups, under names that rarer optimisers have too, like "rho".
_UNSUPPORTED_IN_GROUPS = _other_options(torch.optim.Adam, torch.optim.SGD)
# These have one start for the whole run.
SHARED = ("betas", "eps", "momentum")


def _refuse_unsupported(options: Mapping[str, Any], names: set[str] = _UNSUPPORTED) -> None:
    for name in sorted(names & options.keys()):
        # LHOpt does as torch would with each of them off, but for this one.
        if options[name] is not None and bool(options[name]) != (name == "decoupled_weight_decay"):
            raise ValueError(f"LHOpt does not support torch's option {name}={options[name]!r}. Leave it out.")


def check_keywords(keywords: Iterable[str], constructor: Callable[..., Any]) -> None:
    """A misspelt keyword may stand for one of the constructor's own arguments as well as for a setting."""
    known = {*inspect.signature(constructor).parameters, *OptimSettings.model_fields} - {"settings"}
    if odd := set(keywords) - known - _UNSUPPORTED:
        raise unknown("setting", min(odd), known)


def _as_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """What torch's `betas`, `eps` and `momentum` stand for."""
    settings = {} if options.get("momentum") is None else {"momentum": options["momentum"]}
    if (betas := options.get("betas")) is not None:
        if not isinstance(betas, Sequence) or len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas!r}.")
        if settings.get("momentum", betas[0]) != betas[0]:
            raise ValueError(f"betas={betas!r} contradicts momentum={settings['momentum']!r}. Give one of them.")
        settings |= {"momentum": float(betas[0]), "adam_beta_two": float(betas[1])}
    if (eps := options.get("eps")) is not None:
        if not 0 < eps < math.inf:
            raise ValueError(f"eps must be positive and finite, not {eps!r}.")
        settings |= {"adam_eps": float(eps), "scale_free": False}
    return settings


def _given_settings(keywords: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The settings that the constructor's keywords stand for, with the options that all its groups share."""
    _refuse_unsupported(keywords)
    given = {key: value for key, value in keywords.items() if value is not None and key not in _UNSUPPORTED}
    for key in SHARED:
        if all(group.get(key) is not None for group in groups):
            given[key] = groups[0][key]
    if callable(given.get("rule")) and (own := sorted(given.keys() & {*SHARED})):
        raise ValueError(f"A torch optimiser as the rule has its own {own[0]}. Bind it with functools.partial.")
    translated = _as_settings(given)
    for key in translated.keys() & given.keys():
        if translated[key] != given[key]:
            raise ValueError(f"The setting {key}={given[key]!r} contradicts betas= or eps=. Give one of them.")
    if isinstance(given.get("lr"), torch.Tensor):
        given["lr"] = given["lr"].item()
    return {key: value for key, value in given.items() if key not in SHARED} | translated


def check_group(group: Mapping[str, Any], settings: OptimSettings) -> None:
    _refuse_unsupported(group, _UNSUPPORTED_IN_GROUPS)
    for key in ("lr", "weight_decay"):
        if group.get(key) is not None and not 0 <= group[key] < math.inf:
            raise ValueError(f"A group's {key} must be finite and not negative, not {group[key]!r}.")
    for key in sorted(group.keys() & {*SHARED, *OptimSettings.model_fields} - {"lr", "weight_decay"}):
        wanted = _as_settings({key: group[key]}) if key in SHARED else {key: group[key]}
        if any(getattr(settings, name) != value for name, value in wanted.items()):
            raise ValueError(
                f"A group cannot have {key}={group[key]!r} of its own, since LHOpt has one value for all groups. "
                "Pass it to LHOpt as a keyword."
            )


def as_budget(steps: Any) -> int | None:
    if steps is not None and (not isinstance(steps, int | np.integer) or steps < 1):
        hint = " Pass a rate as lr=." if isinstance(steps, float) and 0 < steps < 1 else ""
        raise ValueError(f"total_steps must be a whole number of at least 1, or None, not {steps!r}.{hint}")
    return None if steps is None else int(steps)


def agent_and_settings(
    policy: Any, keywords: Mapping[str, Any], groups: Sequence[Mapping[str, Any]], tensors: int
) -> tuple[Agent | None, OptimSettings]:
    given = _given_settings(keywords, groups)
    has_rates = "lr" in given or callable(given.get("rule")) or all(g.get("lr") is not None for g in groups)
    if isinstance(policy, str) and policy == "default" and "rule" in given:
        policy = OptimSettings.parse(rule=given["rule"]).rule_name
        if policy not in SHIPPED_RULES or not isinstance(given["rule"], str):
            raise ValueError(
                f"No policy is shipped for the rule {policy!r}, only for {list(SHIPPED_RULES)}. "
                "Pass one from `lhopt train` as policy=, or policy=None and a rate."
            )
    agent = None if policy is None else load_agent(policy, **given)
    merged = dict(run_settings(agent, given) if agent else given)
    if agent is None and has_rates:
        # Nothing moves these rates, so there is nothing to hold back, and raising them would overrule the user.
        merged.setdefault("protect_pretrained", False)
    settings = OptimSettings.parse(**merged)
    settings.for_tensors(tensors)
    return agent, settings
