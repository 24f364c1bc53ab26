"""Stable-Baselines3: the population as a `VecEnv`, and a trained model as an agent."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from lhopt_env.env.population import Population
from lhopt_env.env.settings import PopulationSettings
from lhopt_env.environment import LHOptEnv, check_render_mode
from lhopt_env.integrations.sb3_agents import as_policy, layout_of
from lhopt_env.integrations.sb3_networks import TensorPolicy
from lhopt_env.policy.own import for_agent

__all__ = ["PopulationVecEnv", "TensorPolicy", "as_policy", "layout_of"]


class PopulationVecEnv(VecEnv):
    """The keywords are the fields of `PopulationSettings`, with `shared` on unless it is set."""

    def __init__(self, num_envs: int, render_mode: str | None = None, **settings: Any) -> None:
        self.render_mode = check_render_mode(render_mode)
        self.settings = PopulationSettings.parse(**{"shared": True} | settings)
        self._population = Population(num_envs, self.settings, keep_history=render_mode is not None)
        spaces = self._population.spaces
        self.observation_names, self.action_names = spaces.observation_names, spaces.action_names
        self.neutral_action, self.policy_settings = spaces.neutral, for_agent(self.settings)
        self.num_envs = num_envs
        super().__init__(num_envs, spaces.observation, spaces.action)
        self.metadata = dict(LHOptEnv.metadata)

    def reset(self) -> np.ndarray:
        observations, self.reset_infos = self._population.reset(self._seeds)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        result = self._population.step(self._actions)
        infos = [info | {"TimeLimit.truncated": False} for info in result.infos]
        for member, (observation, info) in result.finals.items():
            self.reset_infos[member] = result.infos[member]
            truncated = bool(result.truncated[member])
            infos[member] = info | {"terminal_observation": observation, "TimeLimit.truncated": truncated}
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
