"""Collects the outputs of a model's modules."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree


class Activations:
    """Keeps the first floating-point output of each module's latest training pass, while `recording` is set."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.recording = False
        self._outputs: dict[str, Tensor] = {}
        self._hooks = [module.register_forward_hook(partial(self._keep, name)) for name, module in modules.items()]

    def _keep(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if self.recording and module.training:
            for leaf in pytree.tree_leaves(output):
                if isinstance(leaf, Tensor) and leaf.is_floating_point():
                    # A copy, since the next layer may work in place.
                    self._outputs[name] = leaf.detach().clone()
                    return

    def take(self) -> dict[str, Tensor]:
        outputs, self._outputs = self._outputs, {}
        return outputs

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
