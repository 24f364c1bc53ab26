"""Summaries of the values in a tensor. They have units, and their quantiles do not add over shards."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lhopt_env.observers.state import State, entry

KINDS = ("weights", "updates", "gradients", "activations")
FIELDS = ("norm", "mean", "variance", "median", "p10", "p90", "iqr")


def summarise(values: Tensor, fields: tuple[str, ...] = FIELDS) -> Tensor:
    """`[members, values]` to `[members, fields]`. Quantiles interpolate linearly, and the variance divides by n."""
    values = values.detach().cpu().double()
    found = {"norm": values.norm(dim=1), "mean": values.mean(1), "variance": values.var(1, correction=0)}
    if not set(fields) <= set(found):
        # torch.quantile refuses more than 2^24 values.
        ordered = values.sort(dim=1).values

        def quantile(share: float) -> Tensor:
            below, rest = divmod(share * (ordered.shape[1] - 1), 1)
            return ordered[:, int(below)].lerp(ordered[:, int(below) + (rest > 0)], rest)

        found |= {"median": quantile(0.5), "p10": quantile(0.1), "p90": quantile(0.9)}
        found["iqr"] = quantile(0.75) - quantile(0.25)
    return torch.stack([found[field] for field in fields], dim=1)


class SummaryState(State):
    values: np.ndarray = entry("kinds", "scopes", "fields")
    samples: np.ndarray = entry()
    """In this window."""


class Summaries:
    """For each kind of tensor and each of the `[tensors, scopes]`: the latest summary, or the window's mean."""

    def __init__(
        self, members: int, kinds: Sequence[str], scopes: np.ndarray, fields: tuple[str, ...], over: str
    ) -> None:
        self.kinds, self._scopes, self._fields, self._over = kinds, scopes, fields, over
        self.state = SummaryState(members, kinds=len(kinds), scopes=scopes.shape[1], fields=len(fields))

    def add(self, tensors: Mapping[str, Mapping[int, Tensor]], rows: np.ndarray) -> None:
        state = self.state
        state.samples += rows
        mix = 1 / state.samples[rows, None] if self._over == "window" else 1
        for which, kind in enumerate(self.kinds):
            for scope, inside in enumerate(self._scopes.T):
                # A module's weight and bias share one output.
                if chosen := dict.fromkeys(tensor for index, tensor in tensors[kind].items() if inside[index]):
                    values = torch.cat([tensor.reshape(len(rows), -1) for tensor in chosen], dim=1)
                    found = np.nan_to_num(summarise(values, self._fields).numpy()[rows])
                    state.values[rows, which, scope] = mix * found + (1 - mix) * state.values[rows, which, scope]

    def next_window(self, rows: np.ndarray) -> None:
        self.state.samples[rows] = 0

    def report(self) -> dict[str, np.ndarray]:
        return {kind: self.state.values[:, which].copy() for which, kind in enumerate(self.kinds)}
