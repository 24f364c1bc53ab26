"""`lhopt record`: episodes as a Minari data set, for offline reinforcement learning."""

import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
from pydantic import Field
from tqdm import trange

from lhopt_env.agents.handmade import AGENTS
from lhopt_env.env.settings import EnvSettings
from lhopt_env.env.spaces import Spaces
from lhopt_env.env.versions import settings_of
from lhopt_env.files import check_writable
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.loading import load_agent
from lhopt_env.policy.own import FIXED, names_of
from lhopt_env.policy.settings import PolicySettings
from lhopt_env.settings import Settings

# The agents that need no settings of their own.
PLAIN_AGENTS = ("neutral", "random")
INFOS = ("loss", "steps", "updates", "skipped_steps", "diverged")


class RecordSettings(Settings):
    out: Path
    """The folder of data sets, which Minari reads as MINARI_DATASETS_PATH."""
    policy: str = "default"
    """A policy file, a shipped policy's name, file.py:name, neutral or random."""
    episodes: int = Field(100, ge=1, le=1_000_000)
    """How many to record."""
    id: str = "LHOpt-v2"
    """The environment. LHOpt-v2 takes on the policy's settings, and any other must fit its spaces."""
    task: tuple[str, ...] = ()
    """What to train, in place of the environment's own tasks."""
    split: str | None = None
    """The split of LHOptMini-v0."""
    noise: float = Field(0.0, ge=0)
    """The deviation of normal noise on each move, as a share of the largest move."""
    seed: int = Field(0, ge=0)
    """Decides the seeds of the episodes, and the noise."""
    name: str | None = None
    """The data set's id. By default lhopt/POLICY-v0."""


def _environment(settings: RecordSettings, agent: Agent | None) -> gym.Env[Any, Any]:
    """Its keywords are plain values where they can be, so that Minari can make it again."""
    if settings.split and "task" not in settings_of(settings.id):
        raise ValueError(f"{settings.id} has no splits. Pass --id LHOptMini-v0, or leave out --split.")
    row, given = settings_of(settings.id), {"task": list(settings.task), "split": settings.split}
    keywords: dict[str, Any] = {key: value for key, value in given.items() if value}
    if agent is not None:
        wanted, usual = PolicySettings.parse(**agent.settings), EnvSettings.parse(**row)
        differing = [key for key, value in wanted if value != getattr(usual, key)]
        if row and (misfits := [key for key in differing if key in FIXED]):
            raise ValueError(
                f"The policy {settings.policy} needs {misfits[0]}={names_of(getattr(wanted, misfits[0]))!r:.80}, "
                f"which {settings.id} does not have. Leave out --id."
            )
        own = {key: getattr(wanted, key) for key in differing}
        keywords |= {} if row else own
    return gym.make(settings.id, **keywords)


def _episodes(settings: RecordSettings, env: Any, agent: Agent | None, buffer: Any) -> Iterator[Any]:
    """One at a time, so that memory does not grow with their number."""
    rng, spaces = np.random.default_rng(settings.seed), Spaces(env.unwrapped.settings)
    largest = np.array([factors[-1] for factors in spaces.log_factors])
    for _ in trange(settings.episodes):
        observation, info = env.reset(seed=(seed := int(rng.integers(2**31))))
        env.action_space.seed(seed)
        player, steps, seen, done = agent and agent.fork(), [], [(observation, info)], False
        while not done:
            if player is not None:
                moves = player.act(observation)
            else:
                moves = spaces.moves(env.action_space.sample() if settings.policy == "random" else spaces.neutral)[0]
            action = spaces.action_for(moves + settings.noise * largest * rng.normal(size=len(largest)))
            observation, reward, done, truncated, info = env.step(action)
            steps.append((action, reward, done, truncated))
            seen.append((observation, info))
        columns = map(np.array, zip(*steps, strict=True))
        yield buffer(
            seed=seed,
            observations=np.array([observation for observation, _ in seen]),
            infos={key: np.array([info[key] for _, info in seen]) for key in INFOS},
            **dict(zip(("actions", "rewards", "terminations", "truncations"), columns, strict=True)),
        )


def record(settings: RecordSettings) -> None:
    try:
        import h5py  # noqa: F401
        import minari
        from minari.data_collector import EpisodeBuffer
    except ImportError as error:
        raise ImportError(f"This needs the package {error.name}: pip install 'lhopt-env[minari]'.") from None
    stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(settings.policy.rpartition(":")[2]).stem).strip("-") or "policy"
    if not re.fullmatch(r"([\w-]{2,}/)*[\w-]+-v\d+", name := settings.name or f"lhopt/{stem}-v0"):
        raise ValueError(f"--name must be a Minari id such as lhopt/mine-v0, not {name!r}.")
    if (place := settings.out / name).exists():
        raise FileExistsError(f"{place} already exists. Choose another --out or --name.")
    if settings.policy in AGENTS.keys() - PLAIN_AGENTS:
        raise ValueError(f"Of the hand-made agents only {' and '.join(PLAIN_AGENTS)} can be recorded.")
    agent = None if settings.policy in PLAIN_AGENTS else load_agent(settings.policy)
    env = _environment(settings, agent)
    check_writable(settings.out, "--out")
    # Minari takes its folder from this variable. The data set moves into place only once it is whole.
    with (
        tempfile.TemporaryDirectory(prefix=".", dir=settings.out.resolve()) as draft,
        mock.patch.dict(os.environ, MINARI_DATASETS_PATH=draft),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", r"`\w+` is set to None")
        description = f"Episodes of {settings.id}, with noise of {settings.noise:g} on the moves."
        episodes = _episodes(settings, env, agent, EpisodeBuffer)
        minari.create_dataset_from_buffers(name, episodes, env, algorithm_name=stem, description=description)
        place.parent.mkdir(parents=True, exist_ok=True)
        Path(draft, name).rename(place)
    print(
        f"Wrote {settings.episodes:,} episodes. With MINARI_DATASETS_PATH={settings.out}: minari.load_dataset({name!r})"
    )
