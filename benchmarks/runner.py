"""Hands runs to a pool of workers, each run once, and keeps what they return."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from tqdm import tqdm

from lhopt_env.agents.process import WorkerLost
from lhopt_env.benchmarks import worker
from lhopt_env.benchmarks.cache import TaskCache
from lhopt_env.benchmarks.peers import PEERS
from lhopt_env.benchmarks.runs import TUNING_SEEDS, Outcome, Run

T = TypeVar("T")


class Runner:
    """The plans of all tasks and methods await their runs here, so that every worker stays busy."""

    def __init__(self, pool: Executor, folder: Path, shipped: Path | None, progress: tqdm, device: str = "cpu") -> None:
        self._device = device
        self._pool, self._folder, self._shipped, self._progress = pool, folder, shipped, progress
        self._started: dict[tuple[str, str], asyncio.Future[Outcome]] = {}
        self._peer_timings: dict[tuple[str, str], asyncio.Future[worker.Timing]] = {}
        self._timings: dict[tuple[str, str], worker.Timing] = {}
        self.caches: dict[str, TaskCache] = {}

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        self._progress.total += 1
        try:
            result = await asyncio.wrap_future(self._pool.submit(function, *arguments))
        except WorkerLost:
            # No run may be left out, so it goes to the worker's replacement. A second loss is the run's own fault.
            result = await asyncio.wrap_future(self._pool.submit(function, *arguments))
        self._progress.update()
        return result

    async def open(self, task: str) -> worker.Description:
        description = await self._call(worker.describe, task)
        self.caches[task] = TaskCache(description.fingerprint, self._folder, self._shipped)
        return description

    async def _make(self, run: Run, timed: bool) -> Outcome:
        if (cached := self.caches[run.task].get(run.key)) is not None:
            return Outcome(**cached)
        outcome, timing = await self._call(worker.execute, run, timed)
        if timing is not None:
            self._timings[run.task, run.key] = timing
        if run.seed in TUNING_SEEDS:
            outcome = Outcome(outcome.loss)
        self.caches[run.task].put(run.key, {name: value for name, value in asdict(outcome).items() if value != []})
        return outcome

    async def outcomes(self, run: Run, seeds: Sequence[int], timed: bool = False) -> list[Outcome]:
        runs = [replace(run, seed=seed, device=self._device) for seed in seeds]
        for each in runs:
            if (each.task, each.key) not in self._started:
                self._started[each.task, each.key] = asyncio.ensure_future(self._make(each, timed))
        return await asyncio.gather(*(self._started[each.task, each.key] for each in runs))

    async def timing(self, run: Run, seeds: Sequence[int]) -> worker.Timing:
        """Of a whole step. It is measured by this runner, and never cached."""
        run = replace(run, device=self._device)
        if run.kind in PEERS:
            # A peer's step costs the same at any setting, and all through a run.
            if (run.task, run.kind) not in self._peer_timings:
                self._peer_timings[run.task, run.kind] = asyncio.ensure_future(self._call(worker.time_step, run))
            return await self._peer_timings[run.task, run.kind]
        keys = [(run.task, replace(run, seed=seed).key) for seed in seeds]
        if fresh := [self._timings[key] for key in keys if key in self._timings]:
            return worker.Timing(fmean(t.seconds for t in fresh), fmean(t.adamw_seconds for t in fresh))
        return await self._call(worker.time_step, replace(run, seed=seeds[0]))
