"""The plain training loop of a peer."""

import math
import time
from collections.abc import Sequence

import numpy as np

from lhopt_env.benchmarks.peers import PEERS
from lhopt_env.benchmarks.runs import Outcome, Run
from lhopt_env.devices import synchronize
from lhopt_env.tasks.job import Job, compute_loss
from lhopt_env.tasks.task import Task

CURVE_POINTS = 24
MAX_CONSECUTIVE_INVALID = 10


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def curve(losses: Sequence[float], end: float = 1.0) -> list[list[float]]:
    """The mean of the finite losses in each of a few equal spans of a run that got as far as `end`."""
    points = []
    for span in np.array_split(np.arange(len(losses)), CURVE_POINTS):
        if finite := [losses[step] for step in span if math.isfinite(losses[step])]:
            points.append([rounded(end * (span[-1] + 1) / len(losses)), rounded(sum(finite) / len(finite))])
    return points


def finite_or_none(loss: float) -> float | None:
    return loss if math.isfinite(loss) else None


def train_peer(task: Task, run: Run) -> Outcome:
    """A batch whose gradient is not finite is dropped, as LHOpt drops it. Too many in a row are divergence."""
    job, steps = Job(task, run.seed, run.device), max(1, round(task.steps * run.budget))
    peer = PEERS[run.kind](job.model, steps, run.settings)
    buffers = list(job.model.buffers()) if task.fault_rate else []
    losses, invalid = [], 0
    with job.randomness:
        for step in range(steps):
            kept = [buffer.clone() for buffer in buffers]
            loss = job.loss(job.next_batch())
            loss.backward()
            losses.append(loss.item())
            invalid = 0 if peer.step(step) else invalid + 1
            if invalid > MAX_CONSECUTIVE_INVALID:
                return Outcome(None, curve(losses, step / steps))
            if invalid:
                for buffer, clean in zip(buffers, kept, strict=True):
                    buffer.copy_(clean)
        peer.finish(lambda: compute_loss(task, job.model, job.feed.draw(), job.device))
    return Outcome(finite_or_none(job.validate()), curve(losses))


def time_peer(task: Task, run: Run, seconds: float) -> float:
    """The mean time of a whole step, over the start of the run. The first steps allocate, and are left out."""
    job = Job(task, run.seed, run.device)
    peer = PEERS[run.kind](job.model, task.steps, run.settings)
    ends: list[float] = []
    with job.randomness:
        while len(ends) < 8 or ends[-1] - ends[2] < seconds:
            job.loss(job.next_batch()).backward()
            peer.step(len(ends) % task.steps)
            synchronize(job.device)
            ends.append(time.perf_counter())
    return (ends[-1] - ends[2]) / (len(ends) - 3)
