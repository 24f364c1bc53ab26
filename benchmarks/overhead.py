"""What `LHOpt`'s step costs, beside other optimisers: `python -m benchmarks.overhead`."""

import argparse
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lhopt_env import LHOpt
from lhopt_env.benchmarks.peers import WideProducts, hidden_matrices, optional
from lhopt_env.devices import synchronize, usable
from lhopt_env.tasks.models import TransformerLM, classification_loss, mlp, next_token_loss

# By weights: the transformer's vocabulary, length, width, depth and heads; the steps of a run; and its batch.
SIZES: dict[str, tuple[Any, int, int]] = {
    "15k": (None, 2000, 100),
    "3M": ((256, 64, 256, 4, 4), 300, 8),
    "5M": ((256, 64, 256, 6, 4), 12, 1),
    "100M": ((8192, 256, 768, 12, 12), 24, 1),
}
# Contestants take turns of this many steps, so that a busy spell slows all alike.
TURN = 10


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


class Contestant:
    """A model and its optimisers. All but `LHOpt`, which cuts outliers by itself, get `clip_grad_norm_`."""

    def __init__(self, name: str, weights: str, device: str, steps: int, batch: int) -> None:
        torch.manual_seed(0)
        self._size, self._batch, self._device, self.seconds = SIZES[weights][0], batch, device, 0.0
        self.model = (TransformerLM(*self._size) if self._size else mlp([64, 96, 80, 10])).to(device)
        self.optimizers = (CONTESTANTS | OTHERS)[name](self.model, steps)
        self.state = 0

    def _forward(self) -> Callable[[], Tensor]:
        if self._size is None:
            x = torch.randn(self._batch, 64, device=self._device)
            return partial(classification_loss, self.model, [x, x[:, :10].argmax(1)])
        tokens = torch.randint(self._size[0], (self._batch, self._size[1] + 1), device=self._device)
        return partial(next_token_loss, self.model, [tokens])

    def run(self, steps: int) -> "Contestant":
        for _ in range(steps):
            forward = self._forward()
            synchronize(self._device)
            start = time.perf_counter()
            forward().backward()
            if not isinstance(self.optimizers[0], LHOpt):
                nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            for optimizer in self.optimizers:
                if isinstance(optimizer, torch.optim.Muon):
                    with WideProducts():
                        optimizer.step()
                else:
                    optimizer.step()
                optimizer.zero_grad()
            synchronize(self._device)
            self.seconds += time.perf_counter() - start
        held = tree_leaves([list(optimizer.state.values()) for optimizer in self.optimizers])
        self.state = max(self.state, sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor)))
        return self


def race(names: list[str], weights: str, device: str, steps: int, batch: int) -> str:
    # A first run pays for imports and for the allocator's first blocks.
    for name in names:
        Contestant(name, weights, device, steps, batch).run(1)
    contestants = {name: Contestant(name, weights, device, steps, batch) for name in names}
    for done in range(0, steps, TURN):
        for contestant in contestants.values():
            contestant.run(min(TURN, steps - done))
    base = contestants[BASE]
    rows = [
        (n, 1000 * c.seconds / steps, c.seconds / base.seconds, c.state / base.state) for n, c in contestants.items()
    ]
    return tabulate(
        rows, ("Optimiser", "ms a whole step", "over AdamW", "state over AdamW's"), "github", floatfmt=".2f"
    )


def _alone(name: str, weights: str, device: str, steps: int, batch: int) -> tuple[str, float, float, float]:
    import resource

    torch.set_num_threads(1)
    contestant = Contestant(name, weights, device, steps, batch).run(steps)
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = on_host if device == "cpu" else torch.accelerator.max_memory_allocated()
    return name, contestant.seconds / steps, contestant.state / 1e9, peak / 1e9


def one_by_one(names: list[str], *run: Any) -> str:
    """Each in a process of its own, for its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = [pool.submit(_alone, name, *run).result() for name in names]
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
    optimizer, seconds = LHOpt(model, steps), 0.0
    for step, words in enumerate(torch.randint(rows, (steps, 64, 8))):
        start = time.perf_counter()
        classification_loss(model, [words, words[:, 0] % 4]).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds += (time.perf_counter() - start) * (step > 0)
    return seconds


def counts() -> Iterator[str]:
    """What a GPU would pay for, and what a large sparse table costs."""
    (few, _), (many, reads) = _counted(2), _counted(16)
    yield f"Tensor operations in a step: {few:.0f} at 2 layers, and {many:.0f} at 16, which is {many / few:.2f} times."
    yield f"Reads by the host in an ordinary step: {reads}."
    growth = _sparse_seconds(400_000) / _sparse_seconds(20_000)
    yield f"A step with a sparse table of 400,000 rows over one of 20,000: {growth:.2f}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plain_device", nargs="?", metavar="DEVICE", help="the same as --device")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--weights", choices=SIZES, default="3M")
    parser.add_argument("--steps", type=int, help="the length of the run")
    parser.add_argument("--batch", type=int, help="examples, or sequences, in a step")
    parser.add_argument("--peers", action="store_true", help="time the other rules, SOAP, Shampoo and Muon too")
    parser.add_argument("--counts", action="store_true", help="count operations and reads, and time a sparse table")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.counts:
        print(*counts(), sep="\n")
        return
    _, steps, batch = SIZES[options.weights]
    names, device = [*CONTESTANTS, *(OTHERS if options.peers else ())], usable(options.plain_device or options.device)
    measure = one_by_one if options.weights == "100M" else race
    print(measure(names, options.weights, device, options.steps or steps, options.batch or batch))


if __name__ == "__main__":
    main()
