"""The one interface behind which a population's gradients are computed.

| Back end | Runs |
| --- | --- |
| `Single` | one member, by plain autograd. A population of these goes one by one |
| `Stacked` | one member's traced pass under `vmap` |
| `Compiled` | that pass compiled to C |
| `CudaGraphed` | the `vmap` pass replayed as a CUDA graph |
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
from torch import Tensor, nn

from lhopt_env.optim.average import Average
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.invalid.guard import Skip
from lhopt_env.optim.params import Gradients, Param
from lhopt_env.optim.rules.base import Kernels


class CannotStack(Exception):
    """The task's members have to run one by one. The message says why."""


class Backend(ABC):
    """The models and the data of some members. Arrays are `[members]`. A deep copy continues exactly as they would."""

    members: int
    params: list[Param]
    model: nn.Module
    """One member's, for its structure."""
    kernels: Kernels
    """How the optimiser's functions run on these weights."""
    randomness: AbstractContextManager[None]
    """To be entered around training steps."""

    @abstractmethod
    def open_window(self, optimizer: InnerOptimizer) -> None:
        """Follows a decision, where it moved something inside the model."""

    @abstractmethod
    def gradients(self, active: np.ndarray) -> tuple[Gradients, np.ndarray]:
        """The gradients and the losses of the next batch."""

    @property
    @abstractmethod
    def new_epoch(self) -> np.ndarray:
        """Whose batch was the first of an epoch."""

    @abstractmethod
    def examples(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        """For each of `rows`, the fingerprints of the examples in its last batch."""

    @abstractmethod
    def commit(self, valid: np.ndarray, optimizer: InnerOptimizer) -> None:
        """Ends the step that `optimizer` has taken. An invalid one leaves no trace in the model."""

    @abstractmethod
    def statistics(self) -> dict[str, Tensor]:
        """The buffers that are averaged with the weights."""

    @abstractmethod
    def averaged(self, average: Average) -> AbstractContextManager[None]:
        """Inside, the members hold their averaged weights."""

    @abstractmethod
    def validate(self) -> np.ndarray:
        """The mean loss on the task's validation batches."""

    @property
    @abstractmethod
    def diagnosis(self) -> str:
        """What is known of the latest skipped step."""

    @property
    def skips(self) -> Sequence[Skip]:
        """The latest skipped steps. A stack does not record them."""
        return ()

    def restart(self, member: int, seed: int) -> None:
        """Gives one of several members the weights and the batches of a new episode."""
        raise NotImplementedError("A lone member is replaced with its whole run.")

    def copy_member(self, source: int, target: int) -> None:
        """Gives one of several members the weights, the buffers and the coming batches of another."""
        raise NotImplementedError("A lone member is replaced with its whole run.")
