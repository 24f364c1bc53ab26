"""What an update rule is given. A rule is written once: for one member its numbers are floats, for a stack columns."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lhopt_env.backends.c.compiler import Compiler
from lhopt_env.optim.params import Param


class Coefficients(NamedTuple):
    """One param's numbers for one update: floats, or `[members, 1]`.

    A member that does not update has `lr`, `mix` and `mix_two` zero, which leaves it as it is, bit for bit.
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
    adam_rate: Any
    """lr adam_gain."""
    eps: Any
    """Epsilon, for the variance before its correction."""
    sgd_gain: Any
    """The momentum's bias correction, over the running RMS of the whole gradient."""
    count: Any
    """The param's updates so far, this one included."""
    scale: Any
    """The factor on the gradient, which clips it and takes the mean of an accumulation."""


class Stack(NamedTuple):
    """What all params share in one update."""

    members: int
    rows: Tensor | None
    """The members that may update, or `None` for all."""
    dtype: torch.dtype | None
    """For orthogonalising."""
    refresh: Tensor | None
    """The members whose preconditioners are due to be worked out again, or `None` for none."""
    compiler: Compiler


class Refreshing(NamedTuple):
    """When a transform's preconditioners are worked out again."""

    steps: int
    """At the first update after each multiple of this. Counting steps keeps a stack in time however it accumulates."""
    first_updates: int
    """And at each of these."""


class Transform(Protocol):
    buffers: tuple[str, ...]
    """The names of its state. Each has the weight's shape, and starts at zero."""
    refreshing: Refreshing | None

    def update(self, param: Param, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        """Takes `k.scale * gradient` into the state, and moves the weight."""

    def direction(self, param: Param, k: Coefficients, compiler: Compiler) -> Tensor:
        """u of the last update: the step before the rate and the weight decay."""


def descend(weight: Tensor, direction: Tensor, rate: Any, shrink: Any) -> None:
    if isinstance(rate, Tensor):
        weight.mul_(shrink).addcmul_(direction, rate, value=-1)
    else:
        weight.mul_(shrink).add_(direction, alpha=-rate)
