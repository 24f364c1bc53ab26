"""Training on two Ray workers against one local worker: `python -m benchmarks.scaling`. It needs two idle cores.

Both go on from the shipped policy, with PPO's updates, through the same cohorts. Each worker has played them once
before, so that starting, capturing and compiling are left out.
"""

import tempfile
import time
from concurrent.futures import wait
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from agents.episodes import play_cohort
from agents.recipe import Recipe
from agents.train import Training, resolve
from agents.workers import open_workers

FAMILIES = ("family-classification", "family-regression", "family-autoencoder")
COHORTS = 40


class _Counted(Training):
    """Ends after a number of cohorts. A budget of episodes would also take them in order, which is not the default."""

    @property
    def progress(self) -> float:
        return min(1, self.tally.cohorts / COHORTS)


def _warm_up(recipe: Recipe, weights: dict[str, Any]) -> None:
    for index in range(COHORTS):
        play_cohort(recipe, "cpu", weights, index)


def measure(count: int, ray: str | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, open_workers(count, ray) as workers:
        flags = {"out": Path(folder), "start_from": "shampoo", "task": FAMILIES, "cohort_size": 15, "cohorts": 5}
        training = _Counted(*resolve(flags))
        jobs = [workers.submit(_warm_up, training.recipe, training.learner.policy.export()) for _ in range(count)]
        for job in wait(jobs).done:
            job.result()
        began = time.monotonic(), time.process_time(), workers.busy_seconds
        training.run(workers)
        seconds, learner, busy = time.monotonic() - began[0], time.process_time() - began[1], workers.busy_seconds
        training.learner.logger.close()
    return {
        "workers": f"{count} {'on Ray' if ray else 'local'}",
        "inner steps / s": round(training.tally.steps / seconds),
        "share of time busy": (busy - began[2]) / (count * seconds),
        "worker s / cohort": (busy - began[2]) / COHORTS,
        "learner s / cohort": learner / COHORTS,
    }


def main() -> None:
    torch.set_num_threads(1)
    local, spread = measure(1, None), measure(2, "local")
    print(tabulate([local, spread], "keys", "github", floatfmt=".3f", intfmt=","))
    print(f"\nTwo Ray workers over one local worker: {spread['inner steps / s'] / local['inner steps / s']:.2f}x")
    print(f"One learner keeps up with {spread['worker s / cohort'] / spread['learner s / cohort']:.0f} such workers.")


if __name__ == "__main__":
    main()
