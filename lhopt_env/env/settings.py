"""The settings of the environment and of the population."""

import dataclasses
from typing import Any, Literal, Self

from gymnasium.vector import AutoresetMode
from pydantic import Field, field_validator, model_validator

from lhopt_env.devices import usable
from lhopt_env.env.rewards import REWARDS
from lhopt_env.names import unknown
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.tasks.mini import MINI, SPLITS
from lhopt_env.tasks.task import Task

_AUTORESET_MODES = (AutoresetMode.NEXT_STEP.value, AutoresetMode.SAME_STEP.value)


class EnvSettings(OptimSettings):
    task: Any = None
    """A `Task`, the name of a task or family, a `Family`, "file.py:name", a list of these, or a dict from these to
    weights. By default family-varied. "mini" stands for the tasks of `split`."""
    split: str | None = None
    """The part of the tasks "mini" to draw from: "train", which is the default, or "test"."""
    action_type: Literal["discrete", "continuous"] = "continuous"
    """A `MultiDiscrete` of factors, or a `Box` of log-factors in which 1 is the largest move."""
    reward: Any = "log-loss"
    """"log-loss", "terminal", "score", or a function from an `Outcome` to a float."""
    fault_rate: float | None = Field(None, ge=0, le=1)
    """The share of batches to poison with NaN, in place of the task's own."""
    steps: int | None = Field(None, ge=1)
    """The budget, in place of the task's own."""
    device: str = "cpu"
    """Where the inner job runs."""
    compile: bool = True
    """Speed a stack up with the machine's C compiler, where there is one, or with CUDA graphs."""
    autoreset_mode: str = AutoresetMode.NEXT_STEP.value
    """When Gymnasium's population resets a member: in the step after its episode ends, or in the same one."""

    @model_validator(mode="after")
    def _split(self) -> Self:
        if self.split is not None and self.split not in SPLITS:
            raise ValueError(f"Unknown split {self.split!r}. Choose from: {', '.join(SPLITS)}.")
        if self.split is not None and self.task != MINI:
            raise ValueError(f"Only the tasks of LHOptMini-v0, task={MINI!r}, have a split. Leave out split or task.")
        return self

    @field_validator("autoreset_mode", mode="before")
    @classmethod
    def _autoreset_mode(cls, mode: Any) -> str:
        if (name := getattr(mode, "value", mode)) not in _AUTORESET_MODES:
            raise unknown("autoreset mode for a population", name, _AUTORESET_MODES)
        return name

    @field_validator("reward")
    @classmethod
    def _reward(cls, reward: Any) -> Any:
        if not callable(reward) and reward not in REWARDS:
            raise unknown("reward", reward, REWARDS)
        return reward

    @field_validator("device", mode="before")
    @classmethod
    def _device(cls, device: Any) -> str:
        return usable(device)

    @property
    def tasks(self) -> Any:
        """`task`, with a split written out."""
        return SPLITS[self.split or "train"] if self.task == MINI else self.task

    def adapt(self, task: Task) -> tuple[Task, Self]:
        """The task and the settings, each with what the other has to say."""
        task = dataclasses.replace(task, **self.model_dump(include={"fault_rate", "steps"}, exclude_none=True))
        return task, self.model_copy(update={"lr": self.lr or task.lr})


class PopulationSettings(EnvSettings):
    cohort_size: int | None = Field(None, ge=1)
    """Members per stack. By default up to 64 of one task, up to 32 where tasks are drawn, and 1 on a test split."""
    shared: bool | None = None
    """Give a cohort's members the same weights and batches, so that they differ by their actions alone. By default
    only `CohortRanks` does."""
    max_episode_steps: int | None = Field(None, ge=1)
    """Decisions after which an episode is truncated, as by Gymnasium's `TimeLimit`."""
    stack: bool = True
    """Set to False for a loss whose Python code must run at every step."""
