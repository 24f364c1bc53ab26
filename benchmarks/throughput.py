"""Inner steps per second on one core: `python -m benchmarks.throughput [--wide]`.

Whole episodes are timed, with their reset, their statistics and the default reward's validation at each decision.
`--wide` adds an MLP of 100,000 weights.
"""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from tabulate import tabulate
from torch.utils._python_dispatch import TorchDispatchMode

from agents.workers import prepare_process
from benchmarks.timing import interleaved
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.models import mlp
from lhopt_env.tasks.registry import find_task
from lhopt_env.tasks.task import Task

SUITE = ("digits-mlp", "digits-conv", "docs-gru", "docs-transformer")
MEMBERS = 64
DECISIONS = 32


def bare_loop(task: Task) -> None:
    job = Job(task, 0)
    optimizer = torch.optim.AdamW(job.model.parameters())
    for _ in range(task.steps):
        optimizer.zero_grad()
        job.loss(job.next_batch()).backward()
        torch.nn.utils.clip_grad_norm_(job.model.parameters(), 1.0)
        optimizer.step()


def episode(env: Any, action: np.ndarray, resets_itself: bool = True) -> Callable[[], None]:
    env.reset()

    def play() -> None:
        for _ in range(DECISIONS):
            env.step(action)
        if not resets_itself:
            env.reset()

    return play


def _one_thread_env(task: Task) -> gym.Env[Any, Any]:
    prepare_process()
    return gym.make("lhopt_env:LHOpt-v0", task=task)


class Products(TorchDispatchMode):
    """Notes the shapes of the matrix products that run inside."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: dict[tuple[Any, ...], int] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.ops.aten.bmm.default, torch.ops.aten.mm.default):
            key = (args[0].shape, args[1].shape)
            self.shapes[key] = self.shapes.get(key, 0) + 1
        return function(*args, **(kwargs or {}))

    def seconds(self) -> float:
        """Of the same products alone, each on contiguous operands that stay in the cache."""
        calls = {str(key): partial(torch.matmul, *map(torch.rand, key)) for key in self.shapes}
        times = interleaved({name: partial(_repeat, call, 5) for name, call in calls.items()}, 5)
        return sum(count * times[str(key)] / 5 for key, count in self.shapes.items())


def _repeat(call: Callable[[], object], times: int) -> None:
    for _ in range(times):
        call()


def measure(task: Task, rounds: int, with_sb3: bool) -> dict[str, Any]:
    single = gym.make("lhopt_env:LHOpt-v0", task=task)
    neutral = single.get_wrapper_attr("neutral_action")
    population = episode(gym.make_vec("lhopt_env:LHOpt-v0", MEMBERS, task=task), np.tile(neutral, (MEMBERS, 1)))
    contestants: dict[str, Callable[[], object]] = {
        "bare loop": partial(bare_loop, task),
        "single": episode(single, neutral, False),
        "terminal": episode(gym.make("lhopt_env:LHOpt-v0", task=task, reward="terminal"), neutral, False),
        "population": population,
    }
    vectors = [kind([partial(_one_thread_env, task)] * 2) for kind in (DummyVecEnv, SubprocVecEnv) if with_sb3]
    contestants |= {type(vector).__name__: episode(vector, np.tile(neutral, (2, 1))) for vector in vectors}
    bare_loop(dataclasses.replace(task, steps=5))
    with Products() as products:
        population()
    seconds = interleaved(contestants, rounds)
    for vector in vectors:
        vector.close()
    members = {"bare loop": 1, "single": 1, "terminal": 1, "population": MEMBERS}
    rates = {name: members.get(name, 2) * task.steps / time for name, time in seconds.items()}
    return {
        "task": task.name,
        "weights": sum(parameter.numel() for parameter in Job(task, 0).model.parameters()),
        **{name: round(rate) for name, rate in rates.items() if name != "terminal"},
        "step / bare": seconds["terminal"] / seconds["bare loop"],
        "with validation / bare": seconds["single"] / seconds["bare loop"],
        "population / single": rates["population"] / rates["single"],
        "share of the limit": products.seconds() / seconds["population"],
    }


def main() -> None:
    torch.set_num_threads(1)
    rows = [measure(find_task(name), rounds=2, with_sb3=name == SUITE[0]) for name in SUITE]
    mean = geometric_mean(row["population / single"] for row in rows)
    if "--wide" in sys.argv:
        large = partial(mlp, (64, 288, 288, 10))
        rows.append(
            measure(dataclasses.replace(find_task(SUITE[0]), model=large, steps=100, name="wide MLP"), 1, False)
        )
    print(tabulate(rows, "keys", "github", floatfmt=".2f", intfmt=","))
    print(f"\nPopulation over single, geometric mean of the first {len(SUITE)}: {mean:.1f}x")


if __name__ == "__main__":
    main()
