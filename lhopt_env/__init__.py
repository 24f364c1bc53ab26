"""Steer PyTorch training with an agent: Gymnasium environments, and the optimiser `LHOpt`."""

from pathlib import Path

# In a checkout, `observers`, `agents` and `benchmarks` lie beside this folder. An installed package holds them.
if not Path(__path__[0], "observers").is_dir():
    __path__.append(str(Path(__path__[0]).parent))

from lhopt_env.attach.guard import Guard
from lhopt_env.attach.lhopt import LHOpt
from lhopt_env.attach.monitor import Monitor
from lhopt_env.env import versions
from lhopt_env.env.rewards import Outcome
from lhopt_env.observers.trackers import Snapshot, Tracker
from lhopt_env.optim.invalid.guard import InvalidGradientError
from lhopt_env.policy.actions import Hyperparameter
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.network import Policy
from lhopt_env.tasks.family import Family
from lhopt_env.tasks.task import Task

__all__ = [
    "Agent",
    "Family",
    "Guard",
    "Hyperparameter",
    "InvalidGradientError",
    "LHOpt",
    "Monitor",
    "Outcome",
    "Policy",
    "Snapshot",
    "Task",
    "Tracker",
]

versions.register()
