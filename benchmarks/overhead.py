"""What `LHOpt`'s step costs, beside other optimisers: `python -m benchmarks.overhead`."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lhopt_env import LHOpt, Monitor
from lhopt_env.agents.workers import open_workers
from lhopt_env.benchmarks.peers import WideProducts, hidden_matrices, optional
from lhopt_env.benchmarks.timing import in_turns, seconds_of
from lhopt_env.devices import usable
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.models import TransformerLM, classification_loss, mlp, next_token_loss
from lhopt_env.tasks.registry import find_task

# Contestants take turns of this many steps.
TURN = 10
# A model, its loss, and a function that draws a batch.
Workload = tuple[nn.Module, Callable[[Any, Any], Tensor], Callable[[], Any]]


def _mlp(batch: int, device: str) -> Workload:
    def draw() -> list[Tensor]:
        x = torch.randn(batch, 64, device=device)
        return [x, x[:, :10].argmax(1)]

    return mlp([64, 96, 80, 10]).to(device), classification_loss, draw


def _transformer(vocabulary: int, length: int, width: int, depth: int, heads: int, batch: int, device: str) -> Workload:
    model = TransformerLM(vocabulary, length, width, depth, heads).to(device)
    return model, next_token_loss, lambda: [torch.randint(vocabulary, (batch, length + 1), device=device)]


@cache
def _encoder_task() -> Any:
    return find_task("far-encoder")


def _minilm(batch: int, device: str) -> Workload:
    task = _encoder_task()
    job = Job(replace(task, train=replace(task.train, batch_size=batch)), 0, device)
    return job.model, task.loss, job.next_batch


# By `--weights`: the workload, the steps of a run, and its batch.
SIZES: dict[str, tuple[Callable[[int, str], Workload], int, int]] = {
    "15k": (_mlp, 2000, 100),
    "3M": (partial(_transformer, 256, 64, 256, 4, 4), 300, 8),
    "100M": (partial(_transformer, 8192, 256, 768, 12, 12), 24, 1),
    "minilm": (_minilm, 80, 16),
}


class Setup(NamedTuple):
    weights: str
    device: str
    steps: int
    batch: int


def _muon(model: nn.Module, steps: int) -> list[Any]:
    hidden = hidden_matrices(model)
    rest = [weight for weight in model.parameters() if all(weight is not each for each in hidden)]
    return [torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(rest, fused=True)]


def _heavyball_soap(model: nn.Module, steps: int) -> list[Any]:
    heavyball = optional("heavyball")
    # Compiling takes minutes for each model.
    heavyball.utils.compile_mode = None
    return [heavyball.SOAP(model.parameters(), precondition_frequency=10)]


def _shampoo(model: nn.Module, steps: int) -> list[Any]:
    settings = {"start_preconditioning_step": 1, "preconditioning_compute_steps": 10, "block_size": 128}
    return [optional("pytorch_optimizer").ScalableShampoo(model.parameters(), **settings)]


BASE, OURS = "fused AdamW", "LHOpt"
CONTESTANTS: dict[str, Callable[[nn.Module, int], list[Any]]] = {
    BASE: lambda model, steps: [torch.optim.AdamW(model.parameters(), fused=True)],
    OURS: lambda model, steps: [LHOpt(model, steps)],
}
OTHERS: dict[str, Callable[[nn.Module, int], list[Any]]] = {
    "LHOpt, adamw": lambda model, steps: [LHOpt(model, steps, rule="adamw")],
    "LHOpt, muon": lambda model, steps: [LHOpt(model, steps, rule="muon")],
    "torch.optim.Muon": _muon,
    "pytorch-optimizer SOAP": lambda model, steps: [optional("pytorch_optimizer").SOAP(model.parameters())],
    "pytorch-optimizer ScalableShampoo": _shampoo,
    "heavyball SOAP, not compiled": _heavyball_soap,
}
# At the default a sample is so rare that its cost drowns in the noise. The second shows it.
MONITORS: dict[str, dict[str, Any]] = {"AdamW with Monitor": {}, f"AdamW with Monitor, every={TURN}": {"every": TURN}}


class Contestant:
    """A model and its optimisers. All but `LHOpt`, which cuts outliers by itself, get `clip_grad_norm_`."""

    def __init__(self, name: str, setup: Setup) -> None:
        torch.manual_seed(0)
        self.model, self._loss, self._draw = SIZES[setup.weights][0](setup.batch, setup.device)
        self.optimizers = (CONTESTANTS | OTHERS)[name](self.model, setup.steps)
        self._device, self._left, self.state = setup.device, setup.steps, 0

    def _step(self, batch: Any) -> None:
        self._loss(self.model, batch).backward()
        if not isinstance(self.optimizers[0], LHOpt):
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer in self.optimizers:
            with WideProducts() if isinstance(optimizer, torch.optim.Muon) else nullcontext():
                optimizer.step()
            optimizer.zero_grad()

    def turn(self, steps: int = TURN) -> float:
        """The seconds of the run's next steps, without the drawing of their batches."""
        steps = min(steps, self._left)
        seconds = sum(seconds_of(partial(self._step, self._draw()), self._device) for _ in range(steps))
        self._left -= steps
        held = tree_leaves([list(optimizer.state.values()) for optimizer in self.optimizers])
        self.state = max(self.state, sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor)))
        return seconds


def _line_up(names: list[str], setup: Setup, monitored: bool, stack: ExitStack) -> dict[str, Contestant]:
    contestants = {name: Contestant(name, setup) for name in names}
    for name, sampling in MONITORS.items() if monitored else ():
        contestants[name] = watched = Contestant(BASE, setup)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(Monitor(watched.model, watched.optimizers[0], folder, **sampling))
    return contestants


def race(names: list[str], setup: Setup, monitored: bool) -> str:
    with ExitStack() as stack:
        # A first run pays for imports and for the allocator's first blocks. A monitor's sample takes two steps.
        for contestant in _line_up(names, setup, monitored, stack).values():
            contestant.turn(2)
        contestants = _line_up(names, setup, monitored, stack)
        turns = in_turns({name: each.turn for name, each in contestants.items()}, -(-setup.steps // TURN))
    rows = [
        (name, 1000 * sum(own) / setup.steps, sum(own) / sum(turns[BASE]), each.state / contestants[BASE].state)
        for (name, own), each in zip(turns.items(), contestants.values(), strict=True)
    ]
    headers = ("Optimiser", "ms a whole step", "over AdamW", "state over AdamW's")
    return tabulate(rows, headers, "github", floatfmt=".2f")


def _alone(name: str, setup: Setup) -> tuple[str, float, float, float]:
    import resource

    contestant = Contestant(name, setup)
    seconds = contestant.turn(setup.steps)
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = on_host if setup.device == "cpu" else torch.accelerator.max_memory_allocated()
    return name, seconds / setup.steps, contestant.state / 1e9, peak / 1e9


def one_by_one(names: list[str], setup: Setup) -> str:
    """Each in a process of its own, for its peak memory."""
    rows = []
    for name in names:
        with open_workers(1) as workers:
            rows.append(workers.submit(_alone, name, setup).result())
    return tabulate(rows, ("Optimiser", "s a whole step", "state, GB", "peak memory, GB"), "github", floatfmt=".2f")


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return function(*args, **(kwargs or {}))


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reading = ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__")
        self.count += getattr(function, "__name__", "") in reading
        return function(*args, **(kwargs or {}))


def _counted(depth: int, steps: int = 60) -> tuple[float, int]:
    """The mean operations in a step, and the median reads by the host."""
    model, operations, reads = TransformerLM(64, 16, 64, depth), Operations(), []
    optimizer = LHOpt(model, 1000)
    for step in range(1 + steps):
        (loss := next_token_loss(model, [torch.randint(64, (2, 17))])).backward()
        with operations if step else Operations(), Reads() as read:
            optimizer.step(loss=loss)
        reads.append(read.count)
        optimizer.zero_grad()
    return operations.count / steps, sorted(reads)[steps // 2]


def _sparse_seconds(rows: int, steps: int = 300) -> float:
    model = nn.Sequential(nn.EmbeddingBag(rows, 32, sparse=True), nn.Linear(32, 4))
    optimizer = LHOpt(model, steps)

    def step(words: Tensor) -> None:
        classification_loss(model, [words, words[:, 0] % 4]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return sum([seconds_of(partial(step, words)) for words in torch.randint(rows, (steps, 64, 8))][1:])


def counts() -> Iterator[str]:
    """What a GPU would pay for, and what a large sparse table costs."""
    (few, _), (many, reads) = _counted(2), _counted(16)
    yield f"Tensor operations in a step: {few:.0f} at 2 layers, and {many:.0f} at 16, which is {many / few:.2f} times."
    yield f"Reads by the host in an ordinary step: {reads}."
    growth = _sparse_seconds(400_000) / _sparse_seconds(20_000)
    yield f"A step with a sparse table of 400,000 rows over one of 20,000: {growth:.2f}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--weights", choices=SIZES, default="3M")
    parser.add_argument("--steps", type=int, help="the length of the run")
    parser.add_argument("--batch", type=int, help="examples, or sequences, in a step")
    parser.add_argument("--peers", action="store_true", help="time the other rules, SOAP, Shampoo and Muon too")
    parser.add_argument("--monitor", action="store_true", help="time AdamW under a Monitor too")
    parser.add_argument("--counts", action="store_true", help="count operations and reads, and time a sparse table")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.counts:
        print(*counts(), sep="\n")
        return
    _, steps, batch = SIZES[options.weights]
    setup = Setup(options.weights, usable(options.device), options.steps or steps, options.batch or batch)
    names = [*CONTESTANTS, *(OTHERS if options.peers else ())]
    alone = options.weights == "100M" and not options.monitor
    print(one_by_one(names, setup) if alone else race(names, setup, options.monitor))


if __name__ == "__main__":
    main()
