"""The members of a population that share a task, and how their episodes follow one another."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode

from lhopt_env.env.launcher import Launcher, episode_seed
from lhopt_env.env.run import Run, with_gradients
from lhopt_env.env.settings import PopulationSettings
from lhopt_env.tasks.copying import Memo, copy_only

Report = tuple[np.ndarray, list[dict[str, Any]]]
"""The observation and the info of each member."""


class Transition(NamedTuple):
    """Of a member that was restarted, `observations` and `infos` are the new episode's first."""

    observations: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: list[dict[str, Any]]
    finals: dict[int, tuple[np.ndarray, dict[str, Any]]]
    """The last observation and info of the members that ended and were restarted in this one step."""


class Cohort:
    """Members on one task, which begin together and are all replaced when the last of those first episodes ends.

    A member that diverges is `terminated` at once and starts a new episode in its place in the stack, so that its
    transitions stay real. That episode is `truncated` when the cohort is replaced.
    """

    def __init__(self, launcher: Launcher, settings: PopulationSettings, size: int) -> None:
        self._launcher, self._settings, self.size = launcher, settings, size
        self._generators = [seeding.np_random()[0] for _ in range(size)]
        self._runs: list[Run] = []
        """One run of all members, or one for each."""
        self._in_first_episode, self._decisions = np.zeros(size, dtype=bool), np.zeros(size, dtype=int)

    def __deepcopy__(self, memo: Memo) -> Self:
        return copy_only(self, memo, "_generators", "_runs", "_in_first_episode", "_decisions")

    def reset(self, seeds: Sequence[int | None], task: str | None = None, compared: bool = False) -> None:
        """Members that are to be `compared` share their weights and batches, unless the settings say otherwise."""
        for member, seed in enumerate(seeds):
            if seed is not None:
                self._generators[member] = seeding.np_random(seed)[0]
        drawn = [episode_seed(seed, generator) for seed, generator in zip(seeds, self._generators, strict=True)]
        # Dropped first, so that two stacks are never held at once.
        self._runs = []
        shared = compared if self._settings.shared is None else self._settings.shared
        self._runs = self._launcher.cohort(drawn, shared, self._settings.stack, task)
        self._in_first_episode[:], self._decisions[:] = True, 0

    def report(self) -> Report:
        observations = np.concatenate([run.observe() for run in self._runs])
        return observations, [info for run in self._runs for info in run.infos()]

    def frames(self, action_names: list[str]) -> list[np.ndarray]:
        return [frame for run in self._runs for frame in run.frames(action_names)]

    @property
    def _ended(self) -> np.ndarray:
        return np.concatenate([run.ended for run in self._runs])

    def _by_run(self, rows: np.ndarray) -> list[tuple[Run, np.ndarray]]:
        return list(zip(self._runs, np.split(rows, len(self._runs)), strict=True))

    def _stop(self, rows: np.ndarray) -> None:
        for run, own in self._by_run(rows):
            if own.any():
                run.stop(own)

    def _restart(self, rows: np.ndarray) -> None:
        seeds = {m: episode_seed(None, self._generators[m]) for m in np.flatnonzero(rows).tolist()}
        self._decisions[rows] = 0
        if self._runs[0].members > 1:
            self._runs[0].restart(seeds)
        else:
            for member, seed in seeds.items():
                self._runs[member] = self._launcher.single(seed, self._runs[member].task)

    def _begin_again(self, rows: np.ndarray, all_over: bool) -> None:
        if all_over:
            self.reset([None] * self.size)
            # A member that was restarted in the step that ended the cohort has only now been truncated. It joins late.
            self._stop(~rows)
            self._in_first_episode &= rows
        elif rows.any():
            self._restart(rows)

    def step(self, moves: np.ndarray, mode: AutoresetMode) -> Transition:
        waiting, was_over = self._ended, not self._in_first_episode.any()
        rewards = np.concatenate([run.advance(own) for run, own in self._by_run(moves)])
        self._decisions += ~waiting
        terminated = self._ended & ~waiting
        self._stop(timed_out := ~self._ended & (self._decisions >= (self._settings.max_episode_steps or np.inf)))
        if mode is AutoresetMode.DISABLED:
            observations, infos = self.report()
            return Transition(observations, rewards, self._ended, np.zeros(self.size, dtype=bool), infos, {})
        self._in_first_episode &= ~(terminated | timed_out)
        over = not self._in_first_episode.any()
        self._stop(overtaken := ~self._ended & over)
        truncated, finals = timed_out | overtaken, {}
        observations, infos = self.report()
        if mode is AutoresetMode.SAME_STEP:
            self._begin_again(restarted := terminated | truncated, over)
            finals = {m: (observations[m].copy(), infos[m]) for m in np.flatnonzero(restarted).tolist()}
        else:
            self._begin_again(restarted := waiting, was_over)
        if restarted.any():
            first_observations, first_infos = self.report()
            for member in np.flatnonzero(restarted).tolist():
                observations[member], infos[member] = first_observations[member], first_infos[member]
        return Transition(observations, rewards, terminated, truncated, infos, finals)

    @with_gradients
    def copy_member(self, source: int, target: int) -> None:
        if self._ended[source]:
            raise ValueError("The member to copy has ended its episode. Copy one that is still training.")
        if self._runs[0].members > 1:
            self._runs[0].copy_member(source, target)
        else:
            self._runs[target] = copy.deepcopy(self._runs[source])
        self._decisions[target] = self._decisions[source]
        self._in_first_episode[target] |= self._in_first_episode[source]
