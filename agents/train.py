"""`lhopt train`: workers play cohorts, and PPO learns from them."""

import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from stable_baselines3.common.logger import configure
from tqdm import tqdm

from lhopt_env.agents import checkpoint, pending
from lhopt_env.agents.checkpoint import Tally
from lhopt_env.agents.episodes import Episodes, play_cohort
from lhopt_env.agents.learner import Learner
from lhopt_env.agents.recipe import Recipe, TrainSettings, read_recipe
from lhopt_env.agents.teacher import teach
from lhopt_env.agents.workers import WorkerLost, Workers, open_workers
from lhopt_env.env.launcher import Launcher
from lhopt_env.policy.network import Policy, merge_settings
from lhopt_env.policy.settings import PolicySettings

CHECKPOINT_SECONDS = 20
DEFAULT_MINUTES = 10.0
# Jobs handed out per worker. More keeps all busy while the learner is occupied, and makes episodes staler.
BACKLOG = 3
# Lost cohorts in a row, per worker, after which the fault is taken to be the task's.
PATIENCE = 3


def _policy_as_recipe(source: str) -> dict[str, Any]:
    policy = Policy.load(source)
    widths = [len(array) for name, array in sorted(policy.weights.items()) if name.endswith(".bias")]
    return policy.settings | {"layers": tuple(widths[:-1])}


def resolve(flags: dict[str, Any]) -> tuple[TrainSettings, dict[str, Any] | None]:
    """The settings from a checkpoint or a starting policy, then a recipe, then flags; and the checkpoint."""
    given = (read_recipe(flags["recipe"]) if flags.get("recipe") else {}) | flags
    if isinstance(given.get("task"), str):
        given["task"] = [given["task"]]
    settings = TrainSettings.parse(**given)
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    if not settings.resume:
        if settings.start_from:
            # What a policy has learned under one rule is a good start under another.
            inherited = _policy_as_recipe(settings.start_from) | ({"rule": settings.rule} if "rule" in given else {})
            given = merge_settings(inherited, given)
        if settings.minutes is None and settings.episodes is None:
            given["minutes"] = DEFAULT_MINUTES
        return TrainSettings.parse(**given), None
    state = checkpoint.load(settings.out)
    stored = Recipe.parse(**state["recipe"])
    for name in (*PolicySettings.model_fields, "layers"):
        if given.get(name, getattr(stored, name)) != getattr(stored, name):
            raise ValueError(f"The run in {settings.out} has {name}={getattr(stored, name)!r}; it cannot change now.")
    budget = {"minutes": stored.minutes, "episodes": stored.episodes}
    if "minutes" in flags or "episodes" in flags:
        done = {"minutes": state["tally"]["seconds"] / 60, "episodes": state["tally"]["episodes"]}
        budget = {name: done[name] + given[name] if name in flags else None for name in budget}
    return TrainSettings.parse(**stored.model_dump() | given | budget), state


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back, so that it never lands in the middle of an update or a save."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if pressed:
        raise KeyboardInterrupt


class Training:
    def __init__(self, settings: TrainSettings, state: dict[str, Any] | None) -> None:
        self.settings = settings
        self.recipe = Recipe(**{name: getattr(settings, name) for name in Recipe.model_fields})
        self.tally = Tally(**state["tally"]) if state else Tally(calibrated=settings.start_from is not None)
        self.learner = Learner(self.recipe, configure(str(settings.out / "tensorboard"), ["tensorboard"]))
        if state:
            self.learner.policy.load_state_dict(state["network"])
            self.learner.policy.optimizer.load_state_dict(state["optimizer"])
        elif settings.start_from:
            self.learner.policy.adopt(Policy.load(settings.start_from).weights)
        self._batch = pending.load(settings.out, self.tally) if state else []
        self._saved = time.monotonic()
        self._began = self._saved - self.tally.seconds

    @property
    def progress(self) -> float:
        recipe, tally = self.recipe, self.tally
        return min(
            1, max(tally.seconds / 60 / (recipe.minutes or np.inf), tally.episodes / (recipe.episodes or np.inf))
        )

    @property
    def _save_due(self) -> bool:
        return self.tally.episodes > 0 and time.monotonic() - self._saved > CHECKPOINT_SECONDS

    def save(self) -> None:
        self._saved = time.monotonic()
        self.tally.seconds = self._saved - self._began
        with _uninterrupted():
            checkpoint.save(self.settings.out, self.recipe, self.learner, self.tally)
            pending.save(self.settings.out, self._batch, self.tally)

    def _cohorts(self, workers: Workers) -> Generator[Episodes, None, None]:
        """Played cohorts, as they come, so that no worker waits for a slower one.

        Under a budget of episodes they keep the order they were handed out in, so that a run can be repeated.
        """
        tally, jobs, lost = self.tally, deque[Any](), 0
        while True:
            while len(jobs) < BACKLOG * workers.count:
                arguments = (self.recipe, self.settings.device, self.learner.policy.export(), tally.cohorts + len(jobs))
                jobs.append(workers.submit(play_cohort, *arguments))
            awaited = [jobs[0]] if self.recipe.episodes else list(jobs)
            while self._save_due or not wait(awaited, 1, FIRST_COMPLETED).done:
                if self._save_due:
                    self.save()
            jobs.remove(first := next(job for job in awaited if job.done()))
            try:
                episodes = first.result()
            except WorkerLost as reason:
                tally.cohorts, tally.lost_cohorts, lost = tally.cohorts + 1, tally.lost_cohorts + 1, lost + 1
                if lost > PATIENCE * workers.count:
                    raise ChildProcessError(f"{lost} cohorts in a row were lost. {reason}") from None
                tqdm.write(f"{reason} It is replaced, and its episodes are left out.", sys.stderr)
                continue
            tally.cohorts, lost = tally.cohorts + 1, 0
            try:
                yield episodes
            except GeneratorExit:
                for job in jobs:
                    job.cancel()
                raise

    def _learn(self, batch: list[Episodes]) -> None:
        recipe, learner, tally = self.recipe, self.learner, self.tally
        if not tally.calibrated:
            learner.calibrate(batch)
            tally.calibrated = True
            if recipe.imitate:
                observations = np.concatenate([episodes.observations for episodes in batch])
                names = learner.spaces.observation_names
                learner.imitate(batch, teach(observations, names, recipe.actions, recipe.imitate))
            return
        learner.update(batch, 1 - self.progress)
        tally.updates += 1
        gain = float(np.mean([episodes.gain for episodes in batch]))
        tally.gain += (gain - tally.gain) * max(0.1, 1 / tally.updates)
        learner.logger.record("rollout/gain_over_neutral", gain)
        learner.logger.record("rollout/diverged_share", np.mean([e.diverged / len(e.lengths) for e in batch]))
        learner.logger.record("time/inner_steps_per_second", tally.steps / tally.seconds)
        learner.logger.dump(tally.episodes)

    def run(self, workers: Workers) -> None:
        recipe, tally, batch = self.recipe, self.tally, self._batch
        cohorts = self._cohorts(workers)
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        with tqdm(
            total=1.0, initial=self.progress, bar_format=layout, mininterval=1 if sys.stderr.isatty() else 15
        ) as bar:
            while self.progress < 1:
                batch.append(next(cohorts))
                tally.episodes += len(batch[-1].lengths)
                tally.steps += batch[-1].steps
                tally.seconds = time.monotonic() - self._began
                # Standardising needs to have seen every kind of task; imitating needs more still.
                wanted = recipe.cohorts * (1 if tally.calibrated else 8 if recipe.imitate else 3)
                if len(batch) >= wanted or self.progress == 1:
                    if not tally.calibrated:
                        # Calibrating changes the policy too much for the episodes under way to be of use.
                        cohorts.close()
                        cohorts = self._cohorts(workers)
                    with _uninterrupted():
                        self._learn(batch)
                        batch.clear()
                loss = f"loss {np.exp(-tally.gain):.2f}x the uncontrolled run's" if tally.updates else "calibrating"
                bar.set_postfix_str(f"{tally.episodes:,} episodes, {loss}", refresh=False)
                bar.update(self.progress - bar.n)


def train(**flags: Any) -> Tally:
    """Trains as `lhopt train` does. The keywords are the fields of `TrainSettings`."""
    settings, state = resolve(flags)
    # Fails on an unknown task before anything is written. A cluster's head need not have the device.
    Launcher(settings.env_settings("cpu" if settings.ray else settings.device))
    out: Path = settings.out
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(out / ".lock", timeout=0))
        except Timeout:
            raise FileExistsError(f"Another `lhopt train` is writing to {out}.") from None
        names = (checkpoint.CHECKPOINT, checkpoint.POLICY, checkpoint.SUMMARY)
        if state is None and any((out / name).exists() for name in names):
            raise FileExistsError(
                f"{out} holds a run already. Pass --resume to go on with it, or choose another --out."
            )
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        training = Training(settings, state)
        stack.callback(training.learner.logger.close)
        try:
            launch = (settings.workers, settings.ray, settings.timeout, settings.task, settings.device)
            training.run(stack.enter_context(open_workers(*launch)))
        except KeyboardInterrupt:
            training.save()
            raise
        except Exception:
            # A run that failed at once leaves nothing in the way of the next attempt.
            if training.tally.episodes:
                training.save()
            raise
        training.save()
    return training.tally
