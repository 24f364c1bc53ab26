"""The interface of an agent."""

import copy
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

import numpy as np


class Agent:
    """Moves the hyperparameters of a run. Write `act`, and the other methods if the agent has a memory.

    Each run works with its own `fork` of the agent, so one agent can serve several optimisers at once.
    """

    settings: Mapping[str, Any] = MappingProxyType({})
    """The keywords that give a run this agent's rule, observations, actions and clock."""

    def reset(self) -> None:
        """Clears the memory. It is called at the start of a run."""

    def act(self, observation: np.ndarray) -> np.ndarray:
        """From `[observations]` to `[actions]`: the log of the factor by which to move each hyperparameter."""
        raise NotImplementedError(f"{type(self).__name__} must define act(observation).")

    def state_dict(self) -> dict[str, Any]:
        """The memory, in values that JSON can hold. It goes into the optimiser's `state_dict`."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the memory back from `state_dict`."""

    def fork(self) -> Self:
        """The same agent with a new memory of its own."""
        forked = copy.deepcopy(self)
        forked.reset()
        return forked
