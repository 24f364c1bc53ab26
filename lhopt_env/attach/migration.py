"""Reads `LHOpt`'s state of format 1 as one of format 2."""

from typing import Any

import numpy as np

from lhopt_env.optim.rules.shampoo import REFRESH_STEPS

# Settings that came later, at the values that give the same steps as before.
_AS_THEY_WERE = {
    "quick_start": False,
    "refresh_steps": 10,
    "largest_vocabulary": 4096,
    "fade_below": 0,
    "heuristics": {},
}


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
        "restraint": {"rises": 0, "best_rates": zeros, "ceilings": zeros},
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
        | {"next_refresh": (refreshed + 1) * REFRESH_STEPS * (updater["count"] >= 4)},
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
        "settings": {"rule": identity["rule"], "actions": identity["actions"]} | _AS_THEY_WERE,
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
