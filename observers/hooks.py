"""Hooks on a user's model that go when their owner does."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


class _WeakCall:
    def __init__(self, method: Any, first: tuple[Any, ...]) -> None:
        self._owner, self._function, self._first = weakref.ref(method.__self__), method.__func__, first

    def __call__(self, *arguments: Any) -> None:
        if (owner := self._owner()) is not None:
            self._function(owner, *self._first, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle of the model gets a function of the standard library that does nothing.
        return getattr, (nullcontext(), "__exit__")


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


class HookOwner:
    """The model holds no reference to such an object. A copy of one hooks its own copy of the model."""

    def __init__(self) -> None:
        self._hooked: list[tuple[Any, ...]] = []
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)

    def hook(self, register: Callable[..., Any], method: Callable[..., Any], *first: Any, **options: Any) -> None:
        """`register(hook, **options)`, for a hook that calls our own `method` with `first` before its arguments."""
        self._hooked.append((register, method.__name__, first, options))
        self._handles.append(register(_WeakCall(method, first), **options))

    def hook_module(self, module: nn.Module, register: Callable[..., Any], *hook: Any, **options: Any) -> None:
        """`hook` with a method of `nn.Module` itself. A scripted module refuses that of its own, yet calls the hook."""
        self.hook(partial(register, module), *hook, **options)

    def pause(self) -> None:
        """Takes the hooks off until `resume`."""
        _remove(self._handles)

    def resume(self) -> None:
        if not self._handles:
            hooked, self._hooked = self._hooked, []
            for register, name, first, options in hooked:
                self.hook(register, getattr(self, name), *first, **options)

    def remove(self) -> None:
        self._hooked = []
        _remove(self._handles)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handles": bool(self._handles)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        HookOwner.__init__(self)
        self._hooked = state["_hooked"]
        if state["_handles"]:
            self.resume()
