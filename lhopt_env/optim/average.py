"""A running average of the weights, which stands in for the cool-down of a run that has not had one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lhopt_env.devices import upload
from lhopt_env.observers.state import State, entry
from lhopt_env.optim.params import Param

# The average is of about the last 1 / POWER of the run. More lags less, and removes less noise.
POWER = 6
# A long run adds only every so many updates: that is cheaper, and smaller shares would be lost to rounding.
DENSE_UPDATES = 500
# The buffers of batch norm that belong to the weights, and are averaged with them.
STATISTICS = ("running_mean", "running_var")
# At the usual momentum of 0.1 they lag this many steps behind the weights.
STATISTICS_LAG = 9


class AverageState(State):
    count: np.ndarray = entry()
    """Updates since the average began."""
    added: np.ndarray = entry()
    """The count at which the weights were last added."""


class Average:
    """Update t counts in proportion to t^POWER (Shamir and Zhang 2013). A frozen parameter has no average."""

    def __init__(self, params: Sequence[Param], members: int, kept: bool) -> None:
        self._params, self.kept, self.state = params, kept, AverageState(members)
        self.statistics: dict[str, Tensor] = {}
        self._shares: np.ndarray | None = None

    def add(self, due: np.ndarray) -> None:
        """After an update of the members `due`."""
        state = self.state
        state.count += due
        due = due & (state.count - state.added > state.count // DENSE_UPDATES)
        if np.count_nonzero(due):
            self._shares = due * (1 - (state.added / np.maximum(state.count, 1)) ** (POWER + 1))
            state.added[due] = state.count[due]
            # A 16-bit parameter that has learned stands here as its master copy.
            learning = [param for param in self._params if param.state and param.weight.element_size() > 2]
            _move([(param.state, "average", param.weight) for param in learning], self._shares)

    def add_statistics(self, buffers: Mapping[str, Tensor]) -> None:
        """After each step, whoever owns the model shows its `STATISTICS`."""
        shares, self._shares = self._shares, None
        if shares is not None:
            _move([(self.statistics, name, buffer.float()) for name, buffer in buffers.items()], shares)

    def restart_from(self, weights: Sequence[Tensor], buffers: Mapping[str, Tensor]) -> None:
        """Sets the average to a model's present values."""
        assign([(average, own) for own, average in self._of_weights(weights)])
        assign([(average, buffers[name]) for name, average in self.statistics.items()])

    def _of_weights(self, weights: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [(own, p.state["average"]) for own, p in zip(weights, self._params, strict=True) if "average" in p.state]

    def pairs(self, weights: Sequence[Tensor], buffers: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Those of a model's `weights`, one for each parameter, and `buffers` that have an average, with it."""
        pairs = self._of_weights(weights)
        # Leaning towards the latest statistics makes up for their lag.
        lean = np.minimum(1, STATISTICS_LAG * (POWER + 1) / np.maximum(self.state.count, 1)).astype(np.float32)
        for name, average in self.statistics.items():
            now = buffers[name]
            pairs.append((now, average.lerp(now.to(average), _by_row(lean, average).to(average))))
        if (begun := self.state.count > 0).all():
            return pairs
        return [(own, average.where(_by_row(begun, own), own)) for own, average in pairs] if begun.any() else []


def _by_row(values: np.ndarray, like: Tensor) -> Tensor:
    return upload(values, like.device).view(-1, *[1] * (like.ndim - 1))


@torch.no_grad()
def _move(places: Sequence[tuple[dict[str, Tensor], str, Tensor]], shares: np.ndarray) -> None:
    """Each is where an average is kept, its key there, and the tensor that it follows."""
    for kept, key, now in places:
        if key not in kept or kept[key].dtype != now.dtype or kept[key].device != now.device:
            kept[key] = kept.get(key, now).to(now, copy=True)
        if len(shares) > 1:
            # A member's first share is 1, which would not wipe out a NaN of the run before.
            kept[key].nan_to_num_(0, 0, 0).lerp_(now, _by_row(shares.astype(np.float32), now))
    if len(shares) == 1 and places:
        torch._foreach_lerp_([kept[key] for kept, key, _ in places], [now for *_, now in places], float(shares[0]))


@torch.no_grad()
def assign(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copies the second of each pair into the first."""
    if pairs:
        torch._foreach_copy_([first for first, _ in pairs], [second for _, second in pairs])
        torch.clear_autocast_cache()


@contextmanager
def holding(pairs: Sequence[tuple[Tensor, Tensor]], also: Iterable[Tensor] = ()) -> Iterator[None]:
    """`assign`, which is undone exactly on leaving. So is any change to the tensors `also`."""
    before = [(own, own.detach().clone()) for own in dict.fromkeys([*(own for own, _ in pairs), *also])]
    try:
        assign(pairs)
        yield
    finally:
        assign(before)
