"""From an observation to the moves. Like `Network`, it runs on arrays and on tensors."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from lhopt_env.policy.layers import Design, Network, library_of
from lhopt_env.policy.layout import Layout

TENSOR = "tensor."


def _like(values: np.ndarray, other: Any) -> Any:
    return library_of(other).asarray(values, dtype=other.dtype)


class Actor:
    """A `Network` for the run's actions, and with per-tensor actions a second one that all tensors share.

    The first reads the run's entries and the mean over the tensors. The second, whose weights' names begin with
    `TENSOR`, reads the run's entries and one tensor's.
    """

    def __init__(self, layout: Layout, weights: Mapping[str, Any], design: Design) -> None:
        self._layout, self._design = layout, design
        inputs = len(layout.observers) + len(layout.tensor_observers)

        def network(prefix: str, factors: list[np.ndarray]) -> Network:
            return Network(weights, prefix, inputs, sum(map(len, factors)) if design.discrete else len(factors), design)

        self.network = network("", layout.factors)
        self.shared = network(TENSOR, layout.tensor_factors) if layout.tensor_actions else None
        self.networks = {"": self.network} | ({TENSOR: self.shared} if self.shared else {})
        self.shapes = {name: shape for each in self.networks.values() for name, shape in each.shapes.items()}
        self.remembers = any(each.cell for each in self.networks.values())

    def outputs(self, observation: Any, memory: Any) -> tuple[Any, Any]:
        """`[..., outputs]`, and the new memory, `[..., size]`: the run's, followed by each tensor's."""
        (run, tensors, present), xp = self._layout.split(observation), library_of(observation)
        *batch, rows, _ = tensors.shape
        own, each = self.network.memory_size, self.shared.memory_size if self.shared else 0
        # A run starts with an empty memory, and so does a tensor that joins it later.
        before = xp.zeros((*batch, own + rows * each), dtype=observation.dtype)
        if memory.shape[-1]:
            before[..., : memory.shape[-1]] = memory
        outputs, memory = self.network(run, before[..., :own])
        if self.shared is None:
            return outputs, memory
        shared, remembered = self.shared(tensors, before[..., own:].reshape(*batch, rows, each))
        outputs = xp.concatenate([outputs, (shared * present).reshape(*batch, -1)], -1)
        return outputs, xp.concatenate([memory, remembered.reshape(*batch, rows * each)], -1)

    def _softmax(self, outputs: Any, rows: int) -> list[Any]:
        """For each action, `[..., moves]` probabilities."""
        edges, xp = accumulate(map(len, self._layout.log_factors(rows)), initial=0), library_of(outputs)
        parts = (outputs[..., start:end] for start, end in pairwise(edges))
        odds = [xp.exp(logits - xp.amax(logits, -1)[..., None]) for logits in parts]
        return [odd / odd.sum(-1)[..., None] for odd in odds]

    def __call__(self, observation: Any, memory: Any) -> tuple[Any, Any]:
        """`[..., actions]` log-factors, and the new memory."""
        (outputs, memory), xp = self.outputs(observation, memory), library_of(observation)
        rows, kind = self._layout.rows(observation.shape[-1]), self._design.output
        if not self._design.discrete:
            within = xp.tanh(outputs) if kind == "squashed" else outputs.clip(-1, 1)
            within = within * self._layout.worth_moving(observation, self._design.gated)
            return within * _like(self._layout.largest(rows), outputs), memory
        pairs = zip(self._softmax(outputs, rows), self._layout.log_factors(rows), strict=True)
        return xp.stack([p @ _like(f, p) if kind == "mean" else f[p.argmax(-1)] for p, f in pairs], -1), memory
