"""What an update rule is. Its tensors have a row for each member and each parameter of one shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor


class Coefficients(NamedTuple):
    """The numbers for one update: `[rows, 1]` each, or one row's floats.

    A row that does not update has `lr`, `mix` and `mix_two` zero, which leaves it as it is, bit for bit.
    """

    lr: Any
    weight_decay: Any
    shrink: Any
    """1 - lr weight_decay."""
    mix: Any
    """1 - beta."""
    mix_two: Any
    adam_gain: Any
    """Both of Adam's bias corrections as one factor. They come from the products of all betas so far, since the usual
    `1 - beta ** step` is wrong once a beta has moved."""
    eps: Any
    """Epsilon, for the variance before its correction."""
    sgd_gain: Any
    """The momentum's bias correction, over the running RMS of the whole gradient."""
    scale: Any
    """The factor on the gradient, which clips it and takes the mean of an accumulation."""


class Kernels:
    """Runs a rule's inner functions. A population's back end may compile them."""

    def along_rows(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """For a function of `[rows, weights]` and `[rows, 1]` that treats each weight alone, or sums over them."""
        return function(*tensors)

    def across_members(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For a function that treats each row of its tensors alone, and gives a tensor or nothing."""
        return function(*arguments)


PLAIN = Kernels()


@dataclass
class Context:
    """What a rule may read beside its gradient and its state."""

    k: Coefficients
    kernels: Kernels
    weights: Callable[[], Tensor]
    counts: Any = None
    """A list of each row's updates so far, this one included. Zero for a row that does not update."""
    stale: np.ndarray | None = None
    """`[rows]`: whose preconditioners are due to be worked out again."""


@dataclass(frozen=True)
class Rule:
    """State in, direction out. Parameters of one shape with equal rules are stacked."""

    buffers: ClassVar[tuple[str, ...]] = ("momentum",)
    """The names of the state that has the weights' shape."""
    elementwise: ClassVar[bool] = False
    """Whether it treats each weight alone. It then works on a shard, and has a `last_direction`."""

    def extra_state(self) -> dict[str, tuple[int, ...]]:
        """One row's shape of each other tensor of state. All state starts at zero."""
        return {}

    def next_refresh(self, steps: Any, count: Any) -> Any:
        """The step from which preconditioners that are worked out now count as stale, if the rule has any."""
        return None

    def direction(self, gradient: Tensor, state: dict[str, Tensor], context: Context) -> Tensor:
        """Takes `k.scale * gradient` into the state, and gives u: the step before the rate and the weight decay."""
        raise NotImplementedError

    def for_one_matrix(self) -> "Rule":
        """The same rule for rows that each hold one matrix of a stack."""
        return self

    def changes(self, context: Context) -> tuple[str, ...]:
        """The names of the extra state that `direction` is about to write to."""
        return tuple(self.extra_state())

    def follow(self, gradient: Tensor, state: dict[str, Tensor], context: Context) -> None:
        """Moves the buffers as `direction` does, where another rank works that out. It works on a shard."""
        state["momentum"].lerp_(gradient * context.k.scale, context.k.mix)

    def last_direction(self, state: dict[str, Tensor], context: Context) -> Tensor:
        """u of the last update, from any subset of the buffers' columns."""
        raise NotImplementedError
