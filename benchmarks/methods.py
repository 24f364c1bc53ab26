"""The methods that a benchmark compares. Each chooses, for a task, the run that is scored."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, geometric_mean
from typing import Any

import cloudpickle

from lhopt_env.benchmarks.identity import digest, source_hash
from lhopt_env.benchmarks.measure import BUDGETS, BudgetSweep, typical_loss
from lhopt_env.benchmarks.peers import RECIPES
from lhopt_env.benchmarks.runner import Runner
from lhopt_env.benchmarks.runs import FRESH_SEEDS, Outcome, Run
from lhopt_env.benchmarks.steered import FixedAccumulation, Replay, average_moves
from lhopt_env.benchmarks.suites import suite_of
from lhopt_env.benchmarks.tuning import at_rate, mean_loss, nearest_index, search, tune_rate, widen
from lhopt_env.benchmarks.worker import Description
from lhopt_env.names import unknown
from lhopt_env.optim.settings import MOST_ACCUMULATION
from lhopt_env.policy.agent import Agent

UPDATE_COST = 4.0


@dataclass(frozen=True)
class Choice:
    run: Run
    tuning_runs: int = 0


@dataclass(frozen=True)
class Bench:
    """What all methods share.

    Attributes:
        seeds: How many of the scoring seeds are used.
        code: A hash of the source that a steered run executes, ours and the user's.
        timed: Whether the wall-clock time of the policy and its peers is measured.
    """

    runner: Runner
    tasks: dict[str, Description]
    policy: Any
    seeds: int
    code: str
    timed: bool

    async def tuned(self, run: Run, start: float) -> Choice:
        return Choice(*await tune_rate(self.runner, run, start, suite_of(run.task).tuning_seeds))

    async def adamw(self, task: str, budget: float = 1.0) -> Choice:
        """One run of the budget sweep. Its grid starts at the best rate of the next budget towards 1x."""
        start = self.first_rate(task)
        if budget != 1:
            start = (await self.adamw(task, budget / 2 if budget > 1 else budget * 2)).run.settings["lr"]
        return await self.tuned(Run(task, "adamw", RECIPES["adamw"], budget=budget), start)

    def first_rate(self, task: str) -> float:
        return self.tasks[task].lr or suite_of(task).start

    async def sweep(self, task: str, outcomes: Sequence[Outcome] = ()) -> BudgetSweep:
        """Over the suite's budgets, for the seeds that are scored. If one of `outcomes` beats it, over `BUDGETS`."""
        at_one = await self.runner.outcomes((await self.adamw(task)).run, self.scoring_seeds(task))
        reference = typical_loss([outcome.loss for outcome in at_one])
        sweep = (await self.sweep_over(task, suite_of(task).budgets)).through(reference)
        beaten = any(outcome.loss is not None and outcome.loss < sweep.losses[-1] for outcome in outcomes)
        return (await self.sweep_over(task, BUDGETS)).through(reference) if beaten and sweep.fault is None else sweep

    async def sweep_over(self, task: str, budgets: Sequence[float]) -> BudgetSweep:
        """On all of the suite's scoring seeds, however many are scored."""
        suite = suite_of(task)

        async def at(budget: float) -> tuple[float, float]:
            run = (await self.adamw(task, budget)).run
            outcomes = await self.runner.outcomes(run, suite.scoring_seeds)
            return run.settings["lr"], typical_loss([outcome.loss for outcome in outcomes])

        rates, losses = zip(*await asyncio.gather(*map(at, budgets)), strict=True)
        return BudgetSweep(budgets, rates, losses)

    def scoring_seeds(self, task: str, fresh: bool = False) -> tuple[int, ...]:
        seeds = suite_of(task).scoring_seeds[: self.seeds]
        return FRESH_SEEDS[: len(seeds)] if fresh else seeds

    def steered(self, task: str, policy: Agent | None, **settings: Any) -> Run:
        """With no `policy`, the run has only the settings of the one that is judged."""
        keywords = {"policy": policy, **(self.policy.settings if policy is None else {})}
        identity = {"unsteered" if policy is None else "policy": digest(keywords), "code": self.code}
        return Run(task, "lhopt", identity | settings, keywords=cloudpickle.dumps(keywords))


Plan = Callable[[Bench, str], Awaitable[Choice]]


async def _policy(bench: Bench, task: str, budget: float = 1.0, **settings: Any) -> Choice:
    return Choice(replace(bench.steered(task, bench.policy, **settings), budget=budget))


async def _untuned(bench: Bench, task: str, kind: str, **settings: Any) -> Choice:
    return Choice(Run(task, kind, RECIPES[kind] | settings))


async def _tuned(bench: Bench, task: str, kind: str, over_adamw: float, budget: float = 1.0) -> Choice:
    """The grid starts at a multiple of AdamW's best rate, which saves runs."""
    start = over_adamw * (await bench.adamw(task)).run.settings["lr"]
    return await bench.tuned(Run(task, kind, RECIPES[kind], budget=budget), start)


async def _sgd(bench: Bench, task: str) -> Choice:
    return await bench.tuned(Run(task, "sgd", RECIPES["sgd"]), start=0.25)


async def _optuna(bench: Bench, task: str) -> Choice:
    first = Run(task, "adamw", RECIPES["adamw"] | {"lr": bench.first_rate(task)})
    return Choice(*await search(bench.runner, first, suite_of(task).tuning_seeds))


async def _agent(bench: Bench, task: str, agent: str) -> Choice:
    return Choice(Run(task, "agent", {"agent": agent, "code": source_hash()}))


async def _rule_untuned(bench: Bench, task: str) -> Choice:
    return Choice(bench.steered(task, None))


async def _rule_tuned(bench: Bench, task: str) -> Choice:
    return await bench.tuned(bench.steered(task, None), (await bench.adamw(task)).run.settings["lr"])


async def _off_by(bench: Bench, task: str, factor: float) -> Choice:
    return await _policy(bench, task, lr=factor * (await bench.adamw(task)).run.settings["lr"])


async def _rule_single_rate(bench: Bench, task: str) -> Choice:
    async def on_task(name: str, index: int) -> tuple[float, float]:
        outcomes = await bench.runner.outcomes(at_rate(bench.steered(name, None), index), suite_of(name).tuning_seeds)
        sweep, loss = await bench.sweep_over(name, suite_of(name).budgets), mean_loss(outcomes)
        if sweep.fault is not None:
            return sweep.excess(loss), loss
        return -fmean(math.log(sweep.speed_up(outcome.loss)) for outcome in outcomes), sweep.excess(loss)

    async def cost(index: int) -> tuple[float, float]:
        """Minus the log speed-ups. Those are clipped at the sweeps' ends, where the losses still tell rates apart."""
        shortfalls, losses = zip(*await asyncio.gather(*(on_task(name, index) for name in bench.tasks)), strict=True)
        return sum(shortfalls), sum(losses)

    # Far below the best rate, noise makes dips that would end the search. It starts where `rule-tuned` does on average.
    tuned = await asyncio.gather(*map(bench.adamw, bench.tasks))
    best, costs = await widen(cost, nearest_index(geometric_mean(choice.run.settings["lr"] for choice in tuned)))
    return Choice(at_rate(bench.steered(task, None), best), len(costs) * len(suite_of(task).tuning_seeds))


async def _open_loop(bench: Bench, task: str) -> Choice:
    async def played(name: str) -> list[Outcome]:
        return await bench.runner.outcomes(bench.steered(name, bench.policy), bench.scoring_seeds(name), bench.timed)

    everywhere = [outcome for outcomes in await asyncio.gather(*map(played, bench.tasks)) for outcome in outcomes]
    longest = max(await played(task), key=lambda outcome: len(outcome.decisions))
    moves = average_moves(everywhere, longest, bench.policy)
    return Choice(bench.steered(task, Replay(bench.policy.settings, moves)))


async def _fixed_accumulation(bench: Bench, task: str) -> Choice:
    seeds = suite_of(task).tuning_seeds

    def run(index: int) -> Run:
        return bench.steered(task, FixedAccumulation(bench.policy), update_cost=UPDATE_COST, accumulation=2**index)

    async def cost(index: int) -> float:
        return mean_loss(await bench.runner.outcomes(run(index), seeds))

    best, costs = await widen(cost, start=1, lowest=0, highest=int(math.log2(MOST_ACCUMULATION)))
    return Choice(run(best), len(costs) * len(seeds))


async def _twice(bench: Bench, task: str) -> Choice:
    return await bench.adamw(task, budget=2.0)


@dataclass(frozen=True)
class Method:
    label: str
    group: str
    plan: Plan
    needs: str | None = None

    @property
    def needs_policy(self) -> bool:
        return self.group in ("policy", "controls", "stress", "accumulation", "lengths", "validation")

    @property
    def is_timed(self) -> bool:
        return self.group in ("policy", "peers", "agents")


def _at_a_share(name: str, budget: float) -> dict[str, Method]:
    """Three ways to a model after a share of the task's steps."""
    free = partial(_tuned, kind="schedule-free", over_adamw=2, budget=budget)
    return {
        f"policy-{name}": Method(f"Policy, a {name} of the steps", "lengths", partial(_policy, budget=budget)),
        f"open-{name}": Method(
            f"Policy, open-ended, a {name}", "lengths", partial(_policy, budget=budget, planned=None)
        ),
        f"schedule-free-{name}": Method(f"Schedule-Free AdamW, tuned, a {name}", "lengths", free, "schedulefree"),
    }


METHODS = {
    "policy": Method("Policy", "policy", _policy),
    "adamw-1e-3": Method("AdamW at 1e-3", "peers", partial(_untuned, kind="adamw", lr=1e-3)),
    "adamw": Method("AdamW, tuned", "peers", Bench.adamw),
    "muon": Method("Muon, tuned", "peers", partial(_tuned, kind="muon", over_adamw=1)),
    "soap": Method("SOAP, tuned", "peers", partial(_tuned, kind="soap", over_adamw=1), "pytorch_optimizer"),
    "sgd": Method("SGD with momentum, tuned", "peers", _sgd),
    "schedule-free": Method(
        "Schedule-Free AdamW, tuned", "peers", partial(_tuned, kind="schedule-free", over_adamw=2), "schedulefree"
    ),
    "prodigy": Method("Prodigy", "peers", partial(_untuned, kind="prodigy"), "prodigyopt"),
    "optuna": Method("AdamW, Optuna search", "peers", _optuna, "optuna"),
    "neutral": Method("Neutral agent", "agents", partial(_agent, agent="neutral")),
    "random": Method("Random agent", "agents", partial(_agent, agent="random")),
    "cosine": Method("Cosine agent", "agents", partial(_agent, agent="cosine")),
    "plateau": Method("Reduce-on-plateau agent", "agents", partial(_agent, agent="plateau")),
    "rule-untuned": Method("Rule alone, untuned", "controls", _rule_untuned),
    "rule-single-rate": Method("Rule alone, best single rate", "controls", _rule_single_rate),
    "rule-tuned": Method("Rule alone, tuned", "controls", _rule_tuned),
    "blind": Method("Average schedule, open-loop", "controls", _open_loop),
    "start-low": Method("Policy from a rate of 1e-5", "stress", partial(_policy, lr=1e-5)),
    "start-high": Method("Policy from a rate of 0.1", "stress", partial(_policy, lr=0.1)),
    "start-hundredth": Method("Policy from 1/100 of AdamW's rate", "stress", partial(_off_by, factor=0.01)),
    "start-tenfold": Method("Policy from 10 times AdamW's rate", "stress", partial(_off_by, factor=10.0)),
    "weights-large": Method("Policy, weights stored 64x larger", "stress", partial(_policy, weight_scale=64.0)),
    "weights-small": Method("Policy, weights stored 64x smaller", "stress", partial(_policy, weight_scale=1 / 64)),
    "no-loss": Method("Policy, no loss passed", "stress", partial(_policy, pass_loss=False)),
    "nan-batches": Method("Policy, 2% of batches NaN", "stress", partial(_policy, fault_rate=0.02)),
    "costly-updates": Method("Policy, update cost 4", "accumulation", partial(_policy, update_cost=UPDATE_COST)),
    "fixed-accumulation": Method("Best fixed accumulation, update cost 4", "accumulation", _fixed_accumulation),
    "policy-validated": Method("Policy, with validation", "validation", partial(_policy, validate=True)),
    **_at_a_share("quarter", 0.25),
    **_at_a_share("half", 0.5),
    "open": Method("Policy, open-ended", "lengths", partial(_policy, planned=None)),
    "told-late": Method("Policy, told of the end at 80%", "lengths", partial(_policy, planned=None, told_at=0.8)),
    "doubled": Method("Policy, finished, then doubled", "lengths", partial(_policy, planned=0.5, told_at=0.5)),
    "adamw-fresh": Method("AdamW, tuned, fresh seeds", "instrument", Bench.adamw),
    "adamw-twice": Method("AdamW, tuned, fresh seeds, twice the steps", "instrument", _twice),
}
# Each pair is reported as the first's speed-up over the second's, when both were run.
COMPARISONS = (
    *(("policy", name) for name in ("muon", "soap", "rule-untuned", "rule-single-rate", "rule-tuned", "blind")),
    *((name, "policy") for name, method in METHODS.items() if method.group == "stress"),
    ("costly-updates", "fixed-accumulation"),
    *((f"open{share}", over + share) for over in ("policy", "schedule-free") for share in ("-quarter", "-half", "")),
    *((name, "policy") for name in ("told-late", "doubled")),
)


def choose_methods(names: Sequence[str]) -> list[str]:
    """The methods that `names` stand for, each a method, a group or "all", in the order of `METHODS`."""
    known = {"all", *METHODS, *(method.group for method in METHODS.values())}
    for name in names:
        if name not in known:
            raise unknown("method", name, known)
    return [name for name, method in METHODS.items() if {"all", name, method.group} & set(names)]
