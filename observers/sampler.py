"""The one sampler: from the tensors of two consecutive steps to the `Snapshot` that trackers read."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lhopt_env.devices import read
from lhopt_env.observers.shards import Shards
from lhopt_env.observers.state import State, entry
from lhopt_env.observers.sums import Sums, arrange, in_units_of

SIZE, UU, WW = map(Sums._fields.index, ("size", "uu", "ww"))


class Sample(NamedTuple):
    """Some tensors at one step."""

    indices: Sequence[int]
    sums: Tensor | np.ndarray
    """`[tensors * members, sums]`: their `dot_products`, and then their `optional_sums`."""
    sizes: Sequence[float]
    """The weights of each tensor that the sums stand for."""
    scales: Sequence[float]
    """The factors on the sums, which are of a subset of those weights."""


class SamplerState(State):
    sums: np.ndarray = entry("tensors", len(Sums._fields))
    first_ww: np.ndarray = entry("tensors")


class Sampler:
    def __init__(
        self, sizes: Sequence[int] | np.ndarray, members: int, needs: Collection[str], shards: Shards | None
    ) -> None:
        self._sizes, self._members = np.maximum(sizes, 1), members
        self._needs, self._shards = needs, shards
        self.state = SamplerState(members, tensors=len(sizes))

    def start(self, ww: np.ndarray, where: np.ndarray) -> None:
        """Notes the `[members, tensors]` sums of squared weights that growth is measured from."""
        np.copyto(self.state.first_ww, ww, where=where)

    def measure(self, samples: Iterable[Sample]) -> np.ndarray:
        """`[members, tensors, sums]` of one step, in one transfer to the host and one all-reduce."""
        sums, rows, described = np.zeros_like(self.state.sums), [], list[tuple[int, float, float]]()
        for sample in samples:
            rows.append(sample.sums)
            described += zip(sample.indices, sample.sizes, sample.scales, strict=True)
        if rows:
            order, sizes, scales = map(np.array, zip(*described, strict=True))
            measured = np.concatenate(read(rows)).reshape(len(order), self._members, -1)
            found = arrange(measured.transpose(1, 0, 2), sizes, self._needs)
            found[..., SIZE + 1 :] *= scales[:, None]
            if self._shards is not None:
                found[0, :, SIZE + 1 :] = self._shards.add_up(found[0, :, SIZE + 1 :], order.tolist())
            sums[:, order] = found
        return sums

    def add(self, sums: np.ndarray, gradient_norm: np.ndarray, rows: np.ndarray) -> None:
        """Adds what `measure` gave for `rows`, with the gradients in units of `[members]` norms."""
        np.add(self.state.sums, in_units_of(gradient_norm, sums), out=self.state.sums, where=rows[:, None, None])

    def forget(self, rows: np.ndarray, memory: float) -> None:
        self.state.sums[rows] *= memory

    @property
    def sampled(self) -> np.ndarray:
        """`[members, tensors]`: which have had a gradient in a sample."""
        return self.state.sums[..., SIZE] > 0

    def columns(self, sums: np.ndarray, rates: np.ndarray, added_ww: Any = None) -> list[np.ndarray]:
        """`[members, tensors]` each, which add up over a scope. Each squared weight counts `added_ww` larger."""
        found = list(sums.transpose(2, 0, 1))
        first_ww = self.state.first_ww * (found[SIZE] / self._sizes)
        if added_ww is not None:
            found[WW], first_ww = found[WW] + added_ww * found[SIZE], first_ww + added_ww * found[SIZE]
        return [*found, rates**2 * found[UU], first_ww]


def sampled(columns: np.ndarray) -> tuple[Sums, np.ndarray, np.ndarray]:
    """The first fields of a `Snapshot`, from `Sampler.columns` that were added up by scope."""
    count = len(Sums._fields)
    return Sums(*columns[:count]), columns[count], columns[count + 1]
