"""Holds Ctrl-C back until a step is whole, so that whatever is saved afterwards can be resumed."""

# The module `signal` wraps this one in conversions to enums, which would cost a small model 2% of its step.
import _signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class Uninterrupted:
    """A signal that Python handles takes effect on leaving. A second one does at once, in case something hangs."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._held: tuple[int, FrameType | None] | None = None
        if threading.current_thread() is threading.main_thread():
            for number in (_signal.SIGINT, _signal.SIGTERM):
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._hold)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._held is None:
            self._held = number, frame
        else:
            self._held = None
            self._handlers[number](number, frame)

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        if self._held is not None:
            self._handlers[self._held[0]](*self._held)
