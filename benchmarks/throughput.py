"""Inner steps per second on one core: `python -m benchmarks.throughput`.

Whole episodes are timed, with their reset, their statistics and the default reward's validation at each decision.
"""

import argparse
import dataclasses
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

from lhopt_env.agents.workers import prepare_process
from lhopt_env.benchmarks.timing import interleaved
from lhopt_env.devices import synchronize, usable
from lhopt_env.env.scores import SCORED
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.mini import SPLITS
from lhopt_env.tasks.models import mlp
from lhopt_env.tasks.registry import find_task
from lhopt_env.tasks.task import Task

SUITE = ("digits-mlp", "digits-conv", "docs-gru", "docs-transformer")
MEMBERS = 64
DECISIONS = 32


def bare_loop(task: Task, device: str) -> None:
    job = Job(task, 0, device)
    optimizer = torch.optim.AdamW(job.model.parameters())
    for _ in range(task.steps):
        optimizer.zero_grad()
        job.loss(job.next_batch()).backward()
        torch.nn.utils.clip_grad_norm_(job.model.parameters(), 1.0)
        optimizer.step()
    synchronize(device)


def episode(env: Any, action: np.ndarray, resets_itself: bool = True) -> Callable[[], None]:
    env.reset()

    def play() -> None:
        for _ in range(DECISIONS):
            env.step(action)
        if not resets_itself:
            env.reset()

    return play


def _one_thread_env(**settings: Any) -> gym.Env[Any, Any]:
    prepare_process()
    return gym.make("lhopt_env:LHOpt-v0", **settings)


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

    def seconds(self, device: str) -> float:
        """Of the same products alone, each on contiguous operands that stay in the cache."""
        calls = {str(key): partial(torch.matmul, *(torch.rand(s, device=device) for s in key)) for key in self.shapes}
        times = interleaved({name: partial(_repeat, call, 5, device) for name, call in calls.items()}, 5)
        return sum(count * times[str(key)] / 5 for key, count in self.shapes.items())


def _repeat(call: Callable[[], object], times: int, device: str) -> None:
    for _ in range(times):
        call()
    synchronize(device)


def measure(task: Task, rounds: int, with_sb3: bool, members: int, **options: Any) -> dict[str, Any]:
    settings, device = {"task": task, **options}, options["device"]
    single = gym.make("lhopt_env:LHOpt-v0", **settings)
    neutral = single.get_wrapper_attr("neutral_action")
    variants: dict[str, dict[str, Any]] = {"population": {}, "not compiled": {"compile": False}}
    populations = {
        name: episode(gym.make_vec("lhopt_env:LHOpt-v0", members, **settings, **more), np.tile(neutral, (members, 1)))
        for name, more in variants.items()
    }
    contestants: dict[str, Callable[[], object]] = {
        "bare loop": partial(bare_loop, task, device),
        "single": episode(single, neutral, False),
        "terminal": episode(gym.make("lhopt_env:LHOpt-v0", **settings, reward="terminal"), neutral, False),
        **populations,
    }
    vectors = [kind([partial(_one_thread_env, **settings)] * 2) for kind in (DummyVecEnv, SubprocVecEnv) if with_sb3]
    contestants |= {type(vector).__name__: episode(vector, np.tile(neutral, (2, 1))) for vector in vectors}
    bare_loop(dataclasses.replace(task, steps=5), device)
    # Compiled products do not pass through torch.
    with Products() as products:
        populations["not compiled"]()
    seconds, limit = interleaved(contestants, rounds), products.seconds(device)
    for vector in vectors:
        vector.close()
    sizes = {"bare loop": 1, "single": 1, "terminal": 1} | dict.fromkeys(populations, members)
    rates = {name: sizes.get(name, 2) * task.steps / time for name, time in seconds.items()}
    return {
        "task": task.name,
        "weights": sum(parameter.numel() for parameter in Job(task, 0).model.parameters()),
        **{name: round(rate) for name, rate in rates.items() if name != "terminal"},
        "step / bare": seconds["terminal"] / seconds["bare loop"],
        "with validation / bare": seconds["single"] / seconds["bare loop"],
        "population / single": rates["population"] / rates["single"],
        "not compiled / single": rates["not compiled"] / rates["single"],
        "share of the limit": limit / seconds["population"],
        "share, not compiled": limit / seconds["not compiled"],
    }


def mini() -> str:
    """Decisions a second of one `LHOptMini-v0`, resets included, in turns with a bare loop that shows the machine."""
    task, envs = find_task(SUITE[0]), {split: gym.make("LHOptMini-v0", split=split) for split in SPLITS}

    def each_task(env: Any) -> None:
        for name in env.unwrapped.task_names:
            env.reset(options={"task": name})
            while not env.step(env.unwrapped.neutral_action)[2]:
                pass

    contestants = {split: partial(each_task, env) for split, env in envs.items()}
    seconds = interleaved(contestants | {"bare": partial(bare_loop, task, "cpu")}, 3)
    train, test = (len(SPLITS[split]) * SCORED["decisions"] / seconds[split] for split in SPLITS)
    return (
        f"A second: {train:.0f} decisions on train, {test:.0f} on test; {task.steps / seconds['bare']:.0f} bare steps."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wide", action="store_true", help="add an MLP of 100,000 weights")
    parser.add_argument("--mini", action="store_true", help="time one LHOptMini-v0 instead")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--members", type=int, default=MEMBERS)
    parser.add_argument("--rule", default="adamw")
    options = vars(parser.parse_args())
    wide, on_cpu = options.pop("wide"), usable(options["device"]) == "cpu"
    torch.set_num_threads(1)
    if options.pop("mini"):
        return print(mini())
    rows = [measure(find_task(name), 2, on_cpu and name == SUITE[0], **options) for name in SUITE]
    mean, plain = (geometric_mean(row[f"{name} / single"] for row in rows) for name in ("population", "not compiled"))
    if wide:
        large = partial(mlp, (64, 288, 288, 10))
        task = dataclasses.replace(find_task(SUITE[0]), model=large, steps=100, name="wide MLP")
        rows.append(measure(task, 1, False, **options))
    print(tabulate(rows, "keys", "github", floatfmt=".2f", intfmt=","))
    print(f"\nPopulation over single, geometric mean of the first {len(SUITE)}: {mean:.1f}x; not compiled {plain:.1f}x")


if __name__ == "__main__":
    main()
