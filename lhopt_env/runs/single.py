"""The gradients of one member, from the task's own model and plain autograd."""

import numpy as np
import torch

from lhopt_env.optim.guard import BufferKeeper
from lhopt_env.optim.slots import model_slots, real_gradient
from lhopt_env.optim.updater import Gradients
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.task import Task


class Single:
    members = 1

    def __init__(self, task: Task, seed: int, device: torch.device) -> None:
        self._job = Job(task, seed, device)
        self.model, self.randomness = self._job.model, self._job.randomness
        self.slots = model_slots(self.model)
        self._parameters = list(self.model.parameters())
        self._buffers = BufferKeeper(self.model)

    @property
    def new_epoch(self) -> np.ndarray:
        return self._job.feed.new_epoch

    def gradients(self, active: np.ndarray) -> tuple[Gradients, np.ndarray]:
        for parameter in self._parameters:
            parameter.grad = None
        loss = self._job.loss(self._job.next_batch())
        loss.backward()
        return [real_gradient(parameter) for parameter in self._parameters], np.array([loss.item()])

    def commit(self, valid: np.ndarray) -> None:
        if valid[0]:
            self._buffers.keep()
        else:
            self._buffers.restore()

    def validate(self) -> np.ndarray:
        return np.array([self._job.validate()])
