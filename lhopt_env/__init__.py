"""Steer PyTorch training with an agent: the environment `LHOpt-v0`, and the optimiser `LHOpt`."""

import gymnasium

try:
    from observers.trackers import Snapshot, Tracker
except ModuleNotFoundError as error:
    if error.name not in ("observers", "observers.trackers"):
        raise
    import observers

    raise ImportError(
        f"Your own module 'observers' ({observers.__file__}) hides the package of that name that lhopt-env "
        "installs. Rename yours."
    ) from error

from lhopt_env.optim.guard import InvalidGradientError
from lhopt_env.optim.lhopt import LHOpt
from lhopt_env.policy import Policy
from lhopt_env.runs.rewards import Outcome
from lhopt_env.stock.guard import Guard
from lhopt_env.stock.monitor import Monitor
from lhopt_env.tasks.task import Task

__all__ = ["Guard", "InvalidGradientError", "LHOpt", "Monitor", "Outcome", "Policy", "Snapshot", "Task", "Tracker"]

gymnasium.register(
    "LHOpt-v0", entry_point="lhopt_env.environment:LHOptEnv", vector_entry_point="lhopt_env.vector:LHOptVectorEnv"
)
