"""What `LHOpt` saves, and what a saved state gives it. All but the parameters' tensors is one JSON text."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from lhopt_env.attach.groups import Group, flattened, params_of, with_options
from lhopt_env.attach.migration import from_format_1
from lhopt_env.attach.saved_tensors import export_tensors, import_tensors
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.heuristics.choice import heuristics_for
from lhopt_env.optim.master_weights import MasterWeights
from lhopt_env.optim.params import Param
from lhopt_env.optim.settings import OptimSettings

FORMAT = 2
# A state must agree with the optimiser on these.
_FIXED = ("rule", "actions", "tensor_actions")
# These stay the optimiser's own: they belong to its agent, or to this process. A state brings all other settings along.
_KEPT = (
    *("observers", "tensor_observers", "tensors", "scopes", "stand_ins", "skip_statistics"),
    *("debug", "max_consecutive_invalid"),
)


def make_core(
    params: Sequence[Param], budget: int | None, settings: OptimSettings, model: nn.Module | None
) -> InnerOptimizer:
    return InnerOptimizer(params, 1, budget, settings, model, heuristics_for(params, 1, settings))


def pack(
    state_dict: dict[str, Any], core: InnerOptimizer, parameters: Sequence[Tensor], groups: Sequence[Group], **more: Any
) -> None:
    """Completes torch's `state_dict`."""
    keys, place = flattened(state_dict["param_groups"]), {each: index for index, each in enumerate(flattened(groups))}
    for index, parameter in enumerate(parameters):
        to_be_filled = parameter.requires_grad and not more["started"]
        state_dict["state"][keys[place[parameter]]] = export_tensors(core, index, to_be_filled)
    run = {
        "order": [place[parameter] for parameter in parameters],
        "settings": core.given_settings.by_name(),
        "roles": [param.role for param in core.params],
        "matrices": [param.matrices for param in core.params],
        "core": {name: state.save() for name, state in core.states.items()},
        "dropout": core.hyper.dropouts.starts.tolist(),
    }
    # Frameworks carry only "state" and "param_groups". As one string, `run` is not taken apart by any of them.
    saved = {"format": FORMAT, "total_steps": core.clock.budget, "run": json.dumps(run | more)}
    state_dict["param_groups"][0]["lhopt"] = saved


def unpack(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The run, in today's format."""
    saved = state_dict["param_groups"][0].get("lhopt")
    if saved is None:
        raise ValueError(
            "This state was not saved by LHOpt, or was flattened (flatten_optimizer_state_dict), so it holds no "
            "clock and no decisions to resume from."
        )
    if saved["format"] not in (1, FORMAT):
        raise ValueError(f"The state has format {saved['format']}, and this release reads formats up to {FORMAT}.")
    run = json.loads(saved["run"]) | {"format": saved["format"], "total_steps": saved["total_steps"]}
    return from_format_1(run, saved) if saved["format"] == 1 else run


def _settings_to_resume(run: dict[str, Any], own: OptimSettings) -> OptimSettings:
    """As in torch, a loaded state overrules the constructor's hyperparameters."""
    saved, named = run["settings"], own.by_name()
    for key in _FIXED:
        if saved.get(key, named[key]) != named[key]:
            raise ValueError(f"The state was saved with {key}={saved[key]!r}, but this LHOpt has {named[key]!r}.")
    if "clipping" not in saved and own.clipping == "normalise":
        # Format 1 knew no normalising, so its moments are in the gradients' own unit.
        saved = saved | {"clipping": "relative"}
    return OptimSettings.parse(**own.model_dump() | {k: v for k, v in saved.items() if k not in (*_FIXED, *_KEPT)})


def _restore(core: InnerOptimizer, run: dict[str, Any]) -> None:
    """Into a new core, which is of no use if this fails."""
    for name, state in core.states.items():
        # Only trackers read these, and another agent may have others.
        optional = name in ("repeats", "summaries")
        if name in run["core"] and not (name == "summaries" and not core.statistics.summaries.kinds):
            state.load(run["core"][name])
        elif vars(state) and not optional:
            raise ValueError(f"The saved state lacks the entry {name!r}.")
    core.hyper.dropouts.restart_from(np.array(run["dropout"]))
    core.clock.refresh()
    if not core.clock.is_consistent():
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
    settings, order = _settings_to_resume(run, own.given_settings), run["order"] or range(sum(sizes))
    # A framework may have put the groups back without add_param_group.
    known = params_of(groups, model) | dict(zip(parameters, own.params, strict=True))
    parameters, keys = ([each[index] for index in order] for each in (flattened(groups), flattened(saved_groups)))
    group_of = {key: group for group in saved_groups for key in group["params"]}
    params = [
        with_options(dataclasses.replace(known[each], role=role, matrices=count, state={}), group_of[key], settings)
        for each, role, count, key in zip(parameters, run["roles"], run["matrices"], keys, strict=True)
    ]
    MasterWeights(parameters, params)
    core = make_core(params, run["total_steps"], settings, model)
    _restore(core, run)
    for index, key in enumerate(keys if run["started"] else ()):
        import_tensors(core, index, state_dict["state"].get(key, {}))
    if (budget := _budget_to_resume(run, own.clock.budget, core.clock.position[0])) != core.clock.budget:
        core.clock.change_budget(budget)
    return core, parameters


def _budget_to_resume(run: dict[str, Any], own: int | None, position: float) -> int | None:
    """The state's budget if the optimiser was made as the saved one was, and else the optimiser's larger one."""
    saved = run["total_steps"]
    if own == run["first_total_steps"]:
        return saved
    if own is not None and own < (saved or position):
        raise ValueError(
            f"The state was saved with total_steps={saved} at step {position:.0f}, but this LHOpt has only {own}. "
            "To shorten the run, load the state first and then set total_steps."
        )
    return own
