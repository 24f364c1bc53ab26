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


class LHOptVectorEnv(VectorEnv):
    """`num_envs` members with seeds of their own. The keywords are the fields of `PopulationSettings`.

    With `autoreset_mode=AutoresetMode.NEXT_STEP` a member is reset in the step after its episode ends, as wrappers
    expect. With `SAME_STEP` it is reset at once, with its last values in `final_obs` and `final_info`.
    """

    metadata = LHOptEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, num_envs: int = 1, render_mode: str | None = None, **settings: Any) -> None:
        self.num_envs, self.render_mode = num_envs, check_render_mode(render_mode)
        parsed = PopulationSettings.parse(**settings)
        self.metadata = self.metadata | {"autoreset_mode": (mode := AutoresetMode(parsed.autoreset_mode))}
        self._population = Population(num_envs, parsed, render_mode is not None, mode)
        spaces, self.settings = self._population.spaces, self._population.settings
        self.single_observation_space, self.single_action_space = spaces.observation, spaces.action
        self.observation_space = batch_space(spaces.observation, num_envs)
        self.action_space = batch_space(spaces.action, num_envs)
        self.observation_names, self.action_names = spaces.observation_names, spaces.action_names

    @property
    def neutral_action(self) -> np.ndarray:
        """One member's action that changes nothing."""
        return self._population.spaces.neutral

    @property
    def task_names(self) -> list[str]:
        return self._population.task_names

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if options and "reset_mask" in options:
            raise ValueError("The members of a stack are reset together, so the option 'reset_mask' cannot be used.")
        if isinstance(seed, int):
            super().reset(seed=seed)
            seed = range(seed, seed + self.num_envs)
        seeds = [None] * self.num_envs if seed is None else seed
        observations, infos = self._population.reset(seeds, [options] * self.num_envs)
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


def _columns(infos: list[dict[str, Any]]) -> dict[str, Any]:
    """Gymnasium's layout of infos. Only "validation_loss", "score" and "task" can be missing from some."""
    columns: dict[str, Any] = {}
    for key, example in {key: value for info in infos for key, value in info.items()}.items():
        values = [info[key] if key in info else type(example)() for info in infos]
        columns[key] = _columns(values) if isinstance(example, dict) else np.array(values)
        columns[f"_{key}"] = np.array([key in info for info in infos])
    return columns
