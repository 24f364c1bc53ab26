"""`lhopt bench`: how much training one untuned run saves, against optimisers that were tuned."""

import asyncio
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator
from tqdm import tqdm

from lhopt_env.agents.workers import open_workers
from lhopt_env.benchmarks.cache import SHIPPED, check_store
from lhopt_env.benchmarks.identity import digest, neighbours_hash, source_hash
from lhopt_env.benchmarks.methods import METHODS, Bench, choose_methods
from lhopt_env.benchmarks.peers import optional
from lhopt_env.benchmarks.policies import load_policies
from lhopt_env.benchmarks.report import render
from lhopt_env.benchmarks.results import Results, compare, judge_task, made_with, over_training_seeds, summarise
from lhopt_env.benchmarks.runner import Runner
from lhopt_env.benchmarks.runs import SCORING_SEEDS
from lhopt_env.benchmarks.suites import SUITES, split_of, suite_of
from lhopt_env.benchmarks.tables import as_markdown
from lhopt_env.devices import usable
from lhopt_env.files import cache_folder, check_new, check_writable, write_atomically
from lhopt_env.policy.agent import Agent
from lhopt_env.references import file_of, is_reference
from lhopt_env.settings import Settings
from lhopt_env.tasks.registry import fixed_tasks


class BenchSettings(Settings):
    """Judge one untuned run of a policy against optimisers that were tuned."""

    out: Path
    """The folder for results.json and report.html."""
    policy: tuple[str, ...] = Field(("default",), min_length=1)
    """A policy file, the name of a shipped policy, or your own agent as mine.py:name. Several are the training seeds
    of one agent. By default the shipped policy."""
    suite: Literal["smoke", "standard", "wild", "far"] | None = None
    """The tasks to run. By default standard, unless tasks are named."""
    task: tuple[str, ...] = ()
    """Tasks to run instead of a suite: built-in names, or mine.py:name. A family gives a few fixed tasks."""
    split: Literal["all", "development", "test"] = "all"
    """The part of the standard or the wild suite to run. Choose between policies on development only."""
    methods: tuple[str, ...] = ()
    """Methods or groups: policy, peers, agents, controls, stress, accumulation, validation, lengths, instrument,
    all. By default the policy and the suite's peers."""
    seeds: int = Field(len(SCORING_SEEDS), ge=1, le=len(SCORING_SEEDS))
    """Seeds to score each method on."""
    wall_clock: bool = True
    """Measure step times, for the speed-up in wall-clock time."""
    workers: int | None = Field(None, ge=1)
    """Worker processes, each with one thread. By default one per core, or one for this machine's GPU."""
    ray: str | None = None
    """Run the workers on Ray: "local" starts one on this machine, and anything else is a cluster's address."""
    device: str = "cpu"
    """Where the runs are made. The stored results are a CPU's, so on a GPU the peers are tuned again."""
    store: Path | None = None
    """Make the peers' runs instead of using those that come with the package, and add them to this folder."""
    overwrite: bool = False
    """Replace results that are already in the output folder."""

    @field_validator("policy", mode="before")
    @classmethod
    def _one_or_several(cls, policy: Any) -> Any:
        return (policy,) if isinstance(policy, str) else policy


def _tasks(settings: BenchSettings) -> list[str]:
    if settings.task and settings.suite:
        raise ValueError("Give either --suite or --task, not both.")
    named = list(dict.fromkeys(fixed_tasks(settings.task or SUITES[settings.suite or "standard"].tasks)))
    tasks = [task for task in named if settings.split in ("all", split_of(task))]
    if not tasks:
        raise ValueError(f"None of the tasks is in the {settings.split} split. Only standard and wild have both.")
    if settings.store and settings.device != "cpu":
        raise ValueError(f"--store is for runs on the CPU, not on {settings.device!r}. They are cached anyway.")
    if settings.store and (own := [task for task in tasks if ":" in task]):
        raise ValueError(f"--store is for built-in tasks, not {own[0]!r}. Its runs are kept in the cache anyway.")
    return tasks


def _methods(settings: BenchSettings, tasks: list[str]) -> list[str]:
    if settings.methods:
        methods = choose_methods(settings.methods)
    else:
        usual = [choose_methods(suite_of(task).methods) for task in tasks]
        methods = [name for name in METHODS if all(name in names for names in usual)]
    for name in methods:
        if package := METHODS[name].needs:
            optional(package)
    return methods


def _prepare_output(settings: BenchSettings, tasks: list[str]) -> None:
    """Fails before the hours of work, not after them."""
    check_writable(cache_folder() / "runs", "The cache, which LHOPT_CACHE moves,")
    if settings.store:
        check_writable(settings.store, "--store")
        for task in tasks:
            check_store(settings.store / f"{task}.json")
    check_new(settings.out, ("results.json", "report.html"), settings.overwrite)


def _named(sources: tuple[str, ...], policies: list[Agent]) -> dict[str, str]:
    return {
        "name": ", ".join(sources),
        "digest": digest(policies[0] if len(policies) == 1 else [*map(digest, policies)]),
    }


async def _judge(
    settings: BenchSettings, runner: Runner, tasks: list[str], methods: list[str], policies: list[Any]
) -> Results:
    descriptions = dict(zip(tasks, await asyncio.gather(*map(runner.open, tasks)), strict=True))
    code = source_hash() + "".join(sorted({neighbours_hash(file_of(p)) for p in settings.policy if is_reference(p)}))
    benches = [Bench(runner, descriptions, p, settings.seeds, code, settings.wall_clock) for p in policies or [None]]
    judged = await asyncio.gather(*(judge_task(benches, task, methods) for task in tasks))
    title = ", ".join(tasks) if settings.task else settings.suite or "standard"
    title += "" if settings.device == "cpu" else f" on {settings.device}"
    return Results(
        title=title if settings.split == "all" else f"{title}, {settings.split} split",
        policy=_named(settings.policy, policies) if policies else None,
        made_with=made_with(settings.device),
        summary=[summarise(judged, method) for method in methods],
        comparisons=compare(judged),
        tasks=judged,
        over_training_seeds=over_training_seeds(judged) if len(policies) > 1 else [],
    )


def run_benchmark(settings: BenchSettings, pool: Executor) -> Results:
    tasks = _tasks(settings)
    methods = _methods(settings, tasks)
    policies = load_policies(settings.policy) if any(METHODS[name].needs_policy for name in methods) else []
    _prepare_output(settings, tasks)
    # Grids widen as results come in, so the total grows and no time remaining can be told.
    layout = "{n_fmt} jobs done of {total_fmt} known so far [{elapsed}]"
    with tqdm(total=0, bar_format=layout, mininterval=1) as progress:
        runner = Runner(pool, cache_folder() / "runs", None if settings.store else SHIPPED, progress, settings.device)
        results = asyncio.run(_judge(settings, runner, tasks, methods, policies))
    write_atomically(settings.out / "results.json", results.to_json())
    write_atomically(settings.out / "report.html", render(results).encode())
    if settings.store:
        for task, cache in runner.caches.items():
            cache.ship(settings.store / f"{task}.json", results.made_with)
    return results


def bench(settings: BenchSettings) -> None:
    count = settings.workers
    # A cluster's head need not have the device. Workers that share one would spoil each other's timings.
    if settings.ray is None and usable(settings.device) != "cpu":
        count = count or 1
    with open_workers(count, settings.ray, tasks=(*settings.task, *settings.policy), device=settings.device) as pool:
        results = run_benchmark(settings, pool)
    print(as_markdown(results))
    print(f"\nWrote {settings.out / 'results.json'} and {settings.out / 'report.html'}")
