"""The design card's settings, where they differ from the defaults.

They are those of `LHOpt-v0`, and of an agent of the user's own that names no others.
"""

from lhopt_env.observers.trackers import CARD_TRACKERS
from lhopt_env.policy.settings import ROLES

CARD = {
    "rule": "adamw",
    "actions": ("lr", "momentum", "gradient-accumulation"),
    "observers": CARD_TRACKERS,
    "scopes": ROLES,
    "tensor_observers": (),
    "tensor_actions": (),
    "largest_tensor_move": 1.5,
    "clock": "quadratic",
    "warmup": 0.02,
    "relative_lr": 0.01,
    "relative_to": "model",
    "relative_decay": 1e-3,
    "protect_pretrained": False,
}
