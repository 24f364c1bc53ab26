"""The network that a policy file can hold: standardise, remember, then linear layers.

It runs on NumPy's arrays in a policy, and on torch's tensors in training.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field

from lhopt_env.settings import Settings

# Observations are clipped to this many standard deviations, so that a run unlike any in training stays near them.
REACH = 4.0
# The gates of each recurrent cell, and the vectors that it remembers.
CELLS = {"gru": (3, 1), "lstm": (4, 2)}
_CELL_TENSORS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def library_of(array: Any) -> Any:
    return torch if isinstance(array, torch.Tensor) else np


def _tanh(x: Any) -> Any:
    return library_of(x).tanh(x)


def _sigmoid(x: Any) -> Any:
    return (1 + _tanh(x / 2)) / 2


def _parts(x: Any, count: int) -> list[Any]:
    width = x.shape[-1] // count
    return [x[..., index * width : (index + 1) * width] for index in range(count)]


ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "tanh": _tanh,
    "relu": lambda x: x.clip(0),
    "silu": lambda x: x * _sigmoid(x),
}


class Design(Settings):
    """What the shapes of a policy's weights do not tell. The defaults are those of format 1."""

    activation: Literal["tanh", "relu", "silu"] = "tanh"
    output: Literal["mean", "likeliest", "clipped", "squashed"] = "mean"
    """The outputs are logits of discrete moves, whose mean or likeliest is taken. Or there is one for each action,
    which is brought within [-1, 1] by clipping or by tanh, and 1 is the largest move."""
    gated: bool | Literal["softly"] = False
    """Whether the accumulation moves only where updates cost something, and the decay only where data repeats. With
    "softly" those moves are also small where updates cost little, or there are few weights for each example."""
    reach: float | None = Field(default=REACH, gt=0)

    @property
    def discrete(self) -> bool:
        return self.output in ("mean", "likeliest")


class Network:
    """`weights` holds "centre" and "spread", then "0.weight", "0.bias", "1.weight" and so on, each after `prefix`.

    It may hold a GRU or an LSTM under torch's names, such as "gru.weight_ih_l0". The first linear layer then reads the
    cell's output, or the inputs followed by that output. A "direct.weight" adds a linear map of the inputs to the
    outputs.
    """

    def __init__(self, weights: Mapping[str, Any], prefix: str, inputs: int, outputs: int, design: Design):
        self._weights, self._prefix, self._design = weights, prefix, design
        self.cell = next((cell for cell in CELLS if f"{prefix}{cell}.bias_hh_l0" in weights), None)
        gates, self._parts = CELLS.get(self.cell or "", (1, 0))
        self.hidden = self._size(f"{self.cell}.bias_hh_l0") // gates
        self._depth = self._count(f"{self.cell}.bias_hh_l{{}}")
        self.widths = [self._size(f"{layer}.bias") for layer in range(self._count("{}.bias") - 1)]
        shapes: dict[str, tuple[int, ...]] = {"centre": (inputs,), "spread": (inputs,)}
        width, rows = inputs, gates * self.hidden
        for layer in range(self._depth):
            sizes = ((rows, width), (rows, self.hidden), (rows,), (rows,))
            shapes |= {f"{self.cell}.{name}_l{layer}": size for name, size in zip(_CELL_TENSORS, sizes, strict=True)}
            width = self.hidden
        self.skips = bool(self.cell) and np.shape(weights.get(f"{prefix}0.weight", ()))[1:] == (inputs + width,)
        width += inputs * self.skips
        self._direct = f"{prefix}direct.weight" in weights
        shapes |= {"direct.weight": (outputs, inputs)} if self._direct else {}
        for layer, rows in enumerate([*self.widths, outputs]):
            shapes |= {f"{layer}.weight": (rows, width), f"{layer}.bias": (rows,)}
            width = rows
        self.shapes = {prefix + name: shape for name, shape in shapes.items()}
        """The tensors that it needs."""

    def _size(self, name: str) -> int:
        return math.prod(np.shape(self._weights.get(self._prefix + name, ())))

    def _count(self, pattern: str) -> int:
        return next(n for n in range(len(self._weights) + 1) if self._prefix + pattern.format(n) not in self._weights)

    def _get(self, name: str) -> Any:
        return self._weights[self._prefix + name]

    @property
    def memory_size(self) -> int:
        return self._depth * self._parts * self.hidden

    def __call__(self, x: Any, memory: Any) -> tuple[Any, Any]:
        """From `[..., inputs]` and `[..., memory_size]` to `[..., outputs]` and the new memory."""
        reach, xp = self._design.reach or np.inf, library_of(x)
        x = ((x - self._get("centre")) / self._get("spread")).clip(-reach, reach)
        direct = x @ self._get("direct.weight").T if self._direct else 0
        if self.cell:
            output, remembered = x, []
            for layer, state in enumerate(_parts(memory, self._depth)):
                remembered.append(self._remember(layer, output, state))
                output = remembered[-1][..., : self.hidden]
            x, memory = xp.concatenate([x, output], -1) if self.skips else output, xp.concatenate(remembered, -1)
        for layer in range(len(self.widths) + 1):
            x = ACTIVATIONS[self._design.activation](x) if layer else x
            x = x @ self._get(f"{layer}.weight").T + self._get(f"{layer}.bias")
        return x + direct, memory

    def _remember(self, layer: int, x: Any, state: Any) -> Any:
        """One step of `torch.nn.GRU`, whose state is h, or of `torch.nn.LSTM`, whose state is h followed by c."""
        w_input, w_state, b_input, b_state = (self._get(f"{self.cell}.{name}_l{layer}") for name in _CELL_TENSORS)
        new, old = x @ w_input.T + b_input, state[..., : self.hidden] @ w_state.T + b_state
        if self.cell == "lstm":
            write, keep, candidate, show = _parts(new + old, 4)
            cell = _sigmoid(keep) * state[..., self.hidden :] + _sigmoid(write) * _tanh(candidate)
            return library_of(x).concatenate([_sigmoid(show) * _tanh(cell), cell], -1)
        last = 2 * self.hidden
        recall, keep = _parts(_sigmoid(new + old)[..., :last], 2)
        return keep * state + (1 - keep) * _tanh(new[..., last:] + recall * old[..., last:])
