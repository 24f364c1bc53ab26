"""What the worker processes do."""

from dataclasses import dataclass, replace
from functools import cache

from lhopt_env.benchmarks.fingerprint import Fingerprint, fingerprint
from lhopt_env.benchmarks.peers import PEERS, RECIPES
from lhopt_env.benchmarks.runs import Outcome, Run
from lhopt_env.benchmarks.steered import play_agent, train_lhopt
from lhopt_env.benchmarks.training import time_peer, train_peer
from lhopt_env.references import file_of, is_reference
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.registry import find_task
from lhopt_env.tasks.task import Task

TIMING_SECONDS = 0.2


@dataclass(frozen=True)
class Description:
    steps: int
    weights: int
    lr: float | None
    fingerprint: Fingerprint


@dataclass(frozen=True)
class Timing:
    """Seconds per step, beside AdamW's from just before and after, so that a change in the machine's load cancels."""

    seconds: float
    adamw_seconds: float


@cache
def load_task(name: str) -> Task:
    """A task with no validation set is judged on fixed training batches."""
    task = find_task(name)
    if task.validation is not None:
        return task
    job = Job(replace(task, fault_rate=0.0), seed=0)
    return replace(task, validation=[job.next_batch() for _ in range(min(task.steps, 50))])


def describe(name: str) -> Description:
    task, source = load_task(name), file_of(name).read_bytes() if is_reference(name) else b""
    weights = sum(weight.numel() for weight in Job(task, seed=0).model.parameters())
    return Description(task.steps, weights, task.lr, fingerprint(task, source))


def _steer(run: Run) -> tuple[Outcome, float]:
    return (train_lhopt if run.kind == "lhopt" else play_agent)(load_task(run.task), run)


def _adamw_seconds(beside: Run) -> float:
    run = Run(beside.task, "adamw", RECIPES["adamw"] | {"lr": 1e-4}, device=beside.device)
    return time_peer(load_task(run.task), run, TIMING_SECONDS)


def execute(run: Run, timed: bool) -> tuple[Outcome, Timing | None]:
    """A steered run is timed whole, since its decisions are not evenly spaced. Peers have `time_step`."""
    if run.kind in PEERS:
        return train_peer(load_task(run.task), run), None
    if not timed:
        return _steer(run)[0], None
    before = _adamw_seconds(run)
    outcome, seconds = _steer(run)
    return outcome, Timing(seconds, (before + _adamw_seconds(run)) / 2)


def time_step(run: Run) -> Timing:
    if run.kind not in PEERS:
        timing = execute(run, timed=True)[1]
        assert timing is not None
        return timing
    before = _adamw_seconds(run)
    if run.kind == "adamw":
        return Timing(before, before)
    seconds = time_peer(load_task(run.task), run, 2 * TIMING_SECONDS)
    return Timing(seconds, (before + _adamw_seconds(run)) / 2)
