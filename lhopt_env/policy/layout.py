"""Where each entry stands in the flat observation and action of an agent."""

from typing import Any

import numpy as np

from lhopt_env.policy.layers import library_of
from lhopt_env.policy.own import name_of
from lhopt_env.policy.settings import PolicySettings, observation_layout

# An action that has little to gain while this tracker reads little. PPO would learn only noise from it there.
# The keys are the values of `Design.gated`.
GATES: dict[bool | str, dict[str, str]] = {
    False: {},
    True: {"gradient-accumulation": "log-update-cost", "weight-decay": "log-planned-passes"},
    "softly": {"gradient-accumulation": "log-update-cost", "weight-decay": "log-weights-per-example"},
}


class Layout:
    """The run's own entries come first. With per-tensor settings a row for each tensor follows.

    A row of the observation is `[present, *tensor_observers]`, and one of the action is `tensor_actions`.
    """

    def __init__(self, settings: PolicySettings) -> None:
        self._observation = observation = observation_layout(settings)
        self.observers = observation.names(0)
        self.actions = [name_of(action) for action in settings.actions]
        self.factors = [np.array(action.log_factors) for action in settings.run_actions]
        self.tensor_observers = list(observation.row_names[1:])
        self.tensor_actions = list(settings.tensor_actions)
        self.tensor_factors = [np.array(action.log_factors) for action in settings.row_actions]
        self.row_width = 1 + len(self.tensor_observers) if settings.per_tensor else 0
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
        return self._observation.names(rows)

    def limits(self, rows: int) -> np.ndarray:
        """The largest size of each entry of the observation."""
        return self._observation.limits(rows)

    def action_names(self, rows: int) -> list[str]:
        return self.actions + [f"{name}-tensor-{index}" for index in range(rows) for name in self.tensor_actions]

    def log_factors(self, rows: int) -> list[np.ndarray]:
        """The discrete moves of each entry of the action."""
        return self.factors + rows * self.tensor_factors

    def largest(self, rows: int) -> np.ndarray:
        """`[actions]`: the move that a continuous action of 1 stands for."""
        return np.array(
            [factors[-1] for factors in self.factors] + rows * [factors[-1] for factors in self.tensor_factors]
        )

    def worth_moving(self, observation: Any, gated: bool | str) -> Any:
        """`[..., actions]`: the share of each move that its gate lets through."""
        names, of_tensors = self.actions, self.rows(observation.shape[-1]) * len(self.tensor_actions)
        mask = library_of(observation).ones((*observation.shape[:-1], len(names) + of_tensors), dtype=observation.dtype)
        for action, gate in GATES[gated].items():
            if action in names and gate in self.observers:
                reading = observation[..., self.observers.index(gate)]
                mask[..., names.index(action)] = reading.clip(0, 1) if gated == "softly" else reading > 0
        return mask

    def split(self, observation: Any) -> tuple[Any, Any, Any]:
        """What a shared network reads, where `inputs` counts the run's entries and then the tensor observers.

        Returns `[..., inputs]` with the mean over the tensors, `[..., rows, inputs]` with each tensor's own values,
        and `[..., rows, 1]`, which is 1 where a row holds a tensor.
        """
        (*batch, entries), own, xp = observation.shape, len(self.observers), library_of(observation)
        rows, run = self.rows(entries), observation[..., :own]
        rest = observation[..., own:].reshape(*batch, rows, self.row_width or 1)
        present, values = rest[..., :1], rest[..., 1:]
        mean = (present * values).sum(-2) / present.sum(-2).clip(1)
        repeated = run[..., None, :] + 0 * present
        return xp.concatenate([run, mean], -1), xp.concatenate([repeated, values], -1), present
