"""Calls a user's validation, without disturbing their training."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.attach.modes import evaluated, in_mode
from lhopt_env.generators import GLOBAL_GENERATORS
from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.shards import is_sharded
from lhopt_env.signatures import check_takes_no_arguments

# Validation may take this long before its share of the time counts, so that a cheap one is never left out.
FREE_SECONDS = 0.25


def as_number(value: Any) -> float:
    if isinstance(value, Tensor):
        value = (value.full_tensor() if is_sharded(value) else value).detach()  # type: ignore[attr-defined]
    if hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1:
        return float(value.item() if hasattr(value, "item") else value)
    raise ValueError(f"A validation loss must be a number or a tensor of one element, not {value!r:.80}.")


@contextmanager
def _undisturbed(model: nn.Module | None, device: torch.device) -> Iterator[None]:
    """Evaluation mode, and the same random numbers each time. All are as they were afterwards."""
    numpy, python = np.random.get_state(), random.getstate()  # noqa: NPY002
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        try:
            torch.default_generator.manual_seed(0)
            for each in devices:
                torch.get_device_module(each).set_rng_state(torch.Generator(each).manual_seed(0).get_state(), each)
            np.random.seed(0)  # noqa: NPY002
            random.seed(0)
            with in_mode(model, False):
                yield
        finally:
            np.random.set_state(numpy)  # noqa: NPY002
            random.setstate(python)


class Validator:
    """The user's `validate`, within a share of the run's time."""

    def __init__(self, function: Callable[[], Any], share: float, model: nn.Module | None) -> None:
        if not callable(function):
            raise ValueError(f"validate must be a function that returns the validation loss, not {function!r:.80}.")
        check_takes_no_arguments(function, "validate")
        if not 0 < share <= 1:
            raise ValueError(f"validation_share must be above 0 and at most 1, not {share!r}.")
        self._function, self._share, self._model = function, share, model
        self._began, self._seconds = math.nan, list[float]()

    def affordable(self, ranks: Ranks | None) -> bool:
        """The median cost stands for all calls, so that one slow call changes nothing. The first rank decides."""
        if self._share == 1 or not self._seconds:
            return True
        cost = statistics.median(self._seconds[-25:]) * (len(self._seconds) + 1)
        allowed = cost <= FREE_SECONDS + self._share * (time.perf_counter() - self._began)
        return allowed if ranks is None else bool(ranks.first(np.array([allowed]))[0])

    def __call__(self, device: torch.device) -> float:
        def validate() -> float:
            with GLOBAL_GENERATORS, _undisturbed(self._model, device):
                return as_number(self._function())

        began, value = time.perf_counter(), evaluated(validate)
        self._began = self._began if self._seconds else began
        self._seconds.append(time.perf_counter() - began)
        return value
