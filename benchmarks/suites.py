"""Which tasks a benchmark runs, and how thoroughly."""

from dataclasses import dataclass, replace

from lhopt_env.benchmarks.measure import BUDGETS
from lhopt_env.benchmarks.runs import SCORING_SEEDS, TUNING_SEEDS
from lhopt_env.tasks.suites import DEVELOPMENT, FAR, TEST, WILD_DEVELOPMENT, WILD_TEST


@dataclass(frozen=True)
class Suite:
    """Tasks, and the protocol for them.

    Attributes:
        methods: What is run unless others are asked for.
        budgets: Those of every budget sweep. The last of `BUDGETS` costs as much as all others together.
        start: The rate at which AdamW's grid at 1x begins, unless the task names one.
    """

    tasks: tuple[str, ...]
    methods: tuple[str, ...]
    budgets: tuple[float, ...] = BUDGETS
    tuning_seeds: tuple[int, ...] = TUNING_SEEDS
    scoring_seeds: tuple[int, ...] = SCORING_SEEDS
    start: float = 8e-3


SUITES = {
    "smoke": Suite(("digits-conv", "docs-gru"), ("policy", "adamw-1e-3", "adamw", "muon"), BUDGETS[:-1]),
    "standard": Suite((*DEVELOPMENT, *TEST), ("policy", "peers"), BUDGETS[:-1]),
    "wild": Suite((*WILD_DEVELOPMENT, *WILD_TEST), ("policy", "adamw-1e-3", "adamw", "soap"), start=16e-3),
    # AdamW is scored on the one seed that it was tuned on, which favours it.
    "far": Suite(tuple(FAR), ("policy", "adamw"), (1.0,), SCORING_SEEDS[:1], SCORING_SEEDS[:1], start=1e-3),
}
# For a user's own task. The peers that it leaves out need extra packages, and would double the time.
OWN = Suite((), ("policy", "adamw-1e-3", "adamw", "muon"))
# One run of this task takes as long as thirty of the others in its suite, so its last budget is run only when needed.
EXCEPTIONS = {"wild-long": replace(SUITES["wild"], budgets=BUDGETS[:-1], start=2e-3)}


def suite_of(task: str) -> Suite:
    if task in EXCEPTIONS:
        return EXCEPTIONS[task]
    return next((suite for suite in SUITES.values() if task in suite.tasks), OWN)


def split_of(task: str) -> str:
    return "test" if task in (*TEST, *WILD_TEST) else "development"
