"""The network that a policy file can hold, in NumPy: standardise, remember, then linear layers."""

import math
from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np
from pydantic import Field

from lhopt_env.settings import Settings

# Observations are clipped to this many standard deviations, so that a run unlike any in training stays near them.
REACH = 4.0
# The gates of each recurrent cell, and the vectors that it remembers.
CELLS = {"gru": (3, 1), "lstm": (4, 2)}
_CELL_TENSORS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * _sigmoid(x),
}


class Design(Settings):
    """What the shapes of a policy's weights do not tell. The defaults are those of format 1."""

    activation: Literal["tanh", "relu", "silu"] = "tanh"
    output: Literal["mean", "likeliest", "clipped", "squashed"] = "mean"
    """The outputs are logits of discrete moves, whose mean or likeliest is taken. Or there is one for each action,
    which is brought within [-1, 1] by clipping or by tanh, and 1 is the largest move."""
    reach: float | None = Field(default=REACH, gt=0)

    @property
    def discrete(self) -> bool:
        return self.output in ("mean", "likeliest")


class Network:
    """`weights` holds "centre" and "spread", then "0.weight", "0.bias", "1.weight" and so on, each after `prefix`.

    It may hold a GRU or an LSTM under torch's names, such as "gru.weight_ih_l0". The first linear layer then reads the
    cell's output, or the inputs followed by that output.
    """

    def __init__(self, weights: Mapping[str, np.ndarray], prefix: str, inputs: int, outputs: int, design: Design):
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
        for layer, rows in enumerate([*self.widths, outputs]):
            shapes |= {f"{layer}.weight": (rows, width), f"{layer}.bias": (rows,)}
            width = rows
        self.shapes = {prefix + name: shape for name, shape in shapes.items()}
        """The tensors that it needs."""

    def _size(self, name: str) -> int:
        return math.prod(np.shape(self._weights.get(self._prefix + name, ())))

    def _count(self, pattern: str) -> int:
        return next(n for n in range(len(self._weights) + 1) if self._prefix + pattern.format(n) not in self._weights)

    def _get(self, name: str) -> np.ndarray:
        return self._weights[self._prefix + name]

    @property
    def memory_size(self) -> int:
        return self._depth * self._parts * self.hidden

    def __call__(self, x: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From `[..., inputs]` and `[..., memory_size]` to `[..., outputs]` and the new memory."""
        reach = self._design.reach or np.inf
        x = ((x - self._get("centre")) / self._get("spread")).clip(-reach, reach)
        if self.cell:
            output, remembered = x, []
            for layer, state in enumerate(np.split(memory, self._depth, -1)):
                remembered.append(self._remember(layer, output, state))
                output = remembered[-1][..., : self.hidden]
            x, memory = np.concatenate([x, output], -1) if self.skips else output, np.concatenate(remembered, -1)
        for layer in range(len(self.widths) + 1):
            x = ACTIVATIONS[self._design.activation](x) if layer else x
            x = x @ self._get(f"{layer}.weight").T + self._get(f"{layer}.bias")
        return x, memory

    def _remember(self, layer: int, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        """One step of `torch.nn.GRU`, whose state is h, or of `torch.nn.LSTM`, whose state is h followed by c."""
        w_input, w_state, b_input, b_state = (self._get(f"{self.cell}.{name}_l{layer}") for name in _CELL_TENSORS)
        new, old = x @ w_input.T + b_input, state[..., : self.hidden] @ w_state.T + b_state
        if self.cell == "lstm":
            write, keep, candidate, show = np.split(new + old, 4, -1)
            cell = _sigmoid(keep) * state[..., self.hidden :] + _sigmoid(write) * np.tanh(candidate)
            return np.concatenate([_sigmoid(show) * np.tanh(cell), cell], -1)
        last = 2 * self.hidden
        recall, keep = np.split(_sigmoid(new + old)[..., :last], 2, -1)
        return keep * state + (1 - keep) * np.tanh(new[..., last:] + recall * old[..., last:])
