"""The population as a Gymnasium vector environment, which is what `gym.make_vec` returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from lhopt_env.env.population import Population
from lhopt_env.env.settings import PopulationSettings
from lhopt_env.environment import LHOptEnv, check_render_mode


class LHOptVectorEnv(VectorEnv):
    """`num_envs` members with seeds of their own. The keywords are the fields of `PopulationSettings`.

    A member is reset in the step that ends its episode, with its last values in `final_obs` and `final_info`.
    """

    metadata = LHOptEnv.metadata | {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, num_envs: int = 1, render_mode: str | None = None, **settings: Any) -> None:
        self.num_envs, self.render_mode = num_envs, check_render_mode(render_mode)
        self.settings = PopulationSettings.parse(**settings)
        self._population = Population(num_envs, self.settings, keep_history=render_mode is not None)
        spaces = self._population.spaces
        self.single_observation_space, self.single_action_space = spaces.observation, spaces.action
        self.observation_space = batch_space(spaces.observation, num_envs)
        self.action_space = batch_space(spaces.action, num_envs)
        self.observation_names, self.action_names = spaces.observation_names, spaces.action_names

    @property
    def neutral_action(self) -> np.ndarray:
        """One member's action that changes nothing."""
        return self._population.spaces.neutral

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if options and "reset_mask" in options:
            raise ValueError("The members of a stack are reset together, so the option 'reset_mask' cannot be used.")
        if isinstance(seed, int):
            super().reset(seed=seed)
            seed = range(seed, seed + self.num_envs)
        observations, infos = self._population.reset([None] * self.num_envs if seed is None else seed)
        return observations, _columns(infos)

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        result = self._population.step(actions)
        infos = _columns(result.infos)
        for member, (observation, info) in result.finals.items():
            infos = self._add_info(infos, {"final_obs": observation, "final_info": info}, member)
        return result.observations, result.rewards, result.terminated, result.truncated, infos

    def render(self) -> tuple[np.ndarray, ...] | None:
        return tuple(self._population.frames()) if self.render_mode else None


def _columns(infos: list[dict[str, Any]]) -> dict[str, Any]:
    """Gymnasium's layout of infos that all have the same keys."""
    columns: dict[str, Any] = {}
    for key, first in infos[0].items():
        values = [info[key] for info in infos]
        columns[key] = _columns(values) if isinstance(first, dict) else np.array(values)
        columns[f"_{key}"] = np.ones(len(infos), dtype=bool)
    return columns
