"""What the worker processes do."""

import copy
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from benchmarks.fingerprint import Fingerprint, fingerprint
from benchmarks.peers import PEERS
from benchmarks.runs import Outcome, Run
from benchmarks.steered import play_agent, train_lhopt
from benchmarks.training import time_peer, train_peer
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.registry import find_task
from lhopt_env.tasks.task import Task

TIMING_SECONDS = 0.6


@dataclass(frozen=True)
class Description:
    steps: int
    weights: int
    lr: float | None
    fingerprint: Fingerprint


@cache
def load_task(name: str) -> Task:
    """A task with no validation set is judged on fixed training batches."""
    task = find_task(name)
    if task.validation is not None:
        return task
    job = Job(replace(task, fault_rate=0.0), seed=0)
    return replace(task, validation=[job.next_batch() for _ in range(min(task.steps, 50))])


def describe(name: str) -> Description:
    task, file = load_task(name), name.rpartition(":")[0]
    source = Path(file).read_bytes() if file.endswith(".py") else b""
    weights = sum(weight.numel() for weight in Job(task, seed=0).model.parameters())
    return Description(task.steps, weights, task.lr, fingerprint(task, source))


def _steer(run: Run) -> tuple[Outcome, float]:
    # A recurrent policy or a replay has state, and each run must start it afresh.
    run = replace(run, policy=copy.deepcopy(run.policy))
    return (train_lhopt if run.kind == "lhopt" else play_agent)(load_task(run.task), run)


def execute(run: Run) -> tuple[Outcome, float | None]:
    """The outcome and, for a steered run, the seconds that a step took."""
    return (train_peer(load_task(run.task), run), None) if run.kind in PEERS else _steer(run)


def step_seconds(run: Run) -> float:
    """A steered run is timed whole, since its decisions are not evenly spaced."""
    return time_peer(load_task(run.task), run, TIMING_SECONDS) if run.kind in PEERS else _steer(run)[1]
