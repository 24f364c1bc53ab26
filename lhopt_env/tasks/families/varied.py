"""The family that the shipped policy is trained on: any other family's job, at any length and in any parameterisation.

An agent that meets each job in one form only can tell the jobs apart by their form, and learns them by heart.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.tasks.examples import Examples
from lhopt_env.tasks.families.drawing import Draw
from lhopt_env.tasks.families.samples import log_uniform
from lhopt_env.tasks.task import Task

# Ranges of the length, with their shares. A long run teaches no more than a short one, and costs far more.
LENGTHS = {(20, 100): 0.24, (100, 600): 0.6, (600, 2500): 0.13, (2500, 30_000): 0.03}
# A family's share is 1, unless it stands here. Those with more hold several kinds of the commonest jobs, or are the
# few that haste ruins for good. Those with none only change a length or a start, as this one does for all.
SHARES = {"short": 0, "rescaled": 0} | {
    **{"code": 4, "transformer": 3, "repetition": 3, "classification": 3, "images": 3, "residual": 2},
    **{"field": 2, "few-labels": 2, "unscaled": 2, "deep": 2, "branches": 2, "convolution": 2, "autoencoder": 2},
    **{"exploration": 5, "bandit": 2, "stream": 2, "scarce": 18},
    **{"surrogate": 10, "separable": 6, "interpolation": 3},
    **{"fine-tuning": 4, "adaptation": 3, "adapters": 2},
}
# One long run of these would take as long as hundreds of other episodes, so they are not drawn for one.
COSTLY = (
    *("code", "transformer", "adaptation", "recurrent", "residual", "images", "repetition", "augmented", "wide"),
    *("convolution", "autoencoder", "field", "factors"),
)
LONGEST_COSTLY = 1200
# A family's data is never cut to fewer examples. Most could not be learned from them, and would reward standing still.
FEWEST = 384
# People's long runs mostly have data to match, and those of the other families go over theirs many times.
LONG_SHARES = SHARES | dict.fromkeys(COSTLY, 0) | {"stream": 20, "surrogate": 30, "separable": 15, "scarce": 35}
# What may happen to a tensor's start, with its share: the range of the factor on it, and that of its unit.
CHANGES = {
    ((1, 1), (1, 1)): 0.74,
    ((1e-4, 0.3), (1, 1)): 0.14,
    ((2, 100), (1, 1)): 0.03,
    ((0, 0), (1, 1)): 0.03,
    ((1, 1), (0.01, 100)): 0.06,
}


class InUnits(nn.Module):
    """Stores each of a model's parameters in a unit of its own. The units are a buffer, so one graph serves all."""

    units: Tensor

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("units", torch.ones(sum(each.requires_grad for each in model.parameters())))

    def trained(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.model.named_parameters() if each.requires_grad}

    def forward(self, *inputs: Any) -> Any:
        used = {name: each * unit for (name, each), unit in zip(self.trained().items(), self.units, strict=False)}
        return torch.func.functional_call(self.model, used, inputs)


def _choose(rng: np.random.Generator, shares: Mapping[Any, float]) -> Any:
    weights = np.array(list(shares.values()))
    return list(shares)[rng.choice(len(shares), p=weights / weights.sum())]


def _within(rng: np.random.Generator, low: float, high: float) -> float:
    return low if low == high else log_uniform(rng, low, high)


@dataclass(frozen=True)
class _Reparameterised:
    build: Callable[[], nn.Module]
    seed: int

    def __call__(self) -> nn.Module:
        model, rng = InUnits(self.build()), np.random.default_rng(self.seed)
        # A recurrent layer holds on to the weights of its last call, which a stack takes for hidden state.
        in_units = not any(isinstance(module, nn.RNNBase) for module in model.modules())
        changed, common = rng.random() < 0.35, log_uniform(rng, 1 / 64, 64) if rng.random() < 0.02 else 1
        with torch.no_grad():
            for index, weight in enumerate(model.trained().values()):
                factor, unit = (_within(rng, *each) for each in _choose(rng, CHANGES)) if changed else (1, 1)
                model.units[index] = unit * common if in_units else 1
                weight.mul_(factor / model.units[index])
        return model if in_units else model.model


def varied(families: Mapping[str, Draw]) -> Draw:
    short, long = ({name: shares.get(name, 1) for name in families} for shares in (SHARES, LONG_SHARES))

    def draw(rng: np.random.Generator) -> Task:
        """Any family's job, for 20 to 30,000 steps, with tensors that start at odd sizes or are stored in odd units."""
        steps = round(_within(rng, *_choose(rng, LENGTHS)))
        name = _choose(rng, long if steps > LONGEST_COSTLY else short)
        task = families[name](rng)
        train = task.train
        assert isinstance(train, Examples)
        if rng.random() < 0.15:
            examples = max(FEWEST, train.batch_size, round(steps * train.batch_size / log_uniform(rng, 3, 200)))
            train = replace(train, tensors=tuple(tensor[:examples] for tensor in train.tensors))
        lr = log_uniform(rng, 1e-5, 0.2) if rng.random() < 0.12 else None
        model = _Reparameterised(task.model, int(rng.integers(2**31)))
        return replace(task, model=model, train=train, steps=steps, lr=lr, name=name)

    return draw
