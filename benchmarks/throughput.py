"""Inner steps per second on one core: `python -m benchmarks.throughput`.

Whole episodes are timed, with their reset, their statistics and the default reward's validation at each decision.
"""

import argparse
import dataclasses
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tabulate import tabulate

from lhopt_env.benchmarks.timing import in_turns, seconds_of
from lhopt_env.devices import usable
from lhopt_env.env.scores import SCORED
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.mini import SPLITS
from lhopt_env.tasks.models import mlp
from lhopt_env.tasks.registry import find_task
from lhopt_env.tasks.task import Task

SUITE = ("digits-mlp", "digits-conv", "docs-gru", "docs-transformer")


def bare_loop(task: Task, device: str) -> None:
    job = Job(task, 0, device)
    optimizer = torch.optim.AdamW(job.model.parameters())
    for _ in range(task.steps):
        optimizer.zero_grad()
        job.loss(job.next_batch()).backward()
        torch.nn.utils.clip_grad_norm_(job.model.parameters(), 1.0)
        optimizer.step()


def episodes(env: Any) -> Callable[[], None]:
    """A function that plays one episode of each member, with one reset. The first, which compiles, is played here."""
    neutral, is_vector = env.unwrapped.neutral_action, isinstance(env, gym.vector.VectorEnv)
    action = np.tile(neutral, (env.num_envs, 1)) if is_vector else neutral

    def play() -> None:
        ended = np.False_
        while not ended.all():
            ended = ended | np.logical_or(*env.step(action)[2:4])
        if not is_vector:
            env.reset()

    env.reset()
    play()
    return play


def medians(works: dict[str, Callable[[], None]], turns: int, device: str = "cpu") -> dict[str, float]:
    times = in_turns({name: partial(seconds_of, work, device) for name, work in works.items()}, turns)
    return {name: median(seconds) for name, seconds in times.items()}


def measure(task: Task, turns: int, id: str, members: int, **options: Any) -> dict[str, Any]:
    settings, device = {"task": task, **options}, options["device"]
    bare_loop(dataclasses.replace(task, steps=5), device)
    singles: dict[str, Callable[[], None]] = {
        "bare loop": partial(bare_loop, task, device),
        "single": episodes(gym.make(id, **settings)),
        "no validation": episodes(gym.make(id, **settings, reward="terminal")),
    }
    populations = {
        "population": episodes(gym.make_vec(id, members, **settings)),
        "not compiled": episodes(gym.make_vec(id, members, **settings, compile=False)),
    }
    seconds = medians(singles | populations, turns, device)
    rates = {name: (members if name in populations else 1) * task.steps / time for name, time in seconds.items()}
    return {
        "task": task.name,
        "weights": sum(parameter.numel() for parameter in Job(task, 0).model.parameters()),
        **{name: round(rate) for name, rate in rates.items()},
        **{f"{name} / single": rates[name] / rates["single"] for name in populations},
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
    seconds = medians({**contestants, "bare": partial(bare_loop, task, "cpu")}, 3)
    train, test = (len(SPLITS[split]) * SCORED["decisions"] / seconds[split] for split in SPLITS)
    return (
        f"A second: {train:.0f} decisions on train, {test:.0f} on test; {task.steps / seconds['bare']:.0f} bare steps."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wide", action="store_true", help="add an MLP of 100,000 weights")
    parser.add_argument("--mini", action="store_true", help="time one LHOptMini-v0 instead")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--members", type=int, default=64)
    parser.add_argument("--id", default="LHOpt-v2")
    parser.add_argument("--rule", default=argparse.SUPPRESS, help="by default that of the id")
    options = vars(parser.parse_args())
    wide, options["device"] = options.pop("wide"), usable(options["device"])
    torch.set_num_threads(1)
    if options.pop("mini"):
        return print(mini())
    rows = [measure(find_task(name), 2, **options) for name in SUITE]
    mean, plain = (geometric_mean(row[f"{name} / single"] for row in rows) for name in ("population", "not compiled"))
    if wide:
        large = partial(mlp, (64, 288, 288, 10))
        task = dataclasses.replace(find_task(SUITE[0]), model=large, steps=100, name="wide MLP")
        rows.append(measure(task, 1, **options))
    print(tabulate(rows, "keys", "github", floatfmt=".2f", intfmt=","))
    print(f"\nPopulation over single, geometric mean of the first {len(SUITE)}: {mean:.1f}x; not compiled {plain:.1f}x")


if __name__ == "__main__":
    main()
