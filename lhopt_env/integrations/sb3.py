"""Stable-Baselines3: the population as a `VecEnv`, rewards that rank a cohort, and a trained model as an agent."""

import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from lhopt_env.env.population import Population
from lhopt_env.env.settings import PopulationSettings
from lhopt_env.env.versions import settings_of
from lhopt_env.environment import LHOptEnv, check_render_mode
from lhopt_env.integrations.sb3_agents import as_policy, layout_of
from lhopt_env.integrations.sb3_networks import TensorPolicy
from lhopt_env.names import unknown
from lhopt_env.policy.own import for_agent

__all__ = ["CohortRanks", "PopulationVecEnv", "TensorPolicy", "as_policy", "layout_of"]

# In spreads of the cohort. The worst end reaches further, so that a wrecked run costs more than a lucky one earns.
WORST, BEST = -5.0, 2.5
# Differences of log loss well below this are not worth learning from.
SMALLEST_SPREAD = 0.002
_CONFIGURABLE = ("task", "lr", "steps", "update_cost", "fault_rate")


class _Episodes:
    """The return and the length of each member's episode so far."""

    def __init__(self, members: int) -> None:
        self.returns, self._lengths, self._began = np.zeros(members), np.zeros(members, dtype=int), time.time()

    def add(self, rewards: np.ndarray, living: np.ndarray | bool) -> None:
        self.returns += rewards
        self._lengths += living

    def take(self, member: int) -> dict[str, float]:
        """In the form of `Monitor`. The member's count begins again."""
        episode = {"r": self.returns[member].item(), "l": self._lengths[member].item(), "t": time.time() - self._began}
        self.returns[member] = self._lengths[member] = 0
        return episode


class PopulationVecEnv(VecEnv):
    """The keywords are the fields of `PopulationSettings`. They default to those of `id`.

    The last `info` of a whole episode has "episode", as under `Monitor`, from which SB3 logs `ep_rew_mean`.
    """

    def __init__(self, num_envs: int, render_mode: str | None = None, id: str = "LHOpt-v0", **settings: Any) -> None:
        self.render_mode = check_render_mode(render_mode)
        self.settings = PopulationSettings.parse(**settings_of(id) | settings)
        self._population = Population(num_envs, self.settings, keep_history=render_mode is not None)
        spaces, self.settings = self._population.spaces, self._population.settings
        self.observation_names, self.action_names = spaces.observation_names, spaces.action_names
        self.neutral_action, self.policy_settings = spaces.neutral, for_agent(self.settings)
        self.num_envs = num_envs
        super().__init__(num_envs, spaces.observation, spaces.action)
        self.metadata, self._episodes = dict(LHOptEnv.metadata), _Episodes(num_envs)

    @property
    def task_names(self) -> list[str]:
        return self._population.task_names

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Draws the members' seeds. Counting up from `seed` would meet those of other runs and of `lhopt bench`."""
        self._seeds = np.random.default_rng(seed).integers(2**31, size=self.num_envs).tolist()
        return self._seeds

    def configure(self, **settings: Any) -> None:
        """Changes `task`, `lr`, `steps`, `update_cost` or `fault_rate` for the episodes that begin from now on."""
        for key in settings.keys() - set(_CONFIGURABLE):
            raise unknown("setting to change between episodes", key, _CONFIGURABLE)
        self.settings = PopulationSettings.parse(**dict(self.settings) | settings)
        self._population.configure(self.settings)

    def reset(self, compared: bool = False) -> np.ndarray:
        observations, self.reset_infos = self._population.reset(self._seeds, self._options, compared)
        self._episodes = _Episodes(self.num_envs)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        result = self._population.step(self._actions)
        infos = [info | {"TimeLimit.truncated": False} for info in result.infos]
        self._episodes.add(result.rewards, True)
        for member, (observation, info) in result.finals.items():
            self.reset_infos[member] = result.infos[member]
            truncated = bool(result.truncated[member])
            infos[member] = info | {"terminal_observation": observation, "TimeLimit.truncated": truncated}
            # One that its cohort has cut short would pull the mean return towards zero.
            if (episode := self._episodes.take(member))["l"] == self.settings.max_episode_steps or not truncated:
                infos[member]["episode"] = episode
        return result.observations, result.rewards.astype(np.float32), result.terminated | result.truncated, infos

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self._population.frames()

    def close(self) -> None:
        """A population holds no process or file."""

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"Members of a population are not separate objects, so {attr_name!r} cannot be set.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise AttributeError(f"Members of a population are not separate objects, so {method_name!r} cannot be called.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def standardise(scores: np.ndarray) -> np.ndarray:
    """Scores against their cohort, by median and quartiles, so that one wrecked run does not flatten the rest."""
    low, middle, high = np.quantile(scores, (0.25, 0.5, 0.75))
    return ((scores - middle) / ((high - low) / 1.35 + SMALLEST_SPREAD)).clip(WORST, BEST)


class CohortRanks(VecEnvWrapper):
    """Pays each member once, at the end, for how its return stands among those of its cohort.

    Returns differ far more between tasks than between agents, and this takes the task's part out. A member that
    diverges is frozen until its cohort ends: its actions are ignored, and its `info["frozen"]` is true. The last
    `info` holds the member's own "return", which is also what SB3 logs as `ep_rew_mean`. Use `gamma=1`.
    Wrap `VecNormalize` around this wrapper.
    """

    def __init__(self, venv: PopulationVecEnv) -> None:
        if not isinstance(venv, PopulationVecEnv):
            raise ValueError(f"CohortRanks wraps a PopulationVecEnv itself, not a {type(venv).__name__}.")
        super().__init__(venv)
        self._members, self._population = venv, venv._population
        if min(map(len, self._population.cohort_rows)) < 2:
            raise ValueError("Ranking needs two members in each cohort.")
        self._episodes, self._ended = _Episodes(self.num_envs), np.zeros(self.num_envs, dtype=bool)

    def reset(self) -> Any:
        self._episodes, self._ended[:] = _Episodes(self.num_envs), False
        observations = self._members.reset(compared=True)
        self.reset_infos = self.venv.reset_infos
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        result, before = self._population.step(self._actions, freeze=True), self._ended
        self._episodes.add(result.rewards, ~before)
        self._ended, observations = result.terminated.copy(), result.observations
        infos = [info | {"frozen": frozen} for info, frozen in zip(result.infos, before.tolist(), strict=True)]
        rewards, dones = np.zeros(self.num_envs, dtype=np.float32), np.zeros(self.num_envs, dtype=bool)
        for index, rows in enumerate(self._population.cohort_rows):
            if not self._ended[rows].all():
                continue
            rewards[rows], dones[rows] = standardise(self._episodes.returns[rows]), True
            for member in rows:
                episode = self._episodes.take(member)
                last = {"return": episode["r"], "episode": episode, "terminal_observation": observations[member].copy()}
                infos[member] |= last | {"TimeLimit.truncated": False}
            observations[rows], firsts = self._population.reset_cohort(index)
            self._ended[rows] = False
            self.reset_infos[rows[0] : rows[-1] + 1] = firsts
        return observations, rewards, dones, infos
