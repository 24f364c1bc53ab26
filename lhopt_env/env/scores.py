"""The settings of `LHOptMini-v0`, and the stored references that turn a task's loss into a score."""

import json
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lhopt_env.env.settings import EnvSettings
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.policy.card import CARD
from lhopt_env.tasks.mini import MINI, MINI_TASKS
from lhopt_env.tasks.task import Task

REFERENCES = Path(__file__).parent / "stored" / "references.json"
SCORED: dict[str, Any] = CARD | {
    "task": MINI,
    "action_type": "discrete",
    "reward": "score",
    "decisions": 31,
    # Most of these models lack a role or two, whose zeros an agent would take for readings.
    "scopes": ("all",),
    # So that an agent can lower a high starting rate before it has wrecked the model.
    "warmup": 0.2,
    # A fixed setting is then really fixed, and cooling down is the agent's job.
    "decay": 0.0,
}
# What an agent sees, what it may move and when. A run at fixed values is the same whatever these are.
_OF_THE_AGENT = {
    *("observers", "scopes", "tensor_observers", "tensors", "fallback_roles", "variance_threshold"),
    *("summaries", "skip_statistics", "actions", "tensor_actions", "largest_tensor_move", "decisions", "clock"),
    "debug",
}


class Reference(NamedTuple):
    """The mean `gain` on a task."""

    neutral: float = 0.0
    best: float = 1.0
    """At the best fixed setting."""


@cache
def stored() -> dict[str, Any]:
    """By task, what `python -m lhopt_env.benchmarks.references` has measured."""
    return json.loads(REFERENCES.read_text(encoding="utf-8"))


def reference_of(name: str) -> Reference:
    return Reference(*(stored()[name][field] for field in Reference._fields))


def _what_is_trained(task: Task, settings: EnvSettings) -> dict[str, Any]:
    fields = {name: getattr(settings, name) for name in OptimSettings.model_fields if name not in _OF_THE_AGENT}
    return fields | {"clipping": settings.clipping_kind, "steps": task.steps, "fault_rate": task.fault_rate}


@cache
def _as_measured(name: str) -> dict[str, Any]:
    return _what_is_trained(*EnvSettings.parse(**SCORED).adapt(MINI_TASKS[name]()))


def reference_for(task: Task, settings: EnvSettings) -> Reference | None:
    """Of an adapted task. There is none unless its neutral run is the one that was measured."""
    changed = ["task"]
    if task.name in MINI_TASKS:
        measured = _as_measured(task.name)
        changed = [key for key, value in _what_is_trained(task, settings).items() if value != measured[key]]
    if not changed:
        return reference_of(task.name)
    if settings.reward == "score":
        warnings.warn(
            f"The references of the score do not hold for another {', '.join(changed)}. There is no info['score'], "
            "and the reward is 'log-loss'.",
            stacklevel=1,
        )
    return None
