"""A running average of the weights, which stands in for the cool-down of a run that has not had one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lhopt_env.devices import copy_each, upload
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
    restarted: np.ndarray = entry("params")
    """The count from which each parameter's average goes."""


class Average:
    """Update t counts in proportion to t^POWER (Shamir and Zhang 2013).

    Its weights are added only before the next update, so they are as the loop has masked or clamped them since.
    """

    def __init__(self, params: Sequence[Param], members: int, kept: bool) -> None:
        self._params, self.kept, self.state = params, kept, AverageState(members, params=len(params))
        self.statistics: dict[str, Tensor] = {}
        self.frozen = [False] * len(params)
        """These have no average."""
        self._statistics_shares: np.ndarray | None = None

    def _shares(self, restarted: np.ndarray) -> np.ndarray:
        """`[members]`: the share of the present weights in an average that goes from `restarted`."""
        state = self.state
        return 1 - (np.maximum(state.added - restarted, 0) / np.maximum(state.count - restarted, 1)) ** (POWER + 1)

    def before_update(self, due: np.ndarray) -> None:
        """Of the members `due`."""
        state = self.state
        if np.count_nonzero(adding := due & (state.count - state.added > state.count // DENSE_UPDATES)):
            # Only a single run restarts some of its parameters.
            by_start: dict[float, list[tuple[dict[str, Tensor], str, Tensor]]] = {}
            for param, frozen, start in zip(self._params, self.frozen, state.restarted[0].tolist(), strict=True):
                # A 16-bit parameter that has learned stands here as its master copy.
                if param.state and param.weight.element_size() > 2 and not frozen:
                    by_start.setdefault(start, []).append((param.state, "average", param.weight))
            for start in sorted(by_start):
                self._statistics_shares = shares = adding * self._shares(np.array(start))
                _move(by_start[start], shares)
            state.added[adding] = state.count[adding]
        state.count += due

    def add_statistics(self, buffers: Mapping[str, Tensor]) -> None:
        """After each step, whoever owns the model shows its `STATISTICS`."""
        shares, self._statistics_shares = self._statistics_shares, None
        if shares is not None:
            _move([(self.statistics, name, buffer.float()) for name, buffer in buffers.items()], shares)

    def restart(self, indices: Sequence[int]) -> None:
        """These parameters' averages begin again from their present weights, and so do the `statistics`."""
        self.state.restarted[:, indices] = self.state.count[:, None]

    def freeze(self, frozen: list[bool]) -> None:
        self.frozen = frozen
        for param in (param for param, is_frozen in zip(self._params, frozen, strict=True) if is_frozen):
            param.state.pop("average", None)

    @property
    def indices(self) -> list[int]:
        """Of the parameters that have an average."""
        return [index for index, param in enumerate(self._params) if "average" in param.state]

    @torch.no_grad()
    def write(self, weights: Sequence[Tensor], buffers: Mapping[str, Tensor], with_latest: bool = True) -> None:
        """Replaces a model's present `weights`, one for each parameter, and `buffers` with their averages."""
        state = self.state
        for index in self.indices:
            now, shares = weights[index], self._shares(state.restarted[:, index])
            mixed = _mixed(self._params[index].state["average"], now, shares if with_latest else shares // 1)
            # A weight that was pruned stays so, however small the change was.
            now.copy_(mixed.where(now != 0, 0))
        # Leaning towards the latest statistics makes up for their lag.
        lean = np.minimum(1, STATISTICS_LAG * (POWER + 1) / np.maximum(state.count - state.restarted.max(1), 1))
        for name, average in self.statistics.items():
            if name in buffers and buffers[name].shape == average.shape:
                buffers[name].copy_(_mixed(average, buffers[name], lean))
        torch.clear_autocast_cache()


def _by_row(values: np.ndarray, like: Tensor) -> Tensor:
    return upload(values.astype(np.float32), like.device).to(like.dtype).view(-1, *[1] * (like.ndim - 1))


def _mixed(average: Tensor, now: Tensor, shares: np.ndarray) -> Tensor:
    average = average.to(now.device)
    # A share of 1 would not wipe out a NaN of a member's run before.
    mixed = average.nan_to_num(0, 0, 0).lerp(now.to(average.dtype), _by_row(shares, average))
    return mixed.view(now.shape)


@torch.no_grad()
def _move(places: Sequence[tuple[dict[str, Tensor], str, Tensor]], shares: np.ndarray) -> None:
    """Each is where an average is kept, its key there, and the tensor that it follows."""
    for kept, key, now in places:
        if key not in kept or kept[key].shape != now.shape:
            kept[key] = now.detach().clone()
        elif kept[key].dtype != now.dtype or kept[key].device != now.device:
            kept[key] = kept[key].to(now)
        if len(shares) > 1:
            kept[key].nan_to_num_(0, 0, 0).lerp_(now, _by_row(shares, now))
    if len(shares) == 1 and places:
        torch._foreach_lerp_([kept[key] for kept, key, _ in places], [now for *_, now in places], float(shares[0]))


@contextmanager
def restoring(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Any change to them is undone exactly on leaving."""
    before = {tensor: tensor.detach().clone() for tensor in tensors}
    try:
        yield
    finally:
        copy_each(list(before), list(before.values()))
