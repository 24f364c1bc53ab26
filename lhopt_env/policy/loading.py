"""Turns whatever a user passes as `policy` into an `Agent` for one run."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lhopt_env.names import unknown
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.card import CARD
from lhopt_env.policy.layout import Layout
from lhopt_env.policy.network import Policy
from lhopt_env.policy.own import merge_settings
from lhopt_env.policy.settings import PolicySettings
from lhopt_env.references import is_reference, resolve


def load_agent(source: Any, **settings: Any) -> Agent:
    """An agent at the start of a run, with a memory of its own.

    Args:
        source: An `Agent`; a shipped policy's name; a policy file; an object with `settings` and `act`; a function from
            the named observation to log-factors, as a sequence or by action name; or "file.py:name", which names one
            of these, or a class or function that makes one with no arguments.
        **settings: Those that the user gave the run, which may name its observations and actions.
    """
    if is_reference(source):
        source = resolve(source, "policy")
        if inspect.isclass(source) or (inspect.isfunction(source) and not inspect.signature(source).parameters):
            source = source()
    if isinstance(source, str | Path):
        if str(source).endswith(".py"):
            raise ValueError(f"Say which agent in {source} is meant, as in {source}:my_agent.")
        return Policy.load(source, **settings)
    if isinstance(source, Policy):
        return source.fork()
    return UsersAgent(source.source if isinstance(source, UsersAgent) else source, settings)


def run_settings(agent: Agent, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a run on one model. A `Policy` shares its network among the tensors, and so takes any number."""
    return merge_settings({**agent.settings, "tensors": None} if isinstance(agent, Policy) else agent.settings, given)


class UsersAgent(Agent):
    """A user's agent, object or function, whose moves are checked. Its other attributes show through."""

    def __init__(self, source: Any, given: Mapping[str, Any]) -> None:
        if inspect.isclass(source):
            raise ValueError(f"The policy is the class {source.__name__}. Pass an instance: {source.__name__}(...).")
        if not hasattr(source, "act") and not callable(source):
            hint = " Turn an SB3 model into one with as_policy(model)." if hasattr(source, "predict") else ""
            raise ValueError(
                "A policy is an Agent, a function of the observation, a policy file or a shipped policy's name, "
                f"not a {type(source).__name__}.{hint}"
            )
        self.source: Any = source.fork() if isinstance(source, Agent) else source
        self.settings = {k: v for k, v in CARD.items() if k not in given} | dict(getattr(source, "settings", {}))
        merged = merge_settings(self.settings, given)
        self._run = {key: value for key, value in merged.items() if key in PolicySettings.model_fields}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    def reset(self) -> None:
        if isinstance(self.source, Agent):
            self.source.reset()

    def state_dict(self) -> dict[str, Any]:
        return self.source.state_dict() if isinstance(self.source, Agent) else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if isinstance(self.source, Agent):
            self.source.load_state_dict(state)

    def fork(self) -> "UsersAgent":
        return UsersAgent(self.source, self._run)

    def act(self, observation: np.ndarray) -> np.ndarray:
        # The run has checked these settings.
        layout = Layout(PolicySettings.model_construct(**self._run))
        rows = layout.rows(len(observation))
        actions = layout.action_names(rows)
        if hasattr(self.source, "act"):
            answer = self.source.act(observation)
        else:
            answer = self.source(dict(zip(layout.observation_names(rows), observation.tolist(), strict=True)))
        if isinstance(answer, Mapping):
            for name in answer.keys() - set(actions):
                raise unknown("action in the agent's answer", name, actions)
            answer = [answer.get(name, 0.0) for name in actions]
        try:
            moves = np.atleast_1d(np.asarray(answer, dtype=float))
        except (TypeError, ValueError):
            moves = None
        if moves is None or moves.shape != (len(actions),) or not np.isfinite(moves).all():
            raise ValueError(f"An agent must return one finite log-factor for each of {actions}, not {answer!r:.200}.")
        return moves
