"""How a policy's move of a tensor's rate answers each of its readings: `python -m benchmarks.readings [POLICY]`."""

import argparse

import numpy as np
from tabulate import tabulate

from lhopt_env.policy.network import Policy


def answers(policy: Policy) -> list[tuple[str, float, float, float]]:
    """Each reading, its usual value and deviation, and the factor that one deviation more puts on a rate's move.

    All other readings are at their usual values, and the move is the tensor's own and the global one together.
    """
    layout, centre, spread = policy.layout, policy.weights["centre"], policy.weights["spread"]
    readings = centre + np.diag(spread) * np.array([0.5, -0.5])[:, None, None]
    moves = policy.act(np.insert(readings, len(layout.observers), 1, axis=2) if layout.row_width else readings)
    higher, lower = moves[..., np.isin(layout.action_names(1), ("lr", "lr-tensor-0"))].sum(2)
    return list(zip(layout.observers + layout.tensor_observers, centre, spread, np.exp(higher - lower), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.readings", description=__doc__)
    parser.add_argument("policy", nargs="?", default="default", help="a policy file; by default the shipped policy")
    headers = ("Reading", "Usual value", "Deviation", "Factor on the move")
    print(tabulate(answers(Policy.load(parser.parse_args().policy)), headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
