"""The baselines of `LHOptMini-v0`. Each gives a function from a task's name and a seed to that episode's score."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lhopt_env.agents.rollout import play
from lhopt_env.benchmarks.peers import optional
from lhopt_env.env.population import Population
from lhopt_env.env.rewards import gain
from lhopt_env.env.scores import SCORED, reference_of, stored
from lhopt_env.env.settings import EnvSettings, PopulationSettings
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.own import for_agent
from lhopt_env.tasks.mini import SPLITS
from lhopt_env.tasks.registry import find_task

Scorer = Callable[[str, int], float]
SETTINGS = dict(for_agent(EnvSettings.parse(**SCORED)))
HYPERGRADIENT_GAINS = (0.25, 0.5, 1.0, 2.0, 4.0)
PBT_MEMBERS = 16


def episode_score(agent: Any, name: str, seed: int, **settings: Any) -> float:
    """On the scale of `info["score"]`, also for an agent that brings another rule or schedule."""
    neutral, best = reference_of(name)
    task = replace(find_task(name), name="unscored")
    return (gain(play(task, agent, seed, **settings).score) - neutral) / (best - neutral)


def handmade(agent: str) -> Scorer:
    return partial(episode_score, agent, **SETTINGS)


def best_fixed(cooled: bool = False) -> Scorer:
    """It knows each task's best setting, the test tasks' too. Cooling down halves the mean rate, so that is doubled."""

    def score(name: str, seed: int) -> float:
        setting = stored()[name]["setting"]
        cooling = {"decay": 1 - SCORED["warmup"], "lr": 2 * setting["lr"]} if cooled else {}
        return episode_score("neutral", name, seed, **SETTINGS | setting | cooling)

    return score


class Hypergradient(Agent):
    """Multiplies the rate by exp(gain * cos(g, u)), after the multiplicative rule of Baydin et al. (2018)."""

    settings = SETTINGS | {"observers": ["cosine-gradient-update"], "actions": ["lr"]}

    def __init__(self, gain: float) -> None:
        self.gain = gain

    def act(self, observation: np.ndarray) -> np.ndarray:
        return self.gain * observation


def hypergradient() -> Scorer:
    """With the gain that is best on the training split."""
    scorers = [partial(episode_score, Hypergradient(each)) for each in HYPERGRADIENT_GAINS]
    return max(scorers, key=lambda scorer: sum(map(scorer, SPLITS["train"], range(len(SPLITS["train"])))))


def population_based() -> Scorer:
    """After Jaderberg et al. (2017): at each decision the worse half copy the best quarter, and act at random."""
    own = {"split": "test", "cohort_size": PBT_MEMBERS, "shared": True}
    population = Population(PBT_MEMBERS, PopulationSettings.parse(**SCORED | own))
    spaces = population.spaces

    def score(name: str, seed: int) -> float:
        population.reset([seed] * PBT_MEMBERS, [{"task": name}] * PBT_MEMBERS)
        spaces.action.seed(seed)
        returns, ended = np.zeros(PBT_MEMBERS), np.zeros(PBT_MEMBERS, dtype=bool)
        while not ended.all():
            # A score is flat above the first loss, where the training loss still tells the members apart.
            losses = [info["loss"] for info in population.report()[1]]
            ranking = np.lexsort((losses, -returns.round(6), ended))
            best, actions = ranking[~ended[ranking]][: PBT_MEMBERS // 4], np.tile(spaces.neutral, (PBT_MEMBERS, 1))
            for index, member in enumerate(ranking[PBT_MEMBERS // 2 :]):
                population.copy_member(source := best[index % len(best)], member)
                returns[member], actions[member] = returns[source], spaces.action.sample()
            step = population.step(actions, freeze=True)
            returns, ended = returns + step.rewards, step.terminated
        return returns.max()

    return score


def trained(algorithm: str, seed: int, decisions: int, members: int, file: Path) -> tuple[Scorer, float]:
    """With the library's defaults, on the training split. Also gives the seconds that training took."""
    import gymnasium as gym
    from stable_baselines3 import PPO, SAC

    from lhopt_env.integrations.sb3 import PopulationVecEnv, as_policy

    began, kind = time.perf_counter(), "continuous" if algorithm == "sac" else "discrete"
    envs: Any
    if members > 1:
        envs = PopulationVecEnv(members, id="LHOptMini-v0", action_type=kind)
    else:
        envs = gym.make("LHOptMini-v0", action_type=kind)
    if algorithm == "recurrent-ppo":
        model = optional("sb3_contrib").RecurrentPPO("MlpLstmPolicy", envs, seed=seed, device="cpu")
    else:
        model = {"ppo": PPO, "sac": SAC}[algorithm]("MlpPolicy", envs, seed=seed, device="cpu")
    agent = as_policy(model.learn(decisions))
    agent.save(file)
    return partial(episode_score, agent), time.perf_counter() - began
