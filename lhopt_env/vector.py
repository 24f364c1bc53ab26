"""The population as a Gymnasium vector environment, which is what `gym.make_vec` returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from lhopt_env.env.population import Population
from lhopt_env.env.saved import Saved
from lhopt_env.env.settings import PopulationSettings
from lhopt_env.environment import LHOptEnv, check_render_mode
from lhopt_env.names import unknown

_MODES = (AutoresetMode.NEXT_STEP.value, AutoresetMode.SAME_STEP.value)


class LHOptVectorEnv(VectorEnv):
    """`num_envs` members with seeds of their own. The keywords are the fields of `PopulationSettings`.

    By default a member is reset in the step that ends its episode, with its last values in `final_obs` and
    `final_info`. With `autoreset_mode=AutoresetMode.NEXT_STEP` it is reset in the step after, as wrappers expect.
    """

    metadata = LHOptEnv.metadata | {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
        **settings: Any,
    ) -> None:
        self.num_envs, self.render_mode = num_envs, check_render_mode(render_mode)
        name = autoreset_mode or self.metadata["autoreset_mode"]
        if (name := getattr(name, "value", name)) not in _MODES:
            raise unknown("autoreset mode for a population", name, _MODES)
        self.metadata = self.metadata | {"autoreset_mode": (mode := AutoresetMode(name))}
        self._population = Population(num_envs, PopulationSettings.parse(**settings), render_mode is not None, mode)
        spaces, self.settings = self._population.spaces, self._population.settings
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

    def snapshot(self) -> Saved:
        """Every member's run as it stands, for `restore`. Taking it changes nothing."""
        return self._population.snapshot()

    def restore(self, saved: Saved) -> tuple[np.ndarray, dict[str, Any]]:
        """Goes back to a snapshot, and returns its observations and infos."""
        self._population.restore(saved)
        return self._report()

    def copy_member(self, source: int, target: int) -> tuple[np.ndarray, dict[str, Any]]:
        """Makes `target` a copy of `source`, which must be in its cohort. Returns the new observations and infos."""
        self._population.copy_member(source, target)
        return self._report()

    def _report(self) -> tuple[np.ndarray, dict[str, Any]]:
        observations, infos = self._population.report()
        return observations, _columns(infos)

    def render(self) -> tuple[np.ndarray, ...] | None:
        return tuple(self._population.frames()) if self.render_mode else None


class NextStepVectorEnv(LHOptVectorEnv):
    """That of `LHOpt-v1`, whose default is Gymnasium's own."""

    metadata = LHOptEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}


def _columns(infos: list[dict[str, Any]]) -> dict[str, Any]:
    """Gymnasium's layout of infos. Only "validation_loss" can be missing from some."""
    columns: dict[str, Any] = {}
    for key, example in max(infos, key=len).items():
        values = [info.get(key, 0.0) for info in infos]
        columns[key] = _columns(values) if isinstance(example, dict) else np.array(values)
        columns[f"_{key}"] = np.array([key in info for info in infos])
    return columns
