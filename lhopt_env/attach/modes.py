"""Changes of mode. They go through a model's own `train` and `eval`, which may fold adapters into their base."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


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
