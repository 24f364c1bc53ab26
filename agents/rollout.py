"""Plays one episode with a policy or a hand-made agent."""

from dataclasses import dataclass
from typing import Any

from lhopt_env.agents.handmade import AGENTS
from lhopt_env.env.spaces import Spaces
from lhopt_env.environment import LHOptEnv
from lhopt_env.names import unknown
from lhopt_env.policy.network import Policy, merge_settings
from lhopt_env.tasks.task import Task


@dataclass(frozen=True)
class Episode:
    infos: list[dict[str, Any]]

    @property
    def validation_loss(self) -> float:
        return self.infos[-1]["validation_loss"]

    @property
    def diverged(self) -> bool:
        return self.infos[-1]["diverged"]


def play(task: Task, agent: str | Policy, seed: int, **settings: Any) -> Episode:
    if isinstance(agent, str) and agent not in AGENTS:
        raise unknown("agent", agent, AGENTS)
    own = AGENTS[agent].settings if isinstance(agent, str) else agent.settings
    env = LHOptEnv(**merge_settings(own, settings), task=task, action_type="continuous", reward="terminal")
    spaces = Spaces(env.settings)
    decide = (
        AGENTS[agent].start(env.settings, task.steps, seed) if isinstance(agent, str) else lambda o, _: agent.act(o)
    )
    observation, info = env.reset(seed=seed)
    infos, done = [info], False
    while not done:
        observation, _, done, _, info = env.step(spaces.action_for(decide(observation, info)))
        infos.append(info)
    return Episode(infos)
