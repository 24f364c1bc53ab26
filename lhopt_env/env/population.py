"""Many environments as cohorts of stacked runs. Gymnasium's and SB3's vector environments are thin layers on this."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from lhopt_env.env.cohort import Cohort, Report, Transition
from lhopt_env.env.launcher import Launcher
from lhopt_env.env.saved import Saved
from lhopt_env.env.settings import PopulationSettings
from lhopt_env.env.spaces import Spaces
from lhopt_env.tasks.task import Task

MOST_MEMBERS = 1_000_000


class Population:
    def __init__(
        self,
        members: int,
        settings: PopulationSettings,
        keep_history: bool = False,
        mode: AutoresetMode = AutoresetMode.SAME_STEP,
    ) -> None:
        if not isinstance(members, int | np.integer) or not 1 <= members <= MOST_MEMBERS:
            raise ValueError(f"num_envs must be a whole number from 1 to {MOST_MEMBERS:,}, not {members!r}.")
        self._launcher = launcher = Launcher(settings, rendered=keep_history)
        self.members, self.spaces, self._mode = members, Spaces(launcher.settings), mode
        launcher.check_fits(members, launcher.draw(0))
        # A stack that outgrows the processor's cache is slower per member; a GPU wants all the work at once.
        one_task = members if launcher.device.type != "cpu" else 64
        # Tests take episodes as independent, which those on one task are not.
        drawn = 1 if settings.split == "test" else 32
        most = settings.cohort_size or (one_task if isinstance(launcher.source, Task) else drawn)
        self.cohort_rows = np.array_split(np.arange(members), math.ceil(members / most))
        self._cohorts = [Cohort(launcher, settings, len(rows)) for rows in self.cohort_rows]
        self._started = False

    @property
    def settings(self) -> Any:
        """As they were given, with `tensors` filled in."""
        return self._launcher.settings

    @property
    def task_names(self) -> list[str]:
        return self._launcher.task_names

    def configure(self, settings: PopulationSettings) -> None:
        """For the episodes that begin from now on. The spaces must stay as they are."""
        self._launcher.use_tasks(settings.tasks)
        self._launcher.settings = settings.model_copy(update={"tensors": self.settings.tensors})

    def reset(self, seeds: Sequence[int | None], options: Sequence[Any] = (), compared: bool = False) -> Report:
        """With the options of `reset` for each member, if there are any. `compared` is as in `Cohort.reset`."""
        if len(seeds) != self.members:
            raise ValueError(f"There are {len(seeds)} seeds for {self.members} members. Give one each, or one in all.")
        tasks = [self._launcher.chosen_by(each) for each in options or [None] * self.members]
        if any(tasks[row] != tasks[rows[0]] for rows in self.cohort_rows for row in rows):
            raise ValueError("The members of a cohort share a task. To give each its own, pass cohort_size=1.")
        for cohort, rows in zip(self._cohorts, self.cohort_rows, strict=True):
            cohort.reset([seeds[row] for row in rows], tasks[rows[0]], compared)
        self._started = True
        return self.report()

    def reset_cohort(self, index: int) -> Report:
        """For members that are compared."""
        cohort = self._cohorts[index]
        cohort.reset([None] * cohort.size, compared=True)
        return cohort.report()

    def report(self) -> Report:
        observations, infos = zip(*(cohort.report() for cohort in self._cohorts), strict=True)
        return np.concatenate(observations), [info for part in infos for info in part]

    def _check_started(self) -> None:
        if not self._started:
            raise gym.error.ResetNeeded("No episode is under way. Call reset() first.")

    def step(self, actions: Any, freeze: bool = False) -> Transition:
        """With `freeze` no member is reset: one that has ended stays `terminated`, and its action is ignored."""
        self._check_started()
        moves, mode = self.spaces.moves(actions, self.members), AutoresetMode.DISABLED if freeze else self._mode
        parts = [cohort.step(moves[rows], mode) for cohort, rows in zip(self._cohorts, self.cohort_rows, strict=True)]
        infos = [info for part in parts for info in part.infos]
        pairs = zip(parts, self.cohort_rows, strict=True)
        finals = {int(rows[member]): final for part, rows in pairs for member, final in part.finals.items()}
        arrays = (np.concatenate([part[field] for part in parts]) for field in range(4))
        return Transition._make((*arrays, infos, finals))

    def copy_member(self, source: int, target: int) -> None:
        self._check_started()
        for member in (source, target):
            if not isinstance(member, int | np.integer) or not 0 <= member < self.members:
                raise ValueError(f"A member is a whole number from 0 to {self.members - 1}, not {member!r}.")
        cohort, rows = next(pair for pair in zip(self._cohorts, self.cohort_rows, strict=True) if source in pair[1])
        if target not in rows:
            raise ValueError(
                f"Members {source} and {target} are in different cohorts, and a copy stays within one. "
                f"Pass cohort_size={self.members} to have them all in one."
            )
        cohort.copy_member(int(source - rows[0]), int(target - rows[0]))

    def snapshot(self) -> Saved:
        self._check_started()
        return Saved((self._cohorts, self._mode), self.settings, self.members)

    def restore(self, saved: Saved) -> None:
        cohorts, mode = Saved.load(saved, self.settings, self.members)
        if mode is not self._mode:
            raise ValueError(f"This snapshot is of a population with {mode}, not {self._mode}.")
        self._cohorts, self._started = cohorts, True

    def frames(self) -> list[np.ndarray]:
        return [frame for cohort in self._cohorts for frame in cohort.frames(self.spaces.action_names)]
