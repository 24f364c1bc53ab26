"""Training on two Ray workers against one local worker: `python -m benchmarks.scaling`. It needs two idle cores.

Both go on from the shipped policy, with PPO's updates, through the same cohorts. Each worker has played them once
before, so that starting, capturing and compiling are left out.
"""

import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from lhopt_env.agents.episodes import Episodes, play_cohort
from lhopt_env.agents.plan import make_plan
from lhopt_env.agents.train import Training
from lhopt_env.agents.workers import open_workers
from lhopt_env.policy.network import Policy

FAMILIES = ("family-classification", "family-regression", "family-autoencoder")
COHORTS = 40
# Cohorts per update, as on a cluster. PPO has a fixed cost per update, so a cohort then takes less of its time.
LARGE_BATCH = 64


class _Counted(Training):
    """Ends after a number of cohorts. A budget of episodes would also take them in order, which is not the default."""

    @property
    def progress(self) -> float:
        return min(1, self.tally.cohorts / COHORTS)


def _warm_up(recipe: bytes, policy: Policy) -> list[Episodes]:
    return [play_cohort(recipe, "cpu", policy, index) for index in range(COHORTS)]


def measure(count: int, ray: str | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, open_workers(count, ray) as workers:
        flags = {"out": Path(folder), "start_from": "shampoo", "task": FAMILIES, "cohort_size": 30, "cohorts": 5}
        training = _Counted(make_plan(flags))
        jobs = [workers.submit(_warm_up, training.pickled, training.learner.export()) for _ in range(count)]
        played = [episodes for job in jobs for episodes in job.result()]
        began = time.monotonic(), time.process_time(), workers.busy_seconds
        training.run(workers)
        seconds, learner, busy = time.monotonic() - began[0], time.process_time() - began[1], workers.busy_seconds
        start = time.process_time()
        training.learner.update(list(islice(cycle(played), LARGE_BATCH)), 1, training.tally.updates)
        large = time.process_time() - start
        training.learner.logger.close()
    return {
        "workers": f"{count} {'on Ray' if ray else 'local'}",
        "inner steps / s": round(training.tally.steps / seconds),
        "share of time busy": (busy - began[2]) / (count * seconds),
        "worker s / cohort": (busy - began[2]) / COHORTS,
        "learner s / cohort": learner / COHORTS,
        f"PPO s / cohort, {LARGE_BATCH} at once": large / LARGE_BATCH,
    }


def main() -> None:
    torch.set_num_threads(1)
    local, spread = measure(1, None), measure(2, "local")
    print(tabulate([local, spread], "keys", "github", floatfmt=".3f", intfmt=","))
    print(f"\nTwo Ray workers over one local worker: {spread['inner steps / s'] / local['inner steps / s']:.2f}x")


if __name__ == "__main__":
    main()
