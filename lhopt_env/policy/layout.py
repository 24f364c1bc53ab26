"""Where each entry stands in the flat observation and action of an agent."""

import numpy as np

from lhopt_env.policy.actions import parse_action
from lhopt_env.policy.own import name_of
from lhopt_env.policy.settings import PolicySettings, observation_layout


class Layout:
    """The run's own entries come first. With per-tensor settings a row for each tensor follows.

    A row of the observation is `[present, *tensor_observers]`, and one of the action is `tensor_actions`.
    """

    def __init__(self, settings: PolicySettings) -> None:
        observation = observation_layout(settings.model_copy(update={"tensors": None}))
        self.observers = list(observation.names)
        self.actions = [name_of(action) for action in settings.actions]
        self.factors = [np.array(parse_action(action).log_factors) for action in settings.actions]
        self.tensor_observers = list(observation.row_names[1:])
        self.tensor_actions = list(settings.tensor_actions)
        self.tensor_factors = [np.array(parse_action(f"{each}-tensor-0").log_factors) for each in self.tensor_actions]
        self.row_width = 1 + len(self.tensor_observers) if self.tensor_observers or self.tensor_actions else 0
        self.tensors = (settings.tensors or 0) if self.row_width else 0
        """The rows in an environment. In `LHOpt` there are as many as the model has tensors."""

    def rows(self, entries: int) -> int:
        """The number of rows in an observation of this length."""
        extra = entries - len(self.observers)
        rows = extra // self.row_width if self.row_width else 0
        if extra < 0 or extra != rows * self.row_width:
            more = f" and {self.row_width} for each tensor" if self.row_width else ""
            raise ValueError(
                f"This policy reads {len(self.observers)} observations{more}, and was given {entries}. "
                "Make its environment with policy.make_env(...)."
            )
        return rows

    def observation_names(self, rows: int) -> list[str]:
        row = ("present", *self.tensor_observers)
        return self.observers + [f"tensor-{index}/{name}" for index in range(rows) for name in row]

    def action_names(self, rows: int) -> list[str]:
        return self.actions + [f"{name}-tensor-{index}" for index in range(rows) for name in self.tensor_actions]

    def log_factors(self, rows: int) -> list[np.ndarray]:
        """The discrete moves of each entry of the action."""
        return self.factors + rows * self.tensor_factors

    def largest(self, rows: int) -> np.ndarray:
        """`[actions]`: the move that a continuous action of 1 stands for."""
        return np.array([factors[-1] for factors in self.log_factors(rows)])

    def split(self, observation: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What a shared network reads, where `inputs` counts the run's entries and then the tensor observers.

        Returns `[..., inputs]` with the mean over the tensors, `[..., rows, inputs]` with each tensor's own values,
        and `[..., rows, 1]`, which is 1 where a row holds a tensor.
        """
        *batch, entries = observation.shape
        rows, (run, rest) = self.rows(entries), np.split(observation, [len(self.observers)], -1)
        present, values = np.split(rest.reshape(*batch, rows, self.row_width or 1), [1], -1)
        mean = (present * values).sum(-2) / np.maximum(present.sum(-2), 1)
        repeated = np.broadcast_to(run[..., None, :], (*batch, rows, run.shape[-1]))
        return np.concatenate([run, mean], -1), np.concatenate([repeated, values], -1), present
