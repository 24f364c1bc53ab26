"""Spares a step torch's wrapper for hooks and the profiler while neither is there. It is 5% of a small model's step."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Step = TypeVar("Step", bound=Callable[..., Any])


def hooked_when_needed(step: Step) -> Step:
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def either(self: Any, *given: Any, **named: Any) -> Any:
        own = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        shared = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        wanted = own or shared or torch.autograd._profiler_enabled()
        return (hooked if wanted else step)(self, *given, **named)

    # torch then does not wrap it again.
    either.hooked = True  # type: ignore[attr-defined]
    return cast(Step, either)
