"""What `LHOpt` saves, and what a saved state gives it. All but its tensors is one JSON text."""

import dataclasses
import json
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn

from lhopt_env.attach.groups import Group, flattened, params_of, with_options
from lhopt_env.attach.migration import (
    clipping_to_resume,
    completed,
    continue_unclipped,
    from_format_1,
    from_format_2,
    from_format_3,
    from_format_4,
    from_format_5,
    from_format_6,
    hand_over,
    rule_state_of_format_2,
)
from lhopt_env.attach.parcels import from_parcel, to_parcel
from lhopt_env.attach.saved_tensors import export_tensors, import_tensors, whole_tensors
from lhopt_env.optim.control.clock import Clock
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.heuristics.cancelled import CancelledBiases
from lhopt_env.optim.heuristics.choice import heuristics_for
from lhopt_env.optim.master_weights import MasterWeights
from lhopt_env.optim.params import Param
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.optim.torch_updater import TorchUpdater
from lhopt_env.policy.settings import RULE_NAMES

FORMAT = 7
# A state must agree with the optimiser on these.
_FIXED = ("rule", "actions", "tensor_actions")
# These stay the optimiser's own: they belong to its agent, or to this process. A state brings all other settings along.
_KEPT = (
    *("observers", "tensor_observers", "tensors", "scopes", "fallback_roles", "skip_statistics"),
    *("debug", "max_consecutive_invalid"),
)


def make_core(
    params: Sequence[Param], budget: int | None, settings: OptimSettings, model: nn.Module | None
) -> InnerOptimizer:
    heuristics = heuristics_for(params, 1, settings)
    if model is not None and "lr" in settings.tensor_actions:
        heuristics.append(CancelledBiases(params, model))
    return InnerOptimizer(params, 1, budget, settings, model, heuristics)


def pack(
    state_dict: dict[str, Any],
    core: InnerOptimizer,
    parameters: Sequence[Tensor],
    groups: Sequence[Group],
    tensors: dict[str, Any],
    room: int,
    **more: Any,
) -> None:
    """Completes torch's `state_dict`."""
    keys, place = flattened(state_dict["param_groups"]), {each: index for index, each in enumerate(flattened(groups))}
    tensors = tensors | {"aside": {}}
    for index, (parameter, param) in enumerate(zip(parameters, core.params, strict=True)):
        entries, others = export_tensors(core, index, parameter.requires_grad and not more["started"])
        sparse = {name: entry for name, entry in entries.items() if isinstance(entry, Tensor) and entry.is_sparse}
        may_be_frozen = not (parameter.requires_grad and (param.trainable or param.shard))
        if aside := (whole_tensors(entries) if may_be_frozen and param.state else sparse) | whole_tensors(others):
            tensors["aside"][index] = aside
        entries |= dict.fromkeys(sparse, 0)
        state_dict["state"][keys[place[parameter]]] = entries if parameter.requires_grad or more["started"] else {}
    run = {
        "order": [place[parameter] for parameter in parameters],
        "settings": core.given_settings.by_name(),
        "roles": [param.role for param in core.params],
        "matrices": [param.matrices for param in core.params],
        "whitened": [param.whitened for param in core.params],
        "trainable": [param.trainable for param in core.params],
        "core": {name: state.save() for name, state in core.states.items()},
        "dropout": core.hyper.dropouts.starts.tolist(),
    }
    # Frameworks carry only "state" and "param_groups".
    group = state_dict["param_groups"][0]
    group["lhopt"] = {"format": FORMAT, "total_steps": core.clock.budget, "run": to_parcel(run | more, tensors, room)}
    if isinstance(core.updater, TorchUpdater):
        group[_rule_key(core)] = to_parcel({}, core.updater.state_dict(), room)


def _rule_key(core: InnerOptimizer) -> str:
    """A torch optimiser that serves as the rule knows only this rank's shards."""
    sharded = any(param.shard for param in core.params)
    return f"lhopt_rule_{dist.get_rank()}_of_{dist.get_world_size()}" if sharded else "lhopt_rule"


def unpack(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The run, in today's format."""
    saved = state_dict["param_groups"][0].get("lhopt")
    if saved is None:
        raise ValueError(
            "This state was not saved by LHOpt, or was flattened (flatten_optimizer_state_dict), so it holds no "
            "clock and no decisions to resume from."
        )
    if saved["format"] not in range(1, FORMAT + 1):
        raise ValueError(f"The state has format {saved['format']}, and this release reads formats up to {FORMAT}.")
    run, tensors = from_parcel(saved["run"]) if saved["format"] > 2 else (json.loads(saved["run"]), None)
    run |= {"format": saved["format"], "total_steps": saved["total_steps"], "tensors": tensors}
    run = from_format_1(run, saved) if saved["format"] == 1 else run
    run = from_format_2(run) if saved["format"] <= 2 else run
    run = from_format_3(run) if saved["format"] <= 3 else run
    run = from_format_4(run) if saved["format"] <= 4 else run
    run = from_format_5(run) if saved["format"] <= 5 else run
    return from_format_6(run) if saved["format"] <= 6 else run


def _settings_to_resume(run: dict[str, Any], own: OptimSettings) -> OptimSettings:
    """As in torch, a loaded state overrules the constructor's hyperparameters."""
    saved, named = run["settings"], own.by_name()
    for key in _FIXED:
        if saved[key] != named[key]:
            raise ValueError(f"The state was saved with {key}={saved[key]!r}, but this LHOpt has {named[key]!r}.")
    if run["format"] <= 2:
        saved = {"accumulation": own.accumulation or 1} | saved | clipping_to_resume(saved, own)
    return OptimSettings.parse(**own.model_dump() | {k: v for k, v in saved.items() if k not in (*_FIXED, *_KEPT)})


def _restore(core: InnerOptimizer, run: dict[str, Any], new_clock: bool) -> None:
    """Into a new core, which is of no use if this fails."""
    for name, state in core.states.items():
        # Another agent may have other trackers and heuristics.
        optional = name in ("repeats", "summaries", "pretrained_tables")
        if name in run["core"] and not (name == "summaries" and not core.statistics.summaries.kinds):
            state.load(run["core"][name])
        elif vars(state) and not optional:
            raise ValueError(f"The saved state lacks the entry {name!r}.")
    core.hyper.dropouts.restart_from(np.array(run["dropout"]))
    core.hyper.rows.admit(np.zeros_like(core.updater.state.count))
    if new_clock:
        core.clock.open_window_here()
    core.clock.refresh()
    if not (new_clock or core.clock.is_consistent()):
        raise ValueError(
            f"The state was saved with another clock than that of decisions={core.settings.decisions} and "
            f"update_cost={core.settings.update_cost}. Pass the values that the run had."
        )


def resumed_core(
    state_dict: dict[str, Any],
    run: dict[str, Any],
    own: InnerOptimizer,
    parameters: Sequence[Tensor],
    groups: Sequence[Group],
    model: nn.Module | None,
) -> tuple[InnerOptimizer, list[Tensor]]:
    """A new core in the saved state, and its parameters. The optimiser's `own` core is left as it is."""
    saved_groups = state_dict["param_groups"]
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ValueError(
            f"The state has parameter groups of sizes {saved_sizes}, but this LHOpt has {sizes}. "
            "Groups that the run added on its way must be added again before loading."
        )
    order, given = run["order"] or range(sum(sizes)), own.given_settings
    # A framework may have put the groups back without add_param_group.
    known = params_of(groups, model) | dict(zip(parameters, own.params, strict=True))
    parameters, keys = ([each[index] for index in order] for each in (flattened(groups), flattened(saved_groups)))
    group_of = {key: group for group in saved_groups for key in group["params"]}
    stored = zip(parameters, run["roles"], run["matrices"], run["trainable"] or [None] * len(keys), strict=True)
    params = [
        dataclasses.replace(known[each], role=role, matrices=count, state={}, trainable=_either(was, known[each]))
        for each, role, count, was in stored
    ]
    if handed_over := run["format"] <= 3 and _has_default_actions(given):
        # The agent that was the default, or none, makes way for today's. The rule's state cannot change its kind.
        run, rule = hand_over(run, given, params), run["settings"]["rule"]
        given = given.model_copy(update={"rule": rule}) if rule in RULE_NAMES and isinstance(given.rule, str) else given
    settings = _settings_to_resume(run, given)
    params = [with_options(param, group_of[key], settings) for param, key in zip(params, keys, strict=True)]
    entries = [state_dict["state"].get(key, {}) | run["tensors"]["aside"].get(i, {}) for i, key in enumerate(keys)]
    if run["format"] <= 5:
        run, entries = completed(run, entries)
    for param, whitened in zip(params, run["whitened"], strict=True):
        param.whitened = whitened
    MasterWeights(parameters, params)
    core = make_core(params, run["total_steps"], settings, model)
    _restore(core, run, handed_over or run.get("new_clock", False))
    if run["started"]:
        for index, own_entries in enumerate(entries):
            import_tensors(core, index, own_entries)
        if isinstance(core.updater, TorchUpdater):
            core.updater.load_state_dict(_rule_state(core, run, saved_groups[0], entries))
        if run["format"] <= 2:
            continue_unclipped(core, run["settings"])
    return core, parameters


def _has_default_actions(settings: OptimSettings) -> bool:
    return all(getattr(settings, key) == OptimSettings.model_fields[key].default for key in _FIXED[1:])


def _either(saved: bool | None, known: Param) -> bool:
    return known.trainable if saved is None else saved


def _rule_state(core: InnerOptimizer, run: dict[str, Any], group: Group, entries: Sequence[Any]) -> dict[str, Any]:
    if run["format"] <= 2:
        return rule_state_of_format_2(entries)
    if (key := _rule_key(core)) not in group:
        raise ValueError(f"The state lacks {key!r}. With a torch optimiser as its rule, a run needs the same layout.")
    return from_parcel(group[key])[1]


def budget_to_resume(run: dict[str, Any], planned: int | None, own: int | None, clock: Clock) -> int | None:
    """The state's budget, unless the optimiser was made with a larger one than the saved one was."""
    saved, position = run["total_steps"], clock.position[0]
    if run["first_total_steps"] in (planned, own) or (own is None and not clock.finished[0]):
        return saved
    if own is None:
        warnings.warn(f"The saved run has spent its total_steps={saved}, and goes on open-ended.", stacklevel=2)
    elif own < (saved or position):
        raise ValueError(
            f"The state was saved with total_steps={saved} at step {position:.0f}, but this LHOpt has only {own}. "
            "To shorten the run, load the state first and then set total_steps."
        )
    return own
