"""One training run of a benchmark, and what it leaves behind."""

import json
from dataclasses import dataclass, field
from typing import Any

TUNING_SEEDS = (0, 1)
SCORING_SEEDS = (2, 3, 4)
FRESH_SEEDS = (5, 6, 7)


@dataclass(frozen=True)
class Run:
    """Everything that decides a run's outcome, apart from what the task is.

    Attributes:
        task: A name that `find_task` knows.
        kind: A peer's optimiser, "lhopt" or "agent".
        settings: JSON values.
        budget: A multiple of the task's steps.
        keywords: For `LHOpt`, the agent among them, pickled with any code of the user's. `settings` must identify
            them, since they are no part of the key.
        device: Where it runs. Its kind is part of the key, since devices round and draw random numbers differently.
    """

    task: str
    kind: str
    settings: dict[str, Any]
    seed: int = 0
    budget: float = 1.0
    keywords: bytes = field(default=b"", repr=False)
    device: str = "cpu"

    @property
    def key(self) -> str:
        settings = " ".join(f"{name}={json.dumps(value)}" for name, value in sorted(self.settings.items()))
        key, kind = f"{self.kind} {settings} budget={self.budget:g} seed={self.seed}", self.device.partition(":")[0]
        return key if kind == "cpu" else f"{key} device={kind}"


@dataclass(frozen=True)
class Outcome:
    """The result of a run.

    Attributes:
        loss: The final validation loss, or `None` if the run diverged.
        curve: `[progress, mean training loss]` pairs.
        decisions: For a steered run, the `progress` and `hyperparameters` at each decision.
    """

    loss: float | None
    curve: list[list[float]] = field(default_factory=list)
    decisions: list[dict[str, Any]] = field(default_factory=list)
