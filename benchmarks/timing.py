"""Timing for the speed benchmarks, which report ratios within one run."""

import time
from collections.abc import Callable, Mapping

from lhopt_env.devices import synchronize


def seconds_of(work: Callable[[], object], device: str = "cpu") -> float:
    """With all that `work` has queued on the device, and none of what was queued before."""
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def in_turns(contestants: Mapping[str, Callable[[], float]], turns: int) -> dict[str, list[float]]:
    """The seconds that each reports for each of its turns. They alternate, so that a busy spell slows all alike."""
    rounds = [{name: turn() for name, turn in contestants.items()} for _ in range(turns)]
    return {name: [each[name] for each in rounds] for name in contestants}
