"""Calls a user's validation, keeps the best weights, and holds back a run whose validation loss rises."""

import logging
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.attach.weights import WeightCopies
from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.heuristics.restraint import Restraint, RestraintState

# Validation may take this long before its share of the time counts, so that a cheap one is never left out.
FREE_SECONDS = 0.25
# The loss has risen once it was over its best by this share so many times in a row. Less would answer noise too.
MARGIN, PATIENCE = 0.01, 2
# What each rise multiplies the weight decay and the rate by, and how many rises do.
DECAY_FACTOR, RATE_FACTOR, MOST_RISES = 4.0, 0.7, 4

logger = logging.getLogger("lhopt_env")


def as_number(value: Any) -> float:
    if isinstance(value, Tensor):
        value = (value.full_tensor() if is_sharded(value) else value).detach()  # type: ignore[attr-defined]
    if hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1:
        return float(value.item() if hasattr(value, "item") else value)
    raise ValueError(f"A validation loss must be a number or a tensor of one element, not {value!r:.80}.")


@contextmanager
def _undisturbed(model: nn.Module | None, device: torch.device) -> Iterator[None]:
    """Evaluation mode, no gradients, and the same random numbers each time. All are as they were afterwards."""
    modes = [(module, module.training) for module in (model.modules() if model is not None else ())]
    numpy, python = np.random.get_state(), random.getstate()  # noqa: NPY002
    devices = [] if device.type == "cpu" else [device]
    with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        try:
            torch.default_generator.manual_seed(0)
            for each in devices:
                torch.get_device_module(each).set_rng_state(torch.Generator(each).manual_seed(0).get_state(), each)
            np.random.seed(0)  # noqa: NPY002
            random.seed(0)
            if model is not None:
                model.eval()
            yield
        finally:
            np.random.set_state(numpy)  # noqa: NPY002
            random.setstate(python)
            for module, training in modes:
                module.training = training


class Validator:
    """The user's `validate`, within a share of the run's time."""

    def __init__(self, function: Callable[[], Any], share: float, model: nn.Module | None) -> None:
        if not callable(function):
            raise ValueError(f"validate must be a function that returns the validation loss, not {function!r:.80}.")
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
        began = time.perf_counter()
        with _undisturbed(self._model, device):
            value = as_number(self._function())
        self._began = self._began if self._seconds else began
        self._seconds.append(time.perf_counter() - began)
        return value


@dataclass
class Validations:
    """What the validation losses so far say. Whoever calls `add` then calls `act`, once the model is its own again."""

    best: float | None = None
    best_step: int = 0
    latest: float | None = None
    """Not finite counts as infinite."""
    step: int = 0
    interval: int = 0
    worse_in_a_row: int = 0
    rises: int = 0
    response: str | None = None
    """What was done about them since the last decision."""
    ended: bool = False
    """Whether the end of the present budget has been dealt with."""

    def entry(self) -> dict[str, Any]:
        """For a decision's entry in the history."""
        response, self.response = self.response, None
        return {} if self.latest is None else {"validation": self.latest, "response": response}

    def add(self, value: float, core: InnerOptimizer, copies: WeightCopies) -> None:
        """The loss of the weights that the model holds."""
        core.report_validation(np.array([value]), np.ones(1, dtype=bool))
        step, self.latest = int(core.clock.state.steps[0]), value if math.isfinite(value) else math.inf
        self.step, self.interval = step, step - self.step
        if self.latest < (math.inf if self.best is None else self.best):
            self.best, self.best_step = value, step
            copies.keep_best()
        worse = self.best is not None and self.latest > self.best + MARGIN * abs(self.best)
        self.worse_in_a_row = (self.worse_in_a_row + 1) * worse

    def act(self, core: InnerOptimizer, copies: WeightCopies) -> bool:
        """Returns whether the weights were changed."""
        if self.best is None or self.latest is None or self.latest <= self.best:
            return False
        step, response = int(core.clock.state.steps[0]), f"went back to the weights of step {self.best_step}"
        if core.clock.finished[0]:
            # A loop that is about to validate its last weights may find them the best.
            if not self.rises and step > self.step and step - self.step >= self.interval:
                return False
        elif self.worse_in_a_row < PATIENCE:
            return False
        else:
            self.rises += 1
            if self.rises <= MOST_RISES:
                state = cast(RestraintState, core.states[Restraint.name])
                state.log_weight_decay += math.log(DECAY_FACTOR)
                state.log_damping -= math.log(RATE_FACTOR)
                core.hyper.refresh()
                response += ", raised the weight decay and lowered the rate"
        logger.warning("The validation loss rose from %.4g to %.4g, so LHOpt %s.", self.best, self.latest, response)
        copies.go_back()
        self.latest, self.worse_in_a_row, self.response = self.best, 0, response
        return True
