"""Collects the outputs of a model's modules."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lhopt_env.observers.hooks import HookOwner
from lhopt_env.observers.shards import is_sharded


class Activations(HookOwner):
    """Keeps the first floating-point output of each module's latest training pass, while `recording` is set.

    By default it keeps a copy, since the next layer may work in place. Of a sharded output it sees this rank's piece.
    """

    def __init__(self, modules: Mapping[str, nn.Module], reduce: Callable[[Tensor], Any] = torch.clone) -> None:
        super().__init__()
        self.recording, self._reduce = False, reduce
        self._outputs: dict[str, Any] = {}
        for name, module in modules.items():
            self.hook_module(module, nn.Module.register_forward_hook, self._keep, name)

    def _keep(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        # Inside a compiled graph, reading an output would change what is fused, and so the run's bits.
        if not torch.compiler.is_compiling() and self.recording and module.training:
            for leaf in pytree.tree_leaves(output):
                if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.layout == torch.strided:
                    values = leaf.detach().to_local() if is_sharded(leaf) else leaf.detach()  # type: ignore[attr-defined]
                    if values.numel() and not values.is_nested:
                        self._outputs[name] = self._reduce(values)
                    return

    def take(self) -> dict[str, Any]:
        outputs, self._outputs = self._outputs, {}
        return outputs
