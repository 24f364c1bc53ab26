"""`lhopt baselines`: trains and scores the baselines of `LHOptMini-v0`, and an agent of the user's beside them."""

import json
from collections.abc import Callable
from concurrent.futures import as_completed
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field
from tqdm import tqdm

from lhopt_env.agents.workers import open_workers
from lhopt_env.benchmarks import aggregates, controllers, figures
from lhopt_env.benchmarks.controllers import Scorer, episode_score
from lhopt_env.benchmarks.peers import optional
from lhopt_env.benchmarks.policies import load_policies
from lhopt_env.benchmarks.results import made_with
from lhopt_env.benchmarks.tables import NOTHING, Table, markdown, show
from lhopt_env.files import check_new, write_atomically
from lhopt_env.policy.loading import load_agent
from lhopt_env.settings import Settings
from lhopt_env.tasks.mini import SPLITS

FORMAT, YOURS = 1, "yours"
# On each test task, in each run.
EPISODES = 5
THRESHOLDS = np.linspace(-0.25, 1.5, 36).tolist()
# A label, and how to make the scorer. Those without one are trained by reinforcement learning.
METHODS: dict[str, tuple[str, Callable[[], Scorer] | None]] = {
    "neutral": ("Neutral", partial(controllers.handmade, "neutral")),
    "random": ("Random", partial(controllers.handmade, "random")),
    "best-fixed": ("Best fixed", controllers.best_fixed),
    "best-fixed-cooled": ("Best fixed, cooled down", partial(controllers.best_fixed, cooled=True)),
    "hypergradient": ("Hypergradient", controllers.hypergradient),
    "pbt": ("Population-based training", controllers.population_based),
    "ppo": ("PPO", None),
    "sac": ("SAC", None),
    "recurrent-ppo": ("Recurrent PPO", None),
    "shipped-adamw": ("Shipped policy, with AdamW", lambda: partial(episode_score, load_agent("adamw"))),
    "shipped": ("Shipped policy, with its own rule", lambda: partial(episode_score, load_agent("default"))),
}


class BaselineSettings(Settings):
    out: Path
    """The folder for table.md, scores.json, profile.svg and the trained policies."""
    methods: tuple[str, ...] = tuple(METHODS)
    """By default all: neutral, random, best-fixed, best-fixed-cooled, hypergradient, pbt, ppo, sac, recurrent-ppo,
    shipped-adamw, shipped."""
    policy: tuple[str, ...] = ()
    """Your own agent, as a policy file or mine.py:name for each of its training seeds."""
    seeds: int = Field(3, ge=1, le=100)
    """Runs of each method. Each has its own training seed and its own episodes."""
    decisions: int = Field(98_304, ge=1)
    """The training budget. PPO rounds it up to whole rollouts."""
    members: int = Field(16, ge=1)
    """The size of the population to train on. With 1 it is a single environment."""
    workers: int | None = Field(None, ge=1)
    """Worker processes, each with one thread. By default one per core."""
    overwrite: bool = False
    """Replace results that are already in the output folder."""


def _run(settings: BaselineSettings, method: str, run: int) -> tuple[list[float], float | None]:
    """The mean score on each test task, and the seconds of training. Every method meets the same episodes."""
    seconds = None
    if method == YOURS:
        scorer: Scorer = partial(episode_score, load_agent(settings.policy[run]))
    elif (make := METHODS[method][1]) is not None:
        scorer = make()
    else:
        file = settings.out / f"{method}-{run}.safetensors"
        scorer, seconds = controllers.trained(method, run, settings.decisions, settings.members, file)
    seeds = np.arange(len(SPLITS["test"]) * EPISODES).reshape(-1, EPISODES) + run * 2**20
    pairs = zip(SPLITS["test"], seeds.tolist(), strict=True)
    return [float(np.mean([scorer(name, seed) for seed in own])) for name, own in pairs], seconds


def _label(method: str) -> str:
    return "Yours" if method == YOURS else METHODS[method][0]


def table(results: dict[str, dict[str, Any]]) -> Table:
    scores = {method: np.array(result["scores"]) for method, result in results.items()}
    first = next((method for method in (YOURS, "ppo") if method in scores and len(scores) > 1), None)
    rows = []
    for method, own in scores.items():
        seconds = [each for each in results[method]["training_seconds"] if each is not None]
        row = {
            "Method": _label(method),
            "Mean": show(aggregates.mean(own)),
            "Interquartile mean": show(aggregates.interquartile_mean(own)),
            "Worst run": f"{own.mean(1).min():z.2f}",
            "Training, s": f"{max(seconds):.0f}" if seconds else NOTHING,
        }
        if first is not None:
            better = None if method == first else aggregates.probability_of_improvement(scores[first], own)
            row[f"P({_label(first)} is better)"] = show(better)
        rows.append(row)
    note = "Several runs give intervals of 95%, by a bootstrap within each task. The time is the longest run's."
    return Table("Scores on the test split", [*rows[0]], [[*row.values()] for row in rows], [note])


def baselines(settings: BaselineSettings) -> None:
    for method in set(settings.methods) - METHODS.keys():
        raise ValueError(f"Unknown method {method!r}. Choose from: {', '.join(METHODS)}.")
    if "recurrent-ppo" in settings.methods:
        optional("sb3_contrib")
    load_policies(settings.policy)
    runs = dict.fromkeys(settings.methods, settings.seeds) | ({YOURS: len(settings.policy)} if settings.policy else {})
    learners = [method for method in settings.methods if METHODS[method][1] is None]
    policies = [f"{method}-{run}.safetensors" for method in learners for run in range(settings.seeds)]
    check_new(settings.out, ["table.md", "scores.json", "profile.svg", *policies], settings.overwrite)
    with open_workers(settings.workers) as pool:
        jobs = {method: [pool.submit(_run, settings, method, run) for run in range(n)] for method, n in runs.items()}
        for job in tqdm(as_completed(job for own in jobs.values() for job in own), total=sum(runs.values())):
            job.result()
    results = {
        method: dict(zip(("scores", "training_seconds"), zip(*(job.result() for job in own), strict=True), strict=True))
        for method, own in jobs.items()
    }
    about = {"format": FORMAT, "made_with": made_with(), "settings": settings.model_dump(mode="json")}
    content = about | {"tasks": SPLITS["test"], "methods": results}
    write_atomically(settings.out / "scores.json", json.dumps(content).encode())
    write_atomically(settings.out / "table.md", f"{(text := markdown(table(results)))}\n".encode())
    profiles = {_label(m): aggregates.profile(np.array(each["scores"]), THRESHOLDS) for m, each in results.items()}
    write_atomically(settings.out / "profile.svg", figures.profiles(profiles, "score").encode())
    print(f"{text}\n\nWrote table.md, scores.json and profile.svg in {settings.out}")
