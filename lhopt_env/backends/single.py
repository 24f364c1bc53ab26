"""The gradients of one member, from the task's own model and plain autograd."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from lhopt_env.attach.weights import ModelWeights
from lhopt_env.backends.base import Backend
from lhopt_env.observers.inputs import Inputs
from lhopt_env.optim.average import Average
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.invalid.guard import Skip, StepGuard
from lhopt_env.optim.invalid.scaling import OwnScaler
from lhopt_env.optim.master_weights import MasterWeights
from lhopt_env.optim.params import Gradients, model_params
from lhopt_env.optim.rules.base import PLAIN
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.task import Task


class Single(Backend):
    members, kernels = 1, PLAIN

    def __init__(self, task: Task, seed: int, device: torch.device, settings: OptimSettings) -> None:
        self._job = Job(task, seed, device)
        self.model, self.randomness = self._job.model, self._job.randomness
        self.params = model_params(self.model)
        self._parameters = list(self.model.parameters())
        self._weights = MasterWeights(self._parameters, self.params)
        self._model_weights = ModelWeights(self.model)
        self._model_weights.follow(self._parameters, self.params)
        self._guard = StepGuard(self.model, settings.max_consecutive_invalid, settings.debug)
        in_float16 = torch.float16 in {task.autocast, *(parameter.dtype for parameter in self._parameters)}
        self._scaler = OwnScaler() if in_float16 else None
        self._inputs = Inputs(self.model) if "inputs" in settings.needs else None
        self._uncommitted: Any = None

    def open_window(self, optimizer: InnerOptimizer) -> None:
        """The optimiser has set what lives in the model."""

    @property
    def new_epoch(self) -> np.ndarray:
        return self._job.feed.new_epoch

    @property
    def diagnosis(self) -> str:
        return str(self._guard.skips[-1]) if self._guard.skips else ""

    @property
    def skips(self) -> list[Skip]:
        return self._guard.skips

    def gradients(self, active: np.ndarray) -> tuple[Gradients, np.ndarray]:
        for parameter in self._parameters:
            parameter.grad = None
        batch = self._job.next_batch()
        if self._guard.debugger is not None:
            self._guard.debugger.see_batch(batch)
        loss = self._job.loss(batch)
        (loss if self._scaler is None else loss.float() * self._scaler.scale).backward()
        gradients = self._weights.gradients()
        if self._scaler is not None:
            self._scaler.unscale(gradients)
        self._uncommitted = gradients, np.array([loss.item()])
        return self._uncommitted

    def examples(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        assert self._inputs is not None
        return [self._inputs.take().cpu().numpy()]

    def commit(self, valid: np.ndarray, optimizer: InnerOptimizer) -> None:
        (gradients, losses), self._uncommitted = self._uncommitted, None
        self._weights.write()
        overflow = self._scaler is not None and self._scaler.update(bool(valid[0]), losses[0])
        if valid[0]:
            self._guard.accept()
        else:
            step = int(optimizer.clock.state.steps[0])
            self._guard.reject(optimizer.invalid, step, self.params, gradients, losses[0], overflow)

    def statistics(self) -> dict[str, torch.Tensor]:
        return self._model_weights.statistics()

    def averaged(self, average: Average) -> AbstractContextManager[None]:
        return self._model_weights.holding(average)

    def validate(self) -> np.ndarray:
        with nullcontext() if self._inputs is None else self._inputs.ignoring():
            return np.array([self._job.validate()])
