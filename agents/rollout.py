"""Plays one episode with a policy or a hand-made agent."""

from dataclasses import dataclass
from typing import Any

from lhopt_env.agents.handmade import AGENTS, Handmade
from lhopt_env.env.launcher import Launcher
from lhopt_env.env.run import Run
from lhopt_env.env.settings import EnvSettings
from lhopt_env.env.spaces import Spaces
from lhopt_env.names import unknown
from lhopt_env.policy.loading import load_agent, run_settings
from lhopt_env.policy.own import merge_settings


@dataclass(frozen=True)
class Episode:
    infos: list[dict[str, Any]]
    score: float
    """log(first loss / last loss)."""
    run: Run

    @property
    def validation_loss(self) -> float:
        return self.infos[-1]["validation_loss"]

    @property
    def diverged(self) -> bool:
        return self.infos[-1]["diverged"]


def play(task: Any, agent: Any, seed: int, watched: bool = False, **settings: Any) -> Episode:
    """`agent` is the name of a hand-made agent, or anything else that `load_agent` takes.

    A run that is `watched` keeps its history, and is validated at each decision.
    """
    if isinstance(agent, str) and agent not in AGENTS:
        raise unknown("agent", agent, AGENTS)
    player = AGENTS[agent] if isinstance(agent, str) else load_agent(agent, **settings)
    keywords = (
        merge_settings(player.settings, settings) if isinstance(player, Handmade) else run_settings(player, settings)
    )
    reward = "log-loss" if watched else "terminal"
    launcher = Launcher(EnvSettings.parse(**keywords, task=task, action_type="continuous", reward=reward))
    spaces, run = Spaces(parsed := launcher.settings), launcher.single(seed)
    decide = player.start(parsed, task.steps, seed) if isinstance(player, Handmade) else lambda o, _: player.act(o)
    run.history, infos, score = [] if watched else None, run.infos(), 0.0
    while not run.ended[0]:
        score += run.advance(spaces.moves(spaces.action_for(decide(run.observe()[0], infos[-1])))).item()
        infos += run.infos()
    return Episode(infos, score, run)
