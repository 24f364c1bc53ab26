"""`lhopt train`: workers play cohorts, and PPO learns from them."""

import signal
import sys
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from filelock import FileLock, Timeout
from stable_baselines3.common.logger import configure
from tqdm import tqdm

from lhopt_env.agents import checkpoint
from lhopt_env.agents.checkpoint import Tally
from lhopt_env.agents.comparison import compare
from lhopt_env.agents.episodes import Episodes, play_cohort
from lhopt_env.agents.learner import Learner, as_policy
from lhopt_env.agents.network import neutral_policy, with_memory
from lhopt_env.agents.plan import Plan, make_plan
from lhopt_env.agents.process import WorkerLost
from lhopt_env.agents.recipe import Recipe
from lhopt_env.agents.workers import Workers, open_workers
from lhopt_env.environment import LHOptEnv
from lhopt_env.files import check_writable
from lhopt_env.policy.layers import Design
from lhopt_env.policy.network import Policy

CHECKPOINT_SECONDS = 20
# Jobs handed out per worker. More keeps all busy while the learner is occupied, and makes episodes staler.
BACKLOG = 3
# Lost cohorts in a row, per worker, after which the fault is taken to be the task's.
PATIENCE = 3
# The policy is also kept at the start and at so many even shares of the budget, to compare or to plot.
STAGES = 10
# Standardising needs to have seen every kind of task, so the first batch is this many times as large.
FIRST_BATCH = 6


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
    def __init__(self, plan: Plan) -> None:
        settings, state, self._references = plan
        self.settings = settings
        self.recipe = Recipe(**{name: getattr(settings, name) for name in Recipe.model_fields})
        self.pickled = cloudpickle.dumps(self.recipe)
        self.tally = Tally(**state["tally"]) if state else Tally(calibrated=settings.start_from is not None)
        logger = configure(str(settings.out / "tensorboard"), ["tensorboard"])
        if state:
            try:
                saved = state["learner"]
                latest = as_policy(self.recipe, saved["weights"], Design(**saved["design"]))
                self.learner = Learner(self.recipe, latest, logger)
                self.learner.load_state_dict(saved)
            except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
                raise checkpoint.damaged(settings.out) from None
        else:
            start = Policy.load(settings.start_from, **dict(settings)) if settings.start_from else None
            if start is not None:
                start.save(settings.out / checkpoint.START)
            self.learner = Learner(self.recipe, with_memory(start or neutral_policy(self.recipe), self.recipe), logger)
        self._batch: list[Episodes] = state["pending"] if state else []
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
            checkpoint.save(self.settings.out, self.recipe, self._references, self.learner, self.tally, self._batch)

    def _submit(self, workers: Workers, jobs: list[Future[Episodes]]) -> None:
        """Under a budget of episodes, a cohort plays the policy of one batch earlier, with any number of workers."""
        recipe, tally = self.recipe, self.tally
        wanted = recipe.cohorts if recipe.episodes else BACKLOG * workers.count
        for index in range(tally.cohorts + len(jobs), tally.cohorts + wanted):
            stale = recipe.episodes and index - recipe.cohorts + 1 < tally.updated_at
            policy = self.learner.export("earlier" if stale else "latest")
            jobs.append(workers.submit(play_cohort, self.pickled, self.settings.device, policy, index))

    def _cohorts(self, workers: Workers) -> Generator[Episodes, None, None]:
        """Played cohorts, as they come, so that no worker waits for a slower one.

        Under a budget of episodes they keep the order they were handed out in, so that a run can be repeated.
        """
        tally, lost, jobs = self.tally, 0, list[Future[Episodes]]()
        while True:
            self._submit(workers, jobs)
            awaited = jobs[: 1 if self.recipe.episodes else None]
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
            self.learner.logger.record_mean(f"gain/{episodes.task}", episodes.gain)
            try:
                yield episodes
            except GeneratorExit:
                for job in jobs:
                    job.cancel()
                raise

    def _learn(self, batch: list[Episodes]) -> None:
        learner, tally = self.learner, self.tally
        if not tally.calibrated:
            learner.calibrate(batch)
        if not tally.updates:
            self._keep_stage(0)
        learner.update(batch, 1 - self.progress, tally.updates)
        tally.updates, tally.updated_at, tally.calibrated = tally.updates + 1, tally.cohorts, True
        gain = float(np.median([episodes.gain for episodes in batch]))
        tally.gain += (gain - tally.gain) * max(0.1, 1 / tally.updates)
        learner.logger.record("rollout/gain_over_neutral", gain)
        learner.logger.record("rollout/diverged_share", np.mean([e.diverged / e.explored for e in batch]))
        learner.logger.record("time/inner_steps_per_second", tally.steps / tally.seconds)
        learner.logger.dump(tally.episodes)
        if (stage := int(STAGES * self.progress)) > tally.stage:
            tally.stage = stage
            self._keep_stage(tally.episodes)

    def _keep_stage(self, episodes: int) -> None:
        self.learner.export().save(self.settings.out / checkpoint.STAGES / f"{episodes:09}.safetensors")

    def run(self, workers: Workers) -> None:
        recipe, tally, batch = self.recipe, self.tally, self._batch
        cohorts, tally.comparison = self._cohorts(workers), None
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        with tqdm(
            total=1.0, initial=self.progress, bar_format=layout, mininterval=1 if sys.stderr.isatty() else 15
        ) as bar:
            while self.progress < 1:
                batch.append(next(cohorts))
                tally.episodes += batch[-1].explored
                tally.steps += batch[-1].steps
                tally.seconds = time.monotonic() - self._began
                if len(batch) >= recipe.cohorts * (1 if tally.calibrated else FIRST_BATCH) or self.progress == 1:
                    with _uninterrupted():
                        self._learn(batch)
                        batch.clear()
                loss = f"loss {np.exp(-tally.gain):.2f}x the uncontrolled run's" if tally.updates else "calibrating"
                bar.set_postfix_str(f"{tally.episodes:,} episodes, {loss}", refresh=False)
                bar.update(self.progress - bar.n)
        cohorts.close()

    def compare(self, workers: Workers) -> None:
        recipe, start = self.recipe, self.settings.out / checkpoint.START
        if recipe.start_from and start.is_file():
            before, trained = Policy.load(start, **dict(recipe)), self.learner.export()
            self.tally.comparison = compare(workers, recipe, self.settings.device, before, trained)


def train(**flags: Any) -> Tally:
    """Trains as `lhopt train` does. The keywords are the fields of `TrainSettings`."""
    return carry_out(make_plan(flags))


def carry_out(plan: Plan) -> Tally:
    settings, state, references = plan
    # Fails on an unknown task before anything is written. A cluster's head need not have the device.
    without_rows: dict[str, Any] = {"tensor_observers": (), "tensor_actions": ()}
    LHOptEnv(**settings.env_keywords("cpu" if settings.ray else settings.device) | without_rows)
    out: Path = settings.out
    check_writable(out, "--out")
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
        training = Training(plan)
        stack.callback(training.learner.logger.close)
        try:
            files = [*settings.task, *(name for names in references.values() for name in names)]
            launch = (settings.workers, settings.ray, settings.timeout, files, settings.device)
            training.run(workers := stack.enter_context(open_workers(*launch)))
            training.save()
            training.compare(workers)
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
