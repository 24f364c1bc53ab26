"""The README's plot, from a benchmark's results: `python -m benchmarks.headline results.json docs/headline.svg`."""

import argparse
import sys
from pathlib import Path

from lhopt_env.benchmarks.figures import speed_ups
from lhopt_env.benchmarks.loading import load_results
from lhopt_env.benchmarks.methods import METHODS
from lhopt_env.files import write_atomically


def plot(source: Path, target: Path) -> None:
    if target.suffix.lower() != ".svg":
        raise ValueError(f"The plot is an SVG, so its name must end in .svg, and {target} does not.")
    results = load_results(source)
    wanted = [name for name, method in METHODS.items() if method.group in ("policy", "peers")]
    shown = [row for row in results.summary if row.method in wanted and row.speed_up]
    if not shown:
        reasons = "".join(f" {task.name}: {task.no_speed_up}." for task in results.tasks if task.no_speed_up)
        raise ValueError(f"{source} holds no speed-up of a policy or a peer, so there is nothing to plot.{reasons}")
    write_atomically(target, speed_ups(shown, results.tasks).encode())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.headline", description="Plots a benchmark's speed-ups.")
    parser.add_argument("source", type=Path, help="a results.json from `lhopt bench`")
    parser.add_argument("target", type=Path, help="the SVG file to write")
    try:
        plot(**vars(parser.parse_args()))
    except (ValueError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
