"""Finds where in a step the first value that is not finite arose."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lhopt_env.observers.hooks import HookOwner
from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.eager import never_compiled
from lhopt_env.optim.params import plain_path

BATCH, FORWARD, LOSS, BACKWARD = range(4)


class Cause(NamedTuple):
    stage: int
    text: str


def _tensors(tree: Any) -> list[Tensor]:
    leaves = (leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor))
    return [leaf for leaf in leaves if leaf.is_floating_point() and leaf.layout == torch.strided and not leaf.is_nested]


def _flaw(tensor: Any) -> str | None:
    values = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    if values.isfinite().all():
        return None
    is_mask = not tensor.requires_grad and ((values == 0) | (values == -math.inf)).all()
    return None if is_mask else "NaN" if values.isnan().any() else "infinity"


class Debugger(HookOwner):
    """Checks the inputs, the outputs and the outputs' gradients of every module.

    It only takes notes. The optimiser raises, since a rank that stopped in mid-pass would hang the others.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {module: plain_path(path) for path, module in model.named_modules()}
        for module in self._names:
            self.hook_module(module, nn.Module.register_forward_pre_hook, self._enter, with_kwargs=True)
            self.hook_module(module, nn.Module.register_forward_hook, self._leave, always_call=True)
        self._running: list[nn.Module] = []
        self._harmless: set[Cause] = set()
        self._found: list[Cause] = []
        self._watched: set[Any] = set()
        self._last_sound: str | None = None

    def _title(self, module: nn.Module) -> str:
        name = self._names[module]
        return f"{repr(name) if name else 'the model itself'} ({type(module).__name__})"

    def see_batch(self, batch: Any) -> None:
        for flaw in filter(None, map(_flaw, _tensors(batch))):
            self._found.append(Cause(BATCH, f"{flaw} in the batch"))

    @never_compiled
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        caller = self._running[-1] if self._running else None
        self._running.append(module)
        for tensor in _tensors((args, kwargs)) if module.training or torch.is_grad_enabled() else ():
            if (flaw := _flaw(tensor)) and caller is not None:
                self._found.append(Cause(FORWARD, f"{flaw} in the forward pass of {self._title(caller)}"))
            elif flaw and tensor.grad_fn is not None:
                self._found.append(Cause(FORWARD, f"{flaw} in the forward pass, before {self._title(module)}"))
            elif flaw:
                self._found.append(Cause(BATCH, f"{flaw} in the batch"))

    @never_compiled
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        del self._running[-1:]
        outputs = _tensors(output) if module.training or torch.is_grad_enabled() else []
        # A model that returns its loss beside its logits is at fault only if the logits are.
        for tensor in sorted(outputs, key=lambda tensor: tensor.ndim == 0):
            if (flaw := _flaw(tensor)) and (tensor.ndim == 0 or isinstance(module, nn.modules.loss._Loss)):
                self._found.append(Cause(LOSS, f"{flaw} in the loss"))
            elif flaw:
                own = ", whose own weights are not finite" if any(map(_flaw, module.parameters(recurse=False))) else ""
                self._found.append(Cause(FORWARD, f"{flaw} in the forward pass of {self._title(module)}{own}"))
            # A container passes on its last module's output, which is then that module's.
            if tensor.grad_fn is not None and tensor.grad_fn not in self._watched:
                self._watched.add(tensor.grad_fn)
                tensor.register_hook(partial(self._see_gradient, self._title(module)))

    @never_compiled
    def _see_gradient(self, title: str, gradient: Tensor | None) -> None:
        if not any(map(_flaw, _tensors(gradient))):
            self._last_sound = title
        elif self._last_sound is None:
            self._found.append(Cause(BACKWARD, ""))
        else:
            self._found.append(Cause(BACKWARD, f"in the backward pass of {self._last_sound}, or of the code before it"))

    def cause(self, loss: float | None) -> Cause:
        """Of a step that was invalid."""
        found = next((cause for cause in self._found if cause not in self._harmless), None)
        if found is not None and found.stage < BACKWARD:
            return found
        if loss is not None and not math.isfinite(loss):
            return Cause(LOSS, f"{'NaN' if math.isnan(loss) else 'infinity'} in the loss")
        if found is None:
            return Cause(BACKWARD, "in the backward pass")
        if found.text:
            return found
        if loss is None:
            return Cause(BACKWARD, "in the loss or its backward pass (pass the loss to step() to tell them apart)")
        return Cause(BACKWARD, "in the backward pass of the loss, whose value is finite")

    def next_step(self, valid: bool) -> None:
        if valid:
            # An infinity that a valid step had too, such as a masked logit, is there on purpose.
            self._harmless.update(cause for cause in self._found if cause.text.startswith("infinity"))
        self._found, self._running, self._watched, self._last_sound = [], [], set(), None
