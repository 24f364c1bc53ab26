"""Reads `LHOpt`'s states of formats 1 to 6 as ones of today's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lhopt_env.observers.statistics import ratio
from lhopt_env.observers.sums import Sums
from lhopt_env.observers.trends import SERIES
from lhopt_env.optim.control.clock import LONGEST_PACE
from lhopt_env.optim.control.hyperparameters import USUAL_CLIP
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.heuristics.repeats import MARKED_EXAMPLES
from lhopt_env.optim.outliers import OutlierState
from lhopt_env.optim.params import Param, membership
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.policy.actions import parse_action
from lhopt_env.policy.card import CARD
from lhopt_env.policy.migration import in_todays_terms

# A run that is handed over takes these from its new agent.
_OF_THE_AGENT = ("actions", "tensor_actions", "largest_tensor_move", "clock", "relative_to")


def from_format_1(run: dict[str, Any], identity: dict[str, Any]) -> dict[str, Any]:
    """That format held no settings but the rule and the actions, and took every stack of matrices for one."""
    old = {
        part: {k: np.array(v[0]) for k, v in book.items()} for part, book in run["core"].items() if part != "dropout"
    }
    counts, trends, hyper, updater, watcher = (old[part] for part in ("core", "trends", "hyper", "updater", "watcher"))
    steps, valid, losses, loss, norms, log_norm, log_norm_squared, updates, clipped = trends["window"]
    # The first states of this format predate some entries, whose features were then off.
    zeros, refreshed = np.zeros(len(run["roles"])), updater.get("refreshed", 0)

    def series(which: int, count: Any, total: Any, squares: Any, rise: Any) -> dict[str, Any]:
        earlier = {"windows": trends["seen"][which], "first": trends["first"][which], "last": trends["last"][which]}
        return {"count": count, "total": total, "squares": squares, "rise": rise} | earlier

    states: dict[str, Any] = {
        "clock": {name: counts[name] for name in ("steps", "updates", "window")}
        | {"window_steps": steps, "changed_at": 0, "changed_factor": 0},
        "average": {"count": 0, "added": 0},
        "invalid": {name: counts[name] for name in ("skipped", "in_a_row")}
        | {"in_window": steps - valid, "excused": counts["pardoned"]},
        "accumulator": {"pending": updater["pending"]},
        "clipper": {
            "log_norm": updater["log_norm"],
            "correction": updater["norm_weight"],
            "window_updates": updates,
            "window_clipped": clipped,
        },
        "updater": {name: updater[name] for name in ("count", "correction", "correction_two")}
        | {"next_refresh": (refreshed + 1) * 10 * (updater["count"] >= 4)},
        "hyperparameters": {
            "log_multipliers": hyper["log"],
            "lr": hyper["lr"],
            "weight_decay": hyper["decay"],
            "rates": hyper["rates"],
            "weight_decays": hyper["decays"],
            "log_missed": zeros,
        },
        "pairs": {name: watcher[name] for name in ("paired", "previous_norm")},
        "sampler": {name: watcher[name] for name in ("sums", "first_ww")},
        "summaries": {"values": watcher["summaries"], "samples": watcher["summarised"]},
        "loss": series(0, losses, loss, 0, 0),
        "validation": dict.fromkeys(series(0, 0, 0, 0, 0), 0),
        "log_norm": series(1, norms, log_norm, log_norm_squared, trends.get("rise", 0)),
        "pretrained": {
            "structure": counts["structure"],
            "ceilings": hyper.get("ceilings", zeros),
            "trained": hyper.get("trained", zeros),
            "log_boost": hyper.get("log_lift", zeros),
        },
        "dominant_damping": {"log_damping": hyper.get("log_damping", zeros)},
        "repeats": "repeats" in old
        and old["repeats"] | {"done": old["repeats"]["rate"] * old["repeats"]["watched"] >= 12},
    }
    return run | {
        "settings": {"rule": identity["rule"], "actions": identity["actions"]},
        "first_total_steps": identity["total_steps"],
        "order": None,
        "evaluation": {"record": {}, "statistics": {}, "best_buffers": {}},
        "matrices": [1] * len(zeros),
        "agent": None,
        "dropout": run["core"]["dropout"],
        "core": {
            part: {k: [np.asarray(v).tolist()] for k, v in state.items()} for part, state in states.items() if state
        },
    }


def from_format_2(run: dict[str, Any]) -> dict[str, Any]:
    """That format held the buffers as lists. A run that had gone back loses the lower rate that it then got."""
    core, old, zeros = run["core"], run["evaluation"], [[0] * len(run["roles"])]
    record = old["record"]
    losses = {key: record[key] for key in ("best", "best_step", "latest", "latest_step", "interval") if key in record}
    if record.get("latest") is not None and record["latest"] > record["best"]:
        losses["since_best"] = [record["latest"]]
    losses["ended"] = run["total_steps"] is not None and record.get("ended_at") == run["total_steps"]
    lists = {"best": old["best_buffers"], "statistics": old["statistics"]}
    # No precision is lost, and each is cast to its buffer's when it is used.
    tensors = {name: {key: torch.from_numpy(np.array(v)) for key, v in kept.items()} for name, kept in lists.items()}
    return run | {
        "core": core | {"average": core["average"] | {"restarted": zeros}, "outliers": OutlierState(1).save()},
        "evaluation": {"losses": losses, "validated": False},
        "tensors": tensors | {"edits": {}, "aside": {}, "displaced": {}, "extra_states": {}},
        "trainable": None,
        "unreduced": False,
    }


def from_format_3(run: dict[str, Any]) -> dict[str, Any]:
    """That format held a tensor's own multipliers among the run's. What a heuristic that has gone had taken off a
    rate or a decay is now taken off its start."""
    core, settings = run["core"], run["settings"]
    hyper = {name: np.array(values[0]) for name, values in core["hyperparameters"].items()}
    learning = np.array(run["trainable"] or [True] * len(hyper["rates"]))
    own, each = len(settings["actions"]), len(settings.get("tensor_actions", ()))
    logs, tensor_logs = hyper["log_multipliers"], np.zeros((len(learning), each))
    if each:
        rows = logs[own:].reshape(-1, each)[: learning.sum()]
        tensor_logs[np.flatnonzero(learning)[: len(rows)]] = rows
    sums = Sums(*np.array(core["sampler"]["sums"][0]).T)
    damping, relief = (
        np.exp(core[part][name][0]) if part in core else 1
        for part, name in (("dominant_damping", "log_damping"), ("weight_decay_relief", "log_excess"))
    )
    hyper |= {
        "log_multipliers": logs[:own],
        "tensor_logs": tensor_logs,
        "rms": np.sqrt(ratio(sums.ww, sums.size)),
        "rates": hyper["rates"] / damping,
        "weight_decays": hyper["weight_decays"] / relief,
    }
    zeros = np.zeros(len(learning))
    added = {
        "hyperparameters": hyper,
        "rows": {"place": zeros, "updates": zeros},
        "paths": {"marked": zeros, "samples": np.zeros(())},
    }
    states = {part: {name: [values.tolist()] for name, values in state.items()} for part, state in added.items()}
    if "repeats" in core:
        states["repeats"] = core["repeats"] | {"decided_rate": core["repeats"]["rate"]}
    as_they_were = {key: CARD[key] for key in ("clock", "relative_to", "largest_tensor_move")} | {"tensor_actions": []}
    return run | {"core": core | states, "settings": as_they_were | settings}


def from_format_4(run: dict[str, Any]) -> dict[str, Any]:
    """That format did not hold how large each tensor had been."""
    hyper = run["core"]["hyperparameters"]
    return run | {"core": run["core"] | {"hyperparameters": hyper | {"largest_rms": hyper["rms"]}}}


def from_format_5(run: dict[str, Any]) -> dict[str, Any]:
    """That format had settings that are constants now, and a long run warmed up and decided as a shorter one does."""
    core, settings = dict(run["core"]), run["settings"]
    updater, pretrained = dict(core["updater"]), dict(core["pretrained"])
    updater.pop("reached", None)
    pretrained["log_multiplier"] = pretrained.pop("log_boost")
    core |= {"updater": updater | {"history": [[0] * len(run["roles"])]}, "pretrained": pretrained}
    if repeats := core.get("repeats"):
        resized = {name: [np.resize(repeats[name], MARKED_EXAMPLES).tolist()] for name in ("marks", "visits")}
        core["repeats"] = repeats | resized
    if quick := settings.get("quick_start") and (run["total_steps"] or 0) > LONGEST_PACE:
        settings = settings | {"warmup": settings["warmup"] * LONGEST_PACE / run["total_steps"]}
    new_clock = quick and settings["clock"] == "quadratic"
    return run | {"core": core, "settings": in_todays_terms(settings), "new_clock": new_clock}


def from_format_6(run: dict[str, Any]) -> dict[str, Any]:
    """That format held each series of the trends apart."""
    core = dict(run["core"])
    series = [core.pop(name) for name in SERIES]
    return run | {"core": core | {"trends": {name: [[each[name][0] for each in series]] for name in series[0]}}}


def completed(run: dict[str, Any], entries: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Up to format 5, only a parameter's entries tell its rule, and Shampoo may not have kept a usual norm."""
    whitened, whole = list[bool | None](), []
    for own, matrices in zip(entries, run["matrices"], strict=True):
        has = {name for name, entry in own.items() if isinstance(entry, torch.Tensor)}
        whitened.append("left_gram" in has if "momentum" in has else None)
        whole.append({"usual_norm": torch.zeros(1, matrices, 1)} | own if whitened[-1] else own)
    return run | {"whitened": whitened}, whole


def hand_over(run: dict[str, Any], own: OptimSettings, params: Sequence[Param]) -> dict[str, Any]:
    """The run, for an agent with other actions. Each parameter goes on at the rate that it had."""
    hyper = {name: np.array(values[0]) for name, values in run["core"]["hyperparameters"].items()}
    logs = dict(zip(run["settings"]["actions"], hyper["log_multipliers"], strict=True))
    scoped = (action for action in map(parse_action, logs) if action.scope and action.prefix.name == "lr")
    rates = sum((logs[action.name] * membership(params, action.scope) for action in scoped), np.zeros(len(params)))
    hyper["log_multipliers"] = np.array([logs.get(action.name, 0) for action in own.run_actions])
    hyper["tensor_logs"] = np.outer(rates, np.array(own.tensor_actions) == "lr")
    agents = own.by_name().items()
    return run | {
        "core": run["core"] | {"hyperparameters": {name: [values.tolist()] for name, values in hyper.items()}},
        "settings": run["settings"] | {key: value for key, value in agents if key in _OF_THE_AGENT},
    }


def rule_state_of_format_2(entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A torch optimiser's state stood among each parameter's entries."""
    states = [{k.removeprefix("rule."): v for k, v in each.items() if k.startswith("rule.")} for each in entries]
    return {"state": dict(enumerate(states)), "groups": {}}


def clipping_to_resume(saved: dict[str, Any], own: OptimSettings) -> dict[str, Any]:
    """Both formats clipped unasked. Such a run goes on unclipped, unless the optimiser or its policy names a kind."""
    # Format 1 knew no normalising, so its moments are in the gradients' own unit.
    kind = saved.get("clipping", "relative" if own.clipping == "normalise" else own.clipping_kind)
    unasked = kind in ("relative", "normalise") and saved.get("grad_norm_clip", USUAL_CLIP) == USUAL_CLIP
    if unasked and own.clipping_kind == "outliers":
        return {"clipping": own.clipping, "grad_norm_clip": None}
    return {"clipping": kind}


def continue_unclipped(core: InnerOptimizer, saved: dict[str, Any]) -> None:
    """Takes the clipper's running norm for the typical one, and gives the rule's moments the unit that it now has."""
    clipper = core.clipper
    if core.settings.clipping_kind != "outliers" or not clipper.state.correction[0]:
        return
    norm, state = clipper.running_norm, clipper.outliers.state
    state.count[:] = core.clock.state.updates
    state.recent[:] = state.peak[:] = state.highest[:] = norm
    state.unit[:], state.mean_square[:] = (norm, 1) if clipper.rescales else (0, norm**2)
    factor = (norm[0] if saved.get("clipping") == "normalise" else 1) / clipper.unit[0]
    powers = {"momentum": 1, "usual_norm": 1, "variance": 2, "left_gram": 2, "right_gram": 2}
    for param in core.params:
        for name in powers.keys() & param.state.keys():
            param.state[name] *= factor ** powers[name]
