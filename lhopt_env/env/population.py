"""Many environments as cohorts of stacked runs. Gymnasium's and SB3's vector environments are thin layers on this."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding

from lhopt_env.env.launcher import Launcher
from lhopt_env.env.run import Run
from lhopt_env.env.settings import PopulationSettings
from lhopt_env.env.spaces import Spaces
from lhopt_env.environment import episode_seed
from lhopt_env.tasks.registry import task_source
from lhopt_env.tasks.task import Task

MOST_MEMBERS = 1_000_000


class Transition(NamedTuple):
    """Where an episode ended, `observations` and `infos` are the next one's first, and `finals` holds its last."""

    observations: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: list[dict[str, Any]]
    finals: dict[int, tuple[np.ndarray, dict[str, Any]]]


class Cohort:
    """Members on one task, which begin together and are all replaced when the last of those episodes ends.

    A member that diverges is `terminated` at once and starts a new episode in its place in the stack, so that its
    transitions stay real. That episode is `truncated` when the cohort is replaced.
    """

    def __init__(self, launcher: Launcher, settings: PopulationSettings, size: int) -> None:
        self._launcher, self._settings, self.size = launcher, settings, size
        self._generators = [seeding.np_random()[0] for _ in range(size)]
        self._runs: list[Run] = []

    def reset(self, seeds: Sequence[int | None]) -> None:
        for member, seed in enumerate(seeds):
            if seed is not None:
                self._generators[member] = seeding.np_random(seed)[0]
        drawn = [episode_seed(seed, generator) for seed, generator in zip(seeds, self._generators, strict=True)]
        # Dropped first, so that two stacks are never held at once.
        self._runs = []
        self._runs = self._launcher.cohort(drawn, self._settings.shared, self._settings.stack)
        self._founders = np.ones(self.size, dtype=bool)

    def report(self) -> tuple[np.ndarray, list[dict[str, Any]]]:
        observations = np.concatenate([run.optimizer.observe() for run in self._runs])
        return observations, [info for run in self._runs for info in run.infos()]

    def step(self, moves: np.ndarray, freeze: bool = False) -> Transition:
        parts = np.split(moves, len(self._runs))
        rewards = np.concatenate([run.advance(part) for run, part in zip(self._runs, parts, strict=True)])
        terminated = np.concatenate([run.ended for run in self._runs])
        if freeze:
            observations, infos = self.report()
            return Transition(observations, rewards, terminated, np.zeros_like(terminated), infos, {})
        self._founders &= ~terminated
        truncated = ~terminated & ~self._founders.any()
        observations, infos = self.report()
        if truncated.any():
            losses = np.concatenate([run.current_loss() for run in self._runs])
            for member in np.flatnonzero(truncated).tolist():
                infos[member]["validation_loss"] = float(losses[member])
        finals = {m: (observations[m], infos[m]) for m in np.flatnonzero(terminated | truncated).tolist()}
        if not self._founders.any():
            self.reset([None] * self.size)
        elif finals:
            seeds = [episode_seed(None, self._generators[member]) for member in finals]
            if len(self._runs) == 1:
                self._runs[0].restart(terminated, seeds)
            else:
                for member, seed in zip(finals, seeds, strict=True):
                    self._runs[member] = self._launcher.single(seed, self._runs[member].task)
        if finals:
            observations, infos = self.report()
        return Transition(observations, rewards, terminated, truncated, infos, finals)


class Population:
    def __init__(self, members: int, settings: PopulationSettings, keep_history: bool = False) -> None:
        if not isinstance(members, int | np.integer) or not 1 <= members <= MOST_MEMBERS:
            raise ValueError(f"num_envs must be a whole number from 1 to {MOST_MEMBERS:,}, not {members!r}.")
        self.members, self.spaces = members, Spaces(settings)
        self._launcher = launcher = Launcher(settings)
        launcher.check_fits(members, launcher.draw(0))
        # A stack that outgrows the processor's cache is slower per member; a GPU wants all the work at once.
        one_task = members if launcher.device.type != "cpu" else 64
        most = settings.cohort_size or (one_task if isinstance(launcher.source, Task) else 32)
        self._rows = np.array_split(np.arange(members), math.ceil(members / most))
        self._cohorts = [Cohort(launcher, settings, len(rows)) for rows in self._rows]
        self._started = False
        self._histories: list[list[dict[str, Any]]] | None = [] if keep_history else None

    def reset(self, seeds: Sequence[int | None]) -> tuple[np.ndarray, list[dict[str, Any]]]:
        if len(seeds) != self.members:
            raise ValueError(f"There are {len(seeds)} seeds for {self.members} members. Give one each, or one in all.")
        for cohort, rows in zip(self._cohorts, self._rows, strict=True):
            cohort.reset([seeds[row] for row in rows])
        self._started = True
        reports = [cohort.report() for cohort in self._cohorts]
        infos = [info for report in reports for info in report[1]]
        if self._histories is not None:
            self._histories = [[info] for info in infos]
        return np.concatenate([report[0] for report in reports]), infos

    @property
    def cohort_rows(self) -> list[np.ndarray]:
        return self._rows

    def reset_cohort(self, index: int) -> tuple[np.ndarray, list[dict[str, Any]]]:
        cohort = self._cohorts[index]
        cohort.reset([None] * cohort.size)
        if self._histories is not None:
            for member in self._rows[index]:
                self._histories[member] = []
        return cohort.report()

    def configure(self, settings: PopulationSettings) -> None:
        """For the episodes that begin from now on. The spaces must stay as they are."""
        self._launcher.settings, self._launcher.source = settings, task_source(settings.task)

    def step(self, actions: Any, freeze: bool = False) -> Transition:
        """With `freeze` no member is reset: one that has ended stays `terminated`, and its action is ignored."""
        if not self._started:
            raise gym.error.ResetNeeded("No episode is under way. Call reset() first.")
        moves = self.spaces.moves(actions, self.members)
        parts = [cohort.step(moves[rows], freeze) for cohort, rows in zip(self._cohorts, self._rows, strict=True)]
        infos = [info for part in parts for info in part.infos]
        pairs = zip(parts, self._rows, strict=True)
        finals = {int(rows[member]): final for part, rows in pairs for member, final in part.finals.items()}
        for member, history in enumerate(self._histories or ()):
            if member in finals:
                history.clear()
            history.append(infos[member])
        observations, rewards, terminated, truncated = (np.concatenate([part[i] for part in parts]) for i in range(4))
        return Transition(observations, rewards, terminated, truncated, infos, finals)

    def frames(self) -> list[np.ndarray]:
        from lhopt_env.plots import frame

        return [frame(history, self.spaces.action_names) for history in self._histories or ()]
