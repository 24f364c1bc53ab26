"""The policies that training starts from."""

from itertools import pairwise

import numpy as np

from lhopt_env.agents.recipe import Recipe
from lhopt_env.policy.actor import TENSOR
from lhopt_env.policy.layout import Layout
from lhopt_env.policy.network import Policy


def _outputs(layout: Layout) -> dict[str, int]:
    """Of each network, by the prefix of its weights."""
    return {"": len(layout.actions)} | ({TENSOR: len(layout.tensor_actions)} if layout.tensor_actions else {})


def neutral_policy(recipe: Recipe) -> Policy:
    """The weights of its outputs are zero, so it makes no move, however its observations are standardised."""
    layout, rng, weights = Layout(recipe), np.random.default_rng(recipe.seed), dict[str, np.ndarray]()
    inputs = len(layout.observers) + len(layout.tensor_observers)
    for prefix, outputs in _outputs(layout).items():
        weights |= {f"{prefix}centre": np.zeros(inputs), f"{prefix}spread": np.ones(inputs)}
        for layer, (columns, rows) in enumerate(pairwise((inputs, *recipe.layers, outputs))):
            size = (layer < len(recipe.layers)) / columns**0.5
            weights[f"{prefix}{layer}.weight"] = rng.normal(size=(rows, columns)) * size
            weights[f"{prefix}{layer}.bias"] = np.zeros(rows)
        if recipe.layers:
            # Most of what there is to learn is linear, and is learned sooner this way.
            weights[f"{prefix}direct.weight"] = np.zeros((outputs, inputs))
    return Policy(recipe.policy_settings(), weights, activation="silu", output="squashed", gated="softly")


def with_memory(policy: Policy, recipe: Recipe) -> Policy:
    """Under the recipe's settings. A new GRU has no say at first, so the policy's moves stay as they were."""
    weights, rng, width = dict(policy.weights), np.random.default_rng([recipe.seed, 1]), recipe.memory
    for prefix in _outputs(policy.layout) if width and not policy.network.cell else ():
        inputs, rows = len(weights[f"{prefix}centre"]), 3 * width
        shapes = {"weight_ih": (rows, inputs), "weight_hh": (rows, width), "bias_ih": (rows,), "bias_hh": (rows,)}
        weights |= {f"{prefix}gru.{name}_l0": rng.uniform(-1, 1, shape) / width**0.5 for name, shape in shapes.items()}
        weights[f"{prefix}0.weight"] = np.pad(weights[f"{prefix}0.weight"], ((0, 0), (0, width)))
    return Policy(recipe.policy_settings(), weights, **policy.design.model_dump())
