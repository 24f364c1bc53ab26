"""Plays one episode with a policy or a hand-made agent."""

from dataclasses import dataclass
from typing import Any

from lhopt_env.agents.handmade import AGENTS, Handmade
from lhopt_env.env.spaces import Spaces
from lhopt_env.environment import LHOptEnv
from lhopt_env.names import unknown
from lhopt_env.policy.loading import load_agent, run_settings
from lhopt_env.policy.own import merge_settings


@dataclass(frozen=True)
class Episode:
    infos: list[dict[str, Any]]
    score: float
    """log(first loss / last loss)."""

    @property
    def validation_loss(self) -> float:
        return self.infos[-1]["validation_loss"]

    @property
    def diverged(self) -> bool:
        return self.infos[-1]["diverged"]


def play(task: Any, agent: Any, seed: int, **settings: Any) -> Episode:
    """`agent` is the name of a hand-made agent, or anything else that `load_agent` takes."""
    if isinstance(agent, str) and agent not in AGENTS:
        raise unknown("agent", agent, AGENTS)
    player = AGENTS[agent] if isinstance(agent, str) else load_agent(agent, **settings)
    keywords = (
        merge_settings(player.settings, settings) if isinstance(player, Handmade) else run_settings(player, settings)
    )
    env = LHOptEnv(**keywords, task=task, action_type="continuous", reward="terminal")
    spaces = Spaces(env.settings)
    decide = (
        player.start(env.settings, task.steps, seed) if isinstance(player, Handmade) else lambda o, _: player.act(o)
    )
    observation, info = env.reset(seed=seed)
    infos, done = [info], False
    while not done:
        observation, score, done, _, info = env.step(spaces.action_for(decide(observation, info)))
        infos.append(info)
    return Episode(infos, score)
