"""The registered environments. A version keeps its spaces, so what makes them is written out here."""

from typing import Any

import gymnasium

from lhopt_env.env.scores import SCORED
from lhopt_env.names import unknown
from lhopt_env.policy.card import CARD

_V0_FAMILIES = (
    *("classification", "regression", "autoencoder", "convolution", "recurrent", "transformer", "quadratic"),
    "fine-tuning",
)
_V1_FAMILIES = (
    *(*_V0_FAMILIES, "images", "residual", "code", "repetition", "adaptation"),
    *("field", "factors", "bag", "linear", "unscaled", "few-labels", "augmented", "short", "rescaled"),
)
V0: dict[str, Any] = CARD | {
    "task": tuple(f"family-{name}" for name in _V0_FAMILIES),
    "action_type": "discrete",
    "autoreset_mode": "SameStep",
}
V1 = V0 | {
    "task": tuple(f"family-{name}" for name in _V1_FAMILIES),
    "rule": "shampoo",
    "actions": ("lr", "lr-embedding", "lr-head", "lr-vector", "momentum", "weight-decay", "gradient-accumulation"),
    "observers": (
        *("log-update-size", "log-weight-growth", "log-noise-scale", "log-momentum-gradient-ratio"),
        *("cosine-gradient-momentum", "cosine-gradient-update", "cosine-gradient-weights"),
        *("cosine-consecutive-gradients", "progress", "log-steps", "log-matrices", "log-update-cost"),
        *("log-structure", "gradient-trend", "gradient-fall", "gradient-drop", "gradient-spread"),
        *("log-passes", "log-planned-passes", "log-weights-per-example", "hyperparameters"),
    ),
    "fallback_roles": True,
    "relative_lr": 0.05,
    "relative_decay": 0.003,
    "protect_pretrained": True,
    "autoreset_mode": "NextStep",
}
# The latest version has the defaults of the settings themselves.
VERSIONS: dict[str, dict[str, Any]] = {"LHOpt-v0": V0, "LHOpt-v1": V1, "LHOpt-v2": {}, "LHOptMini-v0": SCORED}


def settings_of(name: str) -> dict[str, Any]:
    if (short := str(name).removeprefix("lhopt_env:")) not in VERSIONS:
        raise unknown("environment id", name, VERSIONS)
    return VERSIONS[short]


def register() -> None:
    for name, settings in VERSIONS.items():
        single, vector = "lhopt_env.environment:LHOptEnv", "lhopt_env.vector:LHOptVectorEnv"
        gymnasium.register(name, single, vector_entry_point=vector, kwargs=settings)
