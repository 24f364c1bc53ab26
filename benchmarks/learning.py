"""What a run of `lhopt train` learned: `python -m benchmarks.learning runs/shampoo docs/learning.svg`.

It plots PPO's curves, and prints the speed-up at each stage and how the last policy answers each reading.
"""

import argparse
import tempfile
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
from tabulate import tabulate
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lhopt_env.agents.checkpoint import STAGES
from lhopt_env.agents.workers import open_workers
from lhopt_env.benchmarks.command import BenchSettings, run_benchmark
from lhopt_env.benchmarks.figures import learning
from lhopt_env.files import write_atomically
from lhopt_env.policy.network import Policy
from lhopt_env.tasks.suites import DEVELOPMENT, WILD_DEVELOPMENT

SUITES = {"standard": tuple(DEVELOPMENT), "wild": tuple(name for name in WILD_DEVELOPMENT if name != "wild-long")}
POINTS = 20


def training_curve(run: Path) -> list[tuple[int, float]]:
    """In each of some equal spans of the updates, the median of the policy's final loss over that with no moves."""
    events = EventAccumulator(str(run / "tensorboard"), {"scalars": 0}).Reload().Scalars("rollout/gain_over_neutral")
    spans = np.array_split(np.array([(event.step, event.value) for event in events]), min(POINTS, len(events)))
    return [(0, 1.0), *((int(span[-1, 0]), float(np.exp(-np.median(span[:, 1])))) for span in spans)]


def speed_up(policy: Path, tasks: tuple[str, ...], pool: Executor) -> float:
    with tempfile.TemporaryDirectory() as out:
        asked = {"policy": str(policy), "task": tasks, "methods": ["policy"], "seeds": 1, "wall_clock": False}
        found = run_benchmark(BenchSettings.parse(out=out, **asked), pool).summary[0].speed_up
    assert found is not None
    return found.value


def answers(policy: Policy) -> list[tuple[str, float, float, float]]:
    """Each reading, its usual value and deviation, and the factor that one deviation more puts on a rate's move.

    All other readings are at their usual values, and the move is the tensor's own and the global one together.
    """
    layout, centre, spread = policy.layout, policy.weights["centre"], policy.weights["spread"]
    readings = centre + np.diag(spread) * np.array([0.5, -0.5])[:, None, None]
    moves = policy.act(np.insert(readings, len(layout.observers), 1, axis=2))
    higher, lower = moves[..., np.isin(layout.action_names(1), ("lr", "lr-tensor-0"))].sum(2)
    return list(zip(layout.observers + layout.tensor_observers, centre, spread, np.exp(higher - lower), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.learning", description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a run of `lhopt train`")
    parser.add_argument("plot", type=Path, help="the SVG file to write")
    parser.add_argument("--every", type=int, default=2, help="judge every so many of the stages")
    options = parser.parse_args()
    if not (stages := sorted((options.run / STAGES).glob("*.safetensors"))[:: options.every]):
        parser.error(f"{options.run} holds no stages of a run of `lhopt train`.")
    with open_workers(None) as pool:
        curves = {name: [(int(at.stem), speed_up(at, SUITES[name], pool)) for at in stages] for name in SUITES}
    write_atomically(options.plot, learning(training_curve(options.run), curves).encode())
    rows = [(name, *(value for _, value in points)) for name, points in curves.items()]
    print(tabulate(rows, ("Episodes", *(f"{int(at.stem):,}" for at in stages)), "github", floatfmt=".2f"), end="\n\n")
    headers = ("Reading", "Usual value", "Deviation", "Factor on the move")
    print(tabulate(answers(Policy.load(stages[-1])), headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
