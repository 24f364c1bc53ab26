"""Running the methods on the tasks, and the results that `results.json` holds."""

import asyncio
import math
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from importlib import metadata
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import numpy as np
import psutil
import pydantic_core
from pydantic import Field, TypeAdapter

from lhopt_env.benchmarks import aggregates
from lhopt_env.benchmarks.measure import BudgetSweep, Estimate, Loss, estimate, typical_loss
from lhopt_env.benchmarks.methods import COMPARISONS, METHODS, Bench
from lhopt_env.benchmarks.runs import Outcome
from lhopt_env.benchmarks.suites import split_of

FORMAT = 2
# The speed-ups of a performance profile, from one end of a sweep to the other.
THRESHOLDS = np.geomspace(1 / 8, 8, 49).tolist()
LIBRARIES = (
    *("lhopt-env", "torch", "numpy", "gymnasium"),
    *("schedulefree", "prodigyopt", "pytorch-optimizer", "optuna", "transformers", "stable-baselines3", "sb3-contrib"),
)


@dataclass(frozen=True)
class Scored:
    """One run. It has a `speed_up` where the sweep keeps falling, which is `clipped` if it lies outside it."""

    seed: int
    outcome: Outcome
    speed_up: float | None
    clipped: bool
    loss_ratio: float | None


def _loss_ratios(runs: Sequence[Scored]) -> list[float]:
    """Of all seeds or of none, since the sweep is of all: those that lack one are the best. Divergence still shows."""
    ratios = [run.loss_ratio for run in runs if run.loss_ratio is not None]
    return ratios if len(ratios) == len(runs) or math.inf in ratios else []


@dataclass(frozen=True)
class Entry:
    """One method on one task. `step_time_ratio` is the time of its step over that of AdamW's.

    With several training seeds, `runs` holds the first one's on each scoring seed, then the second one's, and so on.
    """

    settings: dict[str, Any]
    tuning_runs: int
    runs: list[Scored]
    speed_up: Estimate | None
    loss_ratio: Estimate | None
    step_seconds: float | None
    step_time_ratio: float | None

    @property
    def speed_ups(self) -> list[float]:
        return [run.speed_up for run in self.runs if run.speed_up is not None]

    @property
    def loss_ratios(self) -> list[float]:
        return _loss_ratios(self.runs)

    @property
    def diverged(self) -> int:
        return sum(run.outcome.loss is None for run in self.runs)

    @property
    def by_training_seed(self) -> list[list[Scored]]:
        scored = len({run.seed for run in self.runs})
        return [self.runs[first : first + scored] for first in range(0, len(self.runs), scored)]


@dataclass(frozen=True)
class TaskResult:
    name: str
    split: str
    steps: int
    weights: int
    sweep: Annotated[BudgetSweep, Field(alias="ladder")]
    """The alias is its key in `results.json`."""
    no_speed_up: str | None
    overfits: bool
    methods: dict[str, Entry]


@dataclass(frozen=True)
class WorstLoss:
    """The task on which a method's loss is highest over tuned AdamW's, in the geometric mean of its seeds."""

    task: str
    ratio: Loss


@dataclass(frozen=True)
class Summary:
    """One method over all tasks.

    Attributes:
        worst_task: The one with the lowest speed-up.
        worst_loss: Among the tasks that do not overfit.
        worst_overfit_loss: Among those that do.
        loss_ratio: Over the tasks that have no speed-up.
    """

    method: str
    label: str
    speed_up: Estimate | None
    test_speed_up: Estimate | None
    wall_clock_speed_up: Estimate | None
    worst_task: str | None
    worst_speed_up: float | None
    worst_loss: WorstLoss | None
    worst_overfit_loss: WorstLoss | None
    loss_ratio: Estimate | None
    tuning_runs: float
    runs: int
    clipped: int
    diverged: int


@dataclass(frozen=True)
class Comparison:
    """One method's speed-up over another's, paired by task and seed."""

    method: str
    over: str
    ratio: Estimate


@dataclass(frozen=True)
class Aggregate:
    """One method, with each training seed as one run on each task. A method that is not trained has a single run.

    Attributes:
        interquartile_mean: Of the speed-ups, in logs. This and `profile` leave out the tasks that have none.
        policy_is_better: The probability that a run of the policy ends on a lower loss than one of this method.
    """

    method: str
    interquartile_mean: Estimate | None
    profile: aggregates.Profile | None
    policy_is_better: Estimate | None


@dataclass(frozen=True)
class Results:
    title: str
    policy: dict[str, str] | None
    made_with: dict[str, Any]
    summary: list[Summary]
    comparisons: list[Comparison]
    tasks: list[TaskResult]
    over_training_seeds: list[Aggregate] = field(default_factory=list)

    def to_json(self) -> bytes:
        """An infinite loss or ratio, which means that a run diverged, is written as null."""
        content = TypeAdapter(Results).dump_python(self, by_alias=True)
        return pydantic_core.to_json({"format": FORMAT, **content}, inf_nan_mode="null")


def made_with(device: str = "cpu") -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = round(psutil.virtual_memory().total / 2**30)
    hardware = {"processor": processor, "cores": psutil.cpu_count(), "memory_gib": memory, "system": platform.system()}
    if device != "cpu":
        hardware["device"] = device
    return {"versions": versions, "hardware": hardware}


def score(sweep: BudgetSweep, seed: int, outcome: Outcome) -> Scored:
    if sweep.fault is not None:
        return Scored(seed, outcome, None, False, sweep.loss_ratio(outcome.loss))
    loss = outcome.loss
    return Scored(seed, outcome, sweep.speed_up(loss), sweep.is_off(loss), sweep.loss_ratio(loss))


def _estimate(values: Sequence[Sequence[float]]) -> Estimate | None:
    return estimate([seeds for seeds in values if seeds])


async def _entry(benches: Sequence[Bench], task: str, name: str) -> Entry:
    bench, method, runner = benches[0], METHODS[name], benches[0].runner
    seeds = bench.scoring_seeds(task, fresh=method.group == "instrument")
    planned = await asyncio.gather(*(method.plan(each, task) for each in benches))
    timed = bench.timed and method.is_timed
    # A method that does not read the policy's weights plans the same run for every training seed.
    choice, distinct = planned[0], {each.run.key: each.run for each in planned}.values()
    played = await asyncio.gather(*(runner.outcomes(run, seeds, timed) for run in distinct))
    sweep = await bench.sweep(task, outcomes := [outcome for own in played for outcome in own])
    runs = [score(sweep, seed, outcome) for seed, outcome in zip(cycle(seeds), outcomes)]
    seconds = ratio = None
    if timed:
        timing = await runner.timing(choice.run, seeds)
        seconds, ratio = timing.seconds, timing.seconds / timing.adamw_seconds
    speed_up = _estimate([[run.speed_up for run in runs if run.speed_up is not None]])
    loss_ratio = _estimate([_loss_ratios(runs)])
    return Entry(choice.run.settings, choice.tuning_runs, runs, speed_up, loss_ratio, seconds, ratio)


async def judge_task(benches: Sequence[Bench], task: str, methods: Sequence[str]) -> TaskResult:
    """With a `Bench` for each training seed of the policy."""
    bench = benches[0]
    _, entries = await asyncio.gather(
        bench.sweep(task), asyncio.gather(*(_entry(benches, task, name) for name in methods))
    )
    sweep = await bench.sweep(task, [run.outcome for entry in entries for run in entry.runs])
    about = bench.tasks[task]
    by_name = dict(zip(methods, entries, strict=True))
    return TaskResult(task, split_of(task), about.steps, about.weights, sweep, sweep.fault, sweep.overfits, by_name)


def worst_loss(tasks: Sequence[TaskResult], method: str, overfits: bool) -> WorstLoss | None:
    ratios = {task.name: task.methods[method].loss_ratio for task in tasks if task.overfits == overfits}
    each = (WorstLoss(name, ratio.value) for name, ratio in ratios.items() if ratio)
    return max(each, key=lambda worst: worst.ratio, default=None)


def summarise(tasks: Sequence[TaskResult], method: str) -> Summary:
    entries = {task.name: task.methods[method] for task in tasks}
    means = {name: entry.speed_up.value for name, entry in entries.items() if entry.speed_up}
    worst = min(means, key=means.__getitem__, default=None)
    timed = [[s / e.step_time_ratio for s in e.speed_ups] for e in entries.values() if e.step_time_ratio]
    return Summary(
        method=method,
        label=METHODS[method].label,
        speed_up=_estimate([entry.speed_ups for entry in entries.values()]),
        test_speed_up=_estimate([entries[task.name].speed_ups for task in tasks if task.split == "test"]),
        wall_clock_speed_up=_estimate(timed),
        worst_task=worst,
        worst_speed_up=None if worst is None else means[worst],
        worst_loss=worst_loss(tasks, method, overfits=False),
        worst_overfit_loss=worst_loss(tasks, method, overfits=True),
        loss_ratio=_estimate([entries[task.name].loss_ratios for task in tasks if task.no_speed_up]),
        tuning_runs=math.fsum(entry.tuning_runs for entry in entries.values()) / len(entries),
        runs=sum(len(entry.runs) for entry in entries.values()),
        clipped=sum(run.clipped for entry in entries.values() for run in entry.runs),
        diverged=sum(entry.diverged for entry in entries.values()),
    )


def compare(tasks: Sequence[TaskResult]) -> list[Comparison]:
    comparisons = []
    for method, over in COMPARISONS:
        if method in tasks[0].methods and over in tasks[0].methods:
            pairs = [zip(task.methods[method].speed_ups, cycle(task.methods[over].speed_ups)) for task in tasks]
            if ratio := _estimate([[first / second for first, second in seeds] for seeds in pairs]):
                comparisons.append(Comparison(method, over, ratio))
    return comparisons


def over_training_seeds(tasks: Sequence[TaskResult]) -> list[Aggregate]:
    def table(method: str, among: Sequence[TaskResult], value: Callable[[list[Scored]], float]) -> np.ndarray:
        """`[training seeds, tasks]`."""
        return np.array([[*map(value, task.methods[method].by_training_seed)] for task in among]).T

    def lowness(method: str) -> np.ndarray:
        return -table(method, tasks, lambda runs: typical_loss([run.outcome.loss for run in runs]))

    rows, with_speed_up = [], [task for task in tasks if task.no_speed_up is None]
    for method in tasks[0].methods:
        middle = profile = better = None
        if with_speed_up:
            speed_ups = table(method, with_speed_up, lambda runs: geometric_mean(run.speed_up or 1 for run in runs))
            logs = astuple(aggregates.interquartile_mean(np.log(speed_ups)))
            middle = Estimate(*(math.exp(log) for log in logs if log is not None))
            profile = aggregates.profile(speed_ups, THRESHOLDS)
        if method != "policy" and "policy" in tasks[0].methods:
            better = aggregates.probability_of_improvement(lowness("policy"), lowness(method))
        rows.append(Aggregate(method, middle, profile, better))
    return rows
