"""A policy against the neutral and the random agent, from bad starting rates: `python -m benchmarks.demo POLICY`.

The tasks are the named ones on real data, which no training family shares.
"""

import sys
from statistics import mean

from tabulate import tabulate

from lhopt_env.agents.rollout import play
from lhopt_env.agents.workers import open_workers
from lhopt_env.policy.network import Policy
from lhopt_env.tasks.registry import find_task

TASKS = ("digits-mlp", "digits-conv", "diabetes-mlp", "docs-gru", "docs-transformer")
# A hundred times below and above 1e-2, which is a good rate for AdamW on all of them.
STARTS = (1e-4, 1.0)
SEEDS = range(5)
AGENTS = ("neutral", "random", "policy")


def mean_loss(task: str, agent: str, file: str, lr: float) -> float:
    """A diverged run counts with the loss at which it was stopped."""
    policy = Policy.load(file)
    chosen = policy if agent == "policy" else agent
    return mean(play(find_task(task), chosen, seed, lr=lr, **policy.settings).validation_loss for seed in SEEDS)


def main() -> None:
    cases = [(task, lr) for task in TASKS for lr in STARTS]
    with open_workers(None) as workers:
        jobs = [[workers.submit(mean_loss, task, agent, sys.argv[1], lr) for agent in AGENTS] for task, lr in cases]
        losses = [[job.result() for job in row] for row in jobs]
    print(f"Final validation loss, mean of {len(SEEDS)} seeds\n")
    rows = [(*case, *row) for case, row in zip(cases, losses, strict=True)]
    print(tabulate(rows, ("task", "starting rate", *AGENTS), "github", floatfmt=".3g"))
    print(f"\nThe policy is best in {sum(row[-1] < min(row[:-1]) for row in losses)} of {len(rows)} cases.")


if __name__ == "__main__":
    main()
