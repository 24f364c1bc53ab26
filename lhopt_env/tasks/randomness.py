"""Private random state for code that draws from the global generators."""

import copy
import random
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader

from lhopt_env.generators import GLOBAL_GENERATORS


class Purpose(IntEnum):
    """Each use of a run's seed has a stream of its own, so that none shifts another."""

    MODEL = 0
    BATCHES = 1
    FAULTS = 2
    VALIDATION = 3
    TASK = 4
    DATA = 5


def stream(seed: int, purpose: Purpose) -> np.random.Generator:
    return np.random.default_rng([seed, purpose])


def _quick(state: Any) -> Any:
    """NumPy sets its state from a list in a tenth of the time that it takes over the array that it gave."""
    return (state[0], state[1].tolist(), *state[2:]) if isinstance(state, tuple) else state


@lru_cache(maxsize=16)
def _first_states(seed: int, purpose: Purpose, devices: tuple[torch.device, ...]) -> tuple[Any, Any, Any]:
    """Cached, since each validation of a run starts from the same states. NumPy's is a seed, which is far quicker."""
    own = int(stream(seed, purpose).integers(2**31))
    of_torch = [torch.Generator(device).manual_seed(own + index).get_state() for index, device in enumerate(devices)]
    return of_torch, own, random.Random(own).getstate()


class Randomness:
    """Inside `with`, the global generators of torch, NumPy and Python continue this object's own seeded streams.

    On leaving they are as they were. The same goes for a generator that `loader` holds. Threads take turns inside.
    """

    def __init__(self, seed: int, purpose: Purpose, device: torch.device, loader: Iterable[Any] | None = None) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            index = torch.cuda.current_device() if device.index is None else device.index
            self._generators.append(torch.cuda.default_generators[index])
        if isinstance(loader, DataLoader):
            holders = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
            held = (getattr(holder, "generator", None) for holder in holders)
            self._generators += [generator for generator in held if isinstance(generator, torch.Generator)]
        self._generators = list(dict.fromkeys(self._generators))
        self._purpose, self._devices = purpose, tuple(generator.device for generator in self._generators)
        self._states, self._depth = _first_states(seed, purpose, self._devices), 0

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The generators are the global ones, and a state is replaced but never changed.
        return copy.copy(self)

    def _set(self, of_torch: list[torch.Tensor], numpy: Any, python: Any) -> None:
        for generator, state in zip(self._generators, of_torch, strict=True):
            generator.set_state(state)
        restore: Any = np.random.seed if isinstance(numpy, int) else np.random.set_state
        restore(numpy)
        random.setstate(python)

    def _swap(self) -> None:
        of_torch = [generator.get_state() for generator in self._generators]
        others = of_torch, _quick(np.random.get_state()), random.getstate()  # noqa: NPY002
        self._set(*self._states)
        self._states = others

    def reseed(self, seed: int) -> None:
        """Only inside `with`. It is quicker than leaving and entering another, which reads the states twice."""
        self._set(*_first_states(seed, self._purpose, self._devices))

    def __enter__(self) -> None:
        GLOBAL_GENERATORS.acquire()
        if self._depth == 0:
            self._swap()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        try:
            self._depth -= 1
            if self._depth == 0:
                self._swap()
        finally:
            GLOBAL_GENERATORS.release()
