"""Changes of mode. They go through a model's own `train` and `eval`, which may fold adapters into their base."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

T = TypeVar("T")
# Autograd has no class for the errors that it raises when a derivative is asked of what has no graph.
_NEEDS_GRAPH = re.compile(r"requires?[ _]grad|used in the graph")


def evaluated(compute: Callable[[], T]) -> T:
    """`compute()` without a graph. If it takes a derivative, which needs one, it is called again with a graph."""
    try:
        with torch.no_grad():
            return compute()
    except RuntimeError as error:
        if not _NEEDS_GRAPH.search(str(error)):
            raise
    with torch.inference_mode(False), torch.enable_grad():
        return compute()


@contextmanager
def in_mode(model: nn.Module | None, training: bool) -> Iterator[None]:
    """Inside, the model is in this mode. Afterwards each module has the mode that it had."""
    modes = [(module, module.training) for module in (model.modules() if model is not None else ())]
    try:
        if model is not None and any(mode != training for _, mode in modes):
            _switch(model, training)
        yield
    finally:
        # A module comes before its children, which its own call switches too.
        for module, mode in modes:
            if module.training != mode:
                _switch(module, mode)


def _switch(module: nn.Module, training: bool) -> None:
    module.train() if training else module.eval()
