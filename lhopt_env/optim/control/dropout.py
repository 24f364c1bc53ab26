"""The `dropout` prefix: it multiplies the rate that each dropout module was built with."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from lhopt_env.names import unknown
from lhopt_env.optim.params import in_module, model_params
from lhopt_env.policy.actions import PREFIXES, Action
from lhopt_env.policy.settings import ROLES

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class Dropouts:
    """A model's dropout modules. One's role is that of the last matrix before it."""

    def __init__(self, model: nn.Module | None, actions: Sequence[Action]) -> None:
        self._actions = actions
        self.modules: dict[str, nn.Dropout] = {}
        moving = [action for action in actions if action.prefix.name == "dropout"]
        if moving and model is None:
            raise ValueError(f"The action {moving[0].name!r} needs the model itself, not only its parameters.")
        roles = {}
        if moving and model is not None:
            owners = {n.rpartition(".")[0]: s.role for s in model_params(model) if s.role != "vector" for n in s.names}
            role, paths = "embedding", []
            for path, module in model.named_modules():
                paths.append(path)
                role = owners.get(path, role)
                if isinstance(module, _DROPOUTS):
                    self.modules[path], roles[path] = module, role  # type: ignore[assignment]
            for action in moving:
                if action.scope not in (None, "all", *ROLES, *paths):
                    raise unknown("scope", action.scope, ("all", *ROLES, *filter(None, paths)))
        self.starts = np.array([module.p for module in self.modules.values()])
        self._inside = np.zeros((len(actions), len(roles)), dtype=bool)
        for index, action in enumerate(actions):
            if action in moving:
                self._inside[index] = [
                    action.scope in (None, "all", role) or in_module(path, str(action.scope))
                    for path, role in roles.items()
                ]

    def restart_from(self, starts: np.ndarray) -> None:
        """The rates that a resumed run began with. The model's may have been moved since."""
        if starts.shape != self.starts.shape:
            raise ValueError(f"The state was saved with {len(starts)} dropout modules, not {len(self.starts)}.")
        self.starts = starts

    def rates(self, log: np.ndarray) -> np.ndarray:
        """`[members, actions]` log multipliers to `[members, modules]` rates."""
        return np.minimum(self.starts * np.exp(log @ self._inside), np.maximum(self.starts, PREFIXES["dropout"].high))

    def apply(self, log: np.ndarray) -> None:
        """Sets the first member's rates in the model."""
        for module, rate in zip(self.modules.values(), self.rates(log)[0].tolist(), strict=True):
            module.p = rate

    def report(self, log: np.ndarray) -> dict[str, np.ndarray]:
        """`[members]` for each action: the highest rate in its scope."""
        rates = self.rates(log)
        pairs = zip(self._actions, self._inside, strict=True)
        return {action.name: rates[:, inside].max(1, initial=0.0) for action, inside in pairs}
