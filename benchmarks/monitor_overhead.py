"""What `Monitor` adds to the time of a step, at its default sampling and writing to TensorBoard.

Run it as `python -m benchmarks.monitor_overhead`. It prints a Markdown table.

Steps that sample and steps that do not alternate in one run, so that a change in the machine's speed meets both. The
cost of a sample and that of a step between samples are measured apart, since a few percent would drown in the noise.
"""

import inspect
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from tabulate import tabulate
from torch import Tensor, nn

from lhopt_env import Monitor
from lhopt_env.tasks.models import TransformerLM, mlp

EVERY = inspect.signature(Monitor).parameters["every"].default
SECONDS_EACH = 5.0


def measure(model: nn.Module, batch: Tensor) -> list[float]:
    """The median of a bare step in milliseconds, of a sample in bare steps, and the whole cost in percent."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def timed(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return time.perf_counter() - start

    timed(2)
    bare: list[float] = []
    samples, waits = [], []
    with tempfile.TemporaryDirectory() as folder, Monitor(model, optimizer, folder, every=4) as monitor:
        timed(4)
        end = time.perf_counter() + SECONDS_EACH
        while len(bare) < 3 or time.perf_counter() < end:
            samples.append(timed(2))
            bare.append(timed(2) / 2)
        assert monitor.latest()
    # Between samples a monitor does the same work whatever the model, so a step without gradients shows it best.
    empty = _timer(optimizer.step)
    for _ in range(5):
        without = empty()
        with Monitor(model, optimizer, every=10**9):
            timed(2)
            waits.append(empty() - without)
    step = statistics.median(bare)
    sample = statistics.median(samples) / step - 2
    return [1000 * step, sample, 100 * (sample / EVERY + max(0, statistics.median(waits)) / step)]


def _timer(function: Callable[[], object], calls: int = 200) -> Callable[[], float]:
    def seconds_per_call() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    return seconds_per_call


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    jobs = {
        "transformer, 8 x 32 tokens": (TransformerLM(96, 32, width=256, depth=4, heads=4), torch.randint(96, (8, 32))),
        "wide MLP, batch 128": (mlp([784, 1024, 1024, 1024, 10]), torch.randn(128, 784)),
        "tiny MLP, batch 32": (mlp([64, 64, 64, 10]), torch.randn(32, 64)),
    }
    table = [[name, sum(p.numel() for p in job[0].parameters()), *measure(*job)] for name, job in jobs.items()]
    headers = ["Model", "Weights", "Step, ms", "One sample, in steps", f"Cost at every={EVERY}, %"]
    print(tabulate(table, headers, "github", floatfmt=".2f", intfmt=","))


if __name__ == "__main__":
    main()
