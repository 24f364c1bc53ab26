"""The README's plot, from a benchmark's results: `python -m benchmarks.headline results.json docs/headline.svg`."""

import sys
from pathlib import Path

from pydantic import TypeAdapter

from lhopt_env.benchmarks.figures import speed_ups
from lhopt_env.benchmarks.methods import METHODS
from lhopt_env.benchmarks.results import Results
from lhopt_env.files import write_atomically


def main() -> None:
    source, target = map(Path, sys.argv[1:])
    results = TypeAdapter(Results).validate_json(source.read_bytes())
    shown = [row for row in results.summary if METHODS[row.method].group in ("policy", "peers")]
    write_atomically(target, speed_ups(shown, results.tasks).encode())


if __name__ == "__main__":
    main()
