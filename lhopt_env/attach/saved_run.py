"""All of `LHOpt`'s state but its tensors, as one JSON text."""

import json
from typing import Any

import numpy as np

from lhopt_env.attach.migration import from_format_1
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.settings import OptimSettings

FORMAT = 2
# A state must agree with the optimiser on these.
_FIXED = ("rule", "actions", "tensor_actions")
# These stay the optimiser's own: they belong to its agent, or to this process. A state brings all other settings along.
_KEPT = (
    *("observers", "tensor_observers", "tensors", "scopes", "stand_ins", "skip_statistics"),
    *("debug", "max_consecutive_invalid"),
)


def pack(core: InnerOptimizer, **more: Any) -> dict[str, Any]:
    run = {
        "settings": core.given_settings.by_name(),
        "roles": [param.role for param in core.params],
        "matrices": [param.matrices for param in core.params],
        "core": {name: state.save() for name, state in core.states.items()},
        "dropout": core.hyper.dropouts.starts.tolist(),
    }
    # Frameworks carry only "state" and "param_groups". As one string, `run` is not taken apart by any of them.
    return {"format": FORMAT, "total_steps": core.clock.budget, "run": json.dumps(run | more)}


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


def settings_to_resume(run: dict[str, Any], own: OptimSettings) -> OptimSettings:
    """As in torch, a loaded state overrules the constructor's hyperparameters."""
    saved, named = run["settings"], own.by_name()
    for key in _FIXED:
        if saved.get(key, named[key]) != named[key]:
            raise ValueError(f"The state was saved with {key}={saved[key]!r}, but this LHOpt has {named[key]!r}.")
    return OptimSettings.parse(**own.model_dump() | {k: v for k, v in saved.items() if k not in (*_FIXED, *_KEPT)})


def restore(core: InnerOptimizer, run: dict[str, Any]) -> None:
    """Into a new core, which is of no use if this fails."""
    for name, state in core.states.items():
        # Only trackers read these, and another agent may have others.
        optional = name in ("repeats", "summaries")
        if name in run["core"] and not (name == "summaries" and not core.statistics.summaries.kinds):
            state.load(run["core"][name])
        elif vars(state) and not optional:
            raise ValueError(f"The saved state lacks the entry {name!r}.")
    core.hyper.dropouts.restart_from(np.array(run["dropout"]))
    if not core.clock.is_consistent():
        raise ValueError(
            f"The state was saved with another clock than that of decisions={core.settings.decisions} and "
            f"update_cost={core.settings.update_cost}. Pass the values that the run had."
        )
