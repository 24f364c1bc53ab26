"""The agent that a benchmark judges, as one or several training seeds."""

import pickle

import cloudpickle

from lhopt_env.benchmarks.identity import digest
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.loading import load_agent


def _load_policy(source: str) -> Agent:
    """It is built once and copied to the workers, so that all runs judge the same agent."""
    agent = load_agent(source)
    try:
        cloudpickle.dumps(agent)
    except (TypeError, pickle.PicklingError) as error:
        raise ValueError(f"The agent {source} cannot be sent to the workers: {error}.") from None
    return agent


def load_policies(sources: tuple[str, ...]) -> list[Agent]:
    agents, seen = list(map(_load_policy, sources)), dict[str, str]()
    for source, agent in zip(sources, agents, strict=True):
        if (identity := digest(agent)) in seen:
            raise ValueError(f"{seen[identity]} and {source} are the same agent. Give each training seed once.")
        if digest(dict(agent.settings)) != digest(dict(agents[0].settings)):
            raise ValueError(
                f"{sources[0]} and {source} have different settings, so they are no training seeds of one agent. "
                "Give each a benchmark of its own."
            )
        seen[identity] = source
    return agents
