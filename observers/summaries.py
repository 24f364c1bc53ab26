"""Summaries of the values in a tensor. They have units, and their quantiles do not add over shards."""

import torch
from torch import Tensor

KINDS = ("weights", "updates", "gradients", "activations")
FIELDS = ("norm", "mean", "variance", "median", "p10", "p90", "iqr")


def summarise(values: Tensor, fields: tuple[str, ...] = FIELDS) -> Tensor:
    """`[members, values]` to `[members, fields]`. Quantiles interpolate linearly, and the variance divides by n."""
    values = values.detach().double()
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
