"""What a task really is, so that cached runs outlive a refactoring but not a change to the task."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lhopt_env.tasks.examples import as_examples
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.randomness import Purpose, Randomness
from lhopt_env.tasks.task import Task

# Wide enough for the rounding differences between CPUs, which are near 1e-6.
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Fingerprint:
    """Identifies a task.

    Attributes:
        exact: A hash of its settings, its data, its weights' shapes and, for a user's task, its file.
        probes: Norms and losses of the untrained model. They are compared with a tolerance, which no hash allows.
    """

    exact: str
    probes: list[float]

    def matches(self, other: "Fingerprint") -> bool:
        same = (self.exact, len(self.probes)) == (other.exact, len(other.probes))
        return same and np.allclose(self.probes, other.probes, rtol=TOLERANCE, atol=0)


def _absorb(digest: Any, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        digest.update(f"{value.dtype}{tuple(value.shape)}".encode())
        digest.update(value.detach().to_dense().contiguous().flatten().view(torch.uint8).numpy())
    elif isinstance(value, np.ndarray):
        digest.update(value.tobytes())
    elif isinstance(value, Mapping):
        _absorb(digest, list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            _absorb(digest, item)
    else:
        # The repr of any other object may hold its address.
        plain = isinstance(value, str | bytes | int | float | torch.dtype | None)
        digest.update(f"{value!r};".encode() if plain else type(value).__name__.encode())


def _content(batches: Iterable[Any], drawn: Iterable[Any]) -> Iterable[Any]:
    examples = as_examples(batches)
    return drawn if examples is None else [examples.tensors, examples.batch_size, examples.shuffle, examples.drop_last]


def fingerprint(task: Task, source: bytes = b"") -> Fingerprint:
    assert task.validation is not None
    job = Job(replace(task, fault_rate=0.0), seed=0)
    weights = list(job.model.parameters())
    probes = [sum(float(weight.detach().double().square().sum()) for weight in weights)]
    with job.randomness:
        for _ in range(3):
            loss = job.loss(job.next_batch())
            loss.backward()
            gradients = (weight.grad.to_dense() for weight in weights if weight.grad is not None)
            probes += [loss.item(), sum(float(gradient.double().square().sum()) for gradient in gradients) ** 0.5]
    probes.append(job.validate())

    digest = hashlib.sha256(source)
    _absorb(digest, [task.steps, task.lr, float(task.fault_rate), task.autocast])
    _absorb(digest, [(*weight.shape, weight.dtype, weight.requires_grad) for weight in weights])
    for part in _content(task.train, (job.next_batch() for _ in range(task.steps))):
        _absorb(digest, part)
    with Randomness(0, Purpose.VALIDATION, job.device, task.validation):
        for part in _content(task.validation, task.validation):
            _absorb(digest, part)
    return Fingerprint(digest.hexdigest()[:24], np.nan_to_num(probes).tolist())
