"""Turns a trained Stable-Baselines3 model into an agent."""

import copy
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize
from torch import nn

from lhopt_env.integrations.sb3_networks import TensorPolicy, linear_weights
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.layout import Layout
from lhopt_env.policy.network import Policy
from lhopt_env.policy.own import for_agent
from lhopt_env.policy.settings import PolicySettings

_ACTIVATIONS = {nn.Tanh: "tanh", nn.ReLU: "relu", nn.SiLU: "silu"}
_PASS_ENV = "Pass one that is made as in training: as_policy(model, env=...)."


def _settings_of(env: Any) -> PolicySettings:
    if isinstance(env, gym.vector.VectorEnv):
        return PolicySettings.model_construct(**for_agent(vars(env.unwrapped)["settings"]))
    venv = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
    if getattr(venv.unwrapped, "closed", False):
        raise ValueError(f"The model's environment has been closed. {_PASS_ENV}")
    if not venv.has_attr("policy_settings"):
        raise ValueError(f"The model's environment is not one of lhopt_env's. {_PASS_ENV}")
    for kind in (gym.ObservationWrapper, gym.ActionWrapper):
        if any(venv.env_is_wrapped(kind)):
            raise ValueError(
                f"The environment has a Gymnasium {kind.__name__}, which LHOpt would not apply. Use VecNormalize, "
                "or write an Agent that applies the wrapper itself."
            )
    return PolicySettings.model_construct(**venv.get_attr("policy_settings", 0)[0])


def layout_of(env: Any) -> Layout:
    """Where each entry stands in the observation and the action of one of our environments."""
    return Layout(_settings_of(env))


def as_policy(model: BaseAlgorithm, env: Any = None) -> "Policy | SB3Agent":
    """The agent that makes the moves of `model.predict(..., deterministic=True)`. Later training does not change it.

    It is a `Policy`, which can be saved, unless its network is one that our file cannot hold.

    Args:
        model: PPO, A2C, SAC, TD3 or sb3-contrib's RecurrentPPO, among others.
        env: Gives the rule, the observations, the actions and the statistics of a `VecNormalize`. By default it is the
            model's own, which a loaded model lacks.
    """
    if not isinstance(model, BaseAlgorithm):
        raise ValueError(f"as_policy takes a Stable-Baselines3 model, not a {type(model).__name__}.")
    if (env := model.get_env() if env is None else env) is None:
        raise ValueError(f"The model has no environment, as after load(). {_PASS_ENV}")
    settings = _settings_of(env)
    _check_spaces(model, Layout(settings))
    normaliser = (unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None) or model.get_vec_normalize_env()
    # SB3 keeps the observation from before normalising only where there was a VecNormalize.
    if normaliser is None and isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None:
        warnings.warn(
            "The model was trained with VecNormalize, whose statistics it does not hold. If that normalised "
            "observations, pass env=VecNormalize.load(...).",
            stacklevel=2,
        )
    agent = SB3Agent(model.policy, settings, normaliser if normaliser and normaliser.norm_obs else None)
    return agent.as_file() or agent


def _check_spaces(model: BaseAlgorithm, layout: Layout) -> None:
    shape, sizes = (len(layout.observation_names(layout.tensors)),), list(map(len, layout.log_factors(layout.tensors)))
    actions = (gym.spaces.MultiDiscrete(sizes), gym.spaces.Box(-1, 1, (len(sizes),)))
    if model.observation_space.shape != shape or model.action_space not in actions:
        raise ValueError(
            f"The model reads shape {model.observation_space.shape} and acts in {model.action_space}, but the "
            f"environment itself gives shape {shape} and takes {actions[0]} or {actions[1]}. Use the settings of "
            "training, and no wrapper that changes the spaces."
        )


class SB3Agent(Agent):
    """Runs a copy of any SB3 policy, on the CPU."""

    def __init__(self, policy: Any, settings: PolicySettings, normaliser: VecNormalize | None) -> None:
        # deepcopy refuses the tensors that a policy keeps from its last backward pass.
        self._policy = pickle.loads(cloudpickle.dumps(policy)).to("cpu")
        self._settings, self.settings, self._layout = settings, dict(settings), Layout(settings)
        entries = policy.observation_space.shape
        self._centre, self._spread, self._reach = np.zeros(entries), np.ones(entries), None
        if normaliser is not None:
            seen: Any = normaliser.obs_rms
            self._centre, self._spread = seen.mean.copy(), np.sqrt(seen.var + normaliser.epsilon)
            self._reach = float(normaliser.clip_obs) if normaliser.clip_obs < np.inf else None
        self.reset()

    def reset(self) -> None:
        self._memory: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {} if self._memory is None else {"memory": [part.tolist() for part in self._memory]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._memory = tuple(np.array(part, dtype=np.float32) for part in state.get("memory", ())) or None

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked.reset()
        return forked

    def act(self, observation: np.ndarray) -> np.ndarray:
        layout, reach = self._layout, self._reach or np.inf
        rows = layout.rows(len(observation))
        if rows > layout.tensors:
            raise ValueError(
                f"This agent has rows for {layout.tensors} tensors, and the model has {rows}. Train with more "
                "`tensors`, or with TensorPolicy, which fits any model."
            )
        x = np.pad(observation, (0, len(self._centre) - len(observation)))
        x = ((x - self._centre) / self._spread).clip(-reach, reach).astype(np.float32)
        # The user's loop may call step() under autocast.
        with torch.autocast("cpu", enabled=False):
            action, self._memory = self._policy.predict(x, self._memory, deterministic=True)
        factors = layout.log_factors(rows)
        if isinstance(self._policy.action_space, gym.spaces.Box):
            return action[: len(factors)] * layout.largest(rows)
        return np.array([moves[choice] for moves, choice in zip(factors, action, strict=False)])

    def save(self, path: str | Path) -> None:
        raise ValueError(
            f"A policy file cannot hold this {type(self._policy).__name__}. With a row for each tensor, as in "
            "LHOpt-v2, it holds only TensorPolicy. Without rows it holds SB3's MlpPolicy and MlpLstmPolicy with Tanh, "
            "ReLU or SiLU. Save this one with SB3's model.save()."
        )

    def as_file(self) -> Policy | None:
        """The same agent as a `Policy`, if its network is one that we know."""
        policy, discrete = self._policy, not isinstance(self._policy.action_space, gym.spaces.Box)
        design: dict[str, Any] = {"output": "likeliest" if discrete else "clipped", "reach": self._reach}
        weights: dict[str, Any] = {"centre": self._centre, "spread": self._spread}
        # A subclass may compute anything, so only these very classes are taken apart.
        kind, modules = f"{type(policy).__module__}.{type(policy).__name__}".split("."), []
        known = kind[0] in ("stable_baselines3", "sb3_contrib") and not self._layout.row_width
        if type(policy) is TensorPolicy:
            weights = {name: tensor.detach().numpy() for name, tensor in policy.actor_weights().items()}
            return Policy(self._settings, weights, **design)
        if known and kind[-1] in ("ActorCriticPolicy", "RecurrentActorCriticPolicy") and not policy.squash_output:
            extractor, modules = policy.pi_features_extractor, [*policy.mlp_extractor.policy_net, policy.action_net]
            lstm = getattr(policy, "lstm_actor", None)
            if lstm is not None and (lstm.proj_size or lstm.bidirectional or not lstm.bias):
                return None
            weights |= {} if lstm is None else {f"lstm.{name}": tensor for name, tensor in lstm.named_parameters()}
        elif known and kind[-1] == "SACPolicy" and not policy.actor.use_sde:
            extractor, modules = policy.actor.features_extractor, [*policy.actor.latent_pi, policy.actor.mu]
            design["output"] = "squashed"
        if not modules or type(extractor) is not FlattenExtractor or policy.activation_fn not in _ACTIVATIONS:
            return None
        weights |= linear_weights(modules)
        arrays = {name: torch.as_tensor(tensor).detach().numpy() for name, tensor in weights.items()}
        return Policy(self._settings, arrays, **design, activation=_ACTIVATIONS[policy.activation_fn])
