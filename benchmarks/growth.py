"""How time and memory grow with members, steps and episodes: `python -m benchmarks.growth`."""

import dataclasses
import time
from statistics import fmean

import gymnasium as gym
import numpy as np
import psutil
import torch
from tabulate import tabulate

from lhopt_env.tasks.registry import find_task

DECISIONS = 4


def measure(members: int, steps: int, episodes: int) -> tuple[float, float, float]:
    """CPU seconds, and resident MB after the first episode and after the last. The one-off capture is left out."""
    task = dataclasses.replace(find_task("digits-mlp"), steps=steps)
    envs = gym.make_vec("lhopt_env:LHOpt-v0", members, task=task, decisions=DECISIONS)
    envs.reset(seed=0)
    actions = np.tile(envs.neutral_action, (members, 1))  # type: ignore[attr-defined]
    start, resident = time.process_time(), []
    for _ in range(episodes):
        for _ in range(DECISIONS):
            envs.step(actions)
        resident.append(psutil.Process().memory_info().rss / 1e6)
    return time.process_time() - start, resident[0], resident[-1]


def main() -> None:
    torch.set_num_threads(1)
    sizes = ((64, 40, 2), (64, 400, 2), (64, 40, 20), (640, 40, 2))
    rows = []
    for size in sizes[1:]:
        # The smallest is run around each of the others, and for as long, so that both meet the same disturbances.
        before = [measure(*sizes[0])[0] for _ in range(5)]
        seconds, *memory = measure(*size)
        smallest = fmean([*before, *(measure(*sizes[0])[0] for _ in range(5))])
        rows.append((*size, seconds, seconds / smallest, *memory))
    many = (2, 5, 1000)
    seconds, *memory = measure(*many)
    headers = ("members", "steps", "episodes", "CPU seconds", f"over {sizes[0]}", "MB first", "MB last")
    print(tabulate([*rows, (*many, seconds, None, *memory)], headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
