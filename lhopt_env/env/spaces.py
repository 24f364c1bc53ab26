"""One member's observation and action spaces, and the way from an action to its moves."""

from typing import Any

import numpy as np
from gymnasium import spaces

from lhopt_env.env.settings import EnvSettings
from lhopt_env.policy.layout import Layout


class Spaces:
    def __init__(self, settings: EnvSettings) -> None:
        layout = Layout(settings)
        rows = layout.tensors
        self.observation_names, self.action_names = layout.observation_names(rows), layout.action_names(rows)
        self.observation = spaces.Box(-layout.limits(rows), layout.limits(rows), dtype=np.float32)
        self.log_factors = layout.log_factors(rows)
        self._largest = np.array([factors[-1] for factors in self.log_factors])
        self._choices = np.array([len(factors) for factors in self.log_factors])
        self._discrete = settings.action_type == "discrete"
        self.action: spaces.Space[np.ndarray] = (
            spaces.MultiDiscrete(self._choices)
            if self._discrete
            else spaces.Box(-1, 1, self._choices.shape, np.float32)
        )

    @property
    def neutral(self) -> np.ndarray:
        return self._choices // 2 if self._discrete else np.zeros(len(self._choices), dtype=np.float32)

    def moves(self, action: Any, members: int | None = None) -> np.ndarray:
        """`[actions]`, or `[members, actions]`, to `[members, actions]` log-factors."""
        shape = self._choices.shape if members is None else (members, *self._choices.shape)
        try:
            values = np.asarray(action, dtype=float)
        except (TypeError, ValueError):
            raise ValueError(f"An action must be an array of numbers of shape {shape}, not {action!r}.") from None
        if values.shape != shape:
            raise ValueError(
                f"The action has shape {values.shape}, not {shape}: an entry each for {self.action_names}."
            )
        if not np.isfinite(values).all():
            raise ValueError(f"The action must be finite, not {values}.")
        values = np.atleast_2d(values)
        if not self._discrete:
            return values.clip(-1, 1) * self._largest
        if ((values % 1 != 0) | (values < 0) | (values >= self._choices)).any():
            raise ValueError(
                f"A discrete action holds whole numbers from 0 to {(self._choices - 1).tolist()}, not {action}. "
                'For log-factors, pass action_type="continuous".'
            )
        return np.stack([f[column] for f, column in zip(self.log_factors, values.astype(int).T, strict=True)], axis=1)

    def action_for(self, moves: np.ndarray) -> np.ndarray:
        """The action nearest to `[..., actions]` log-factors."""
        if not self._discrete:
            return (moves / self._largest).clip(-1, 1).astype(np.float32)
        nearest = [np.abs(moves[..., index, None] - f).argmin(-1) for index, f in enumerate(self.log_factors)]
        return np.stack(nearest, axis=-1)
