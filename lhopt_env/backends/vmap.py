"""Gives one member's graph a member axis, and traces that again, so that a step does not pay for `vmap`."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from lhopt_env.backends.lowering import lower
from lhopt_env.backends.streamlining import streamline
from lhopt_env.backends.tracing import failure_means_cannot_stack


def vectorise(
    graph: fx.GraphModule, tensors: list[Tensor], axes: list[int | None], same_randomness: bool
) -> Callable[..., list[Tensor]]:
    with failure_means_cannot_stack(), torch.no_grad():
        lower(lowered := fx.GraphModule(graph, copy.deepcopy(graph.graph)))
        every = torch.vmap(_pruned(lowered), tuple(axes), randomness="same" if same_randomness else "different")
        vectorised = make_fx(lambda *given: [output.contiguous() for output in every(*given)])(*tensors)
        streamline(_pruned(vectorised), tensors)
    return _pruned(vectorised).forward


def _pruned(module: fx.GraphModule) -> fx.GraphModule:
    module.graph.eliminate_dead_code()
    for node in module.graph.nodes:
        # The example values would keep every intermediate tensor's description alive.
        node.meta.clear()
    module.recompile()
    return module
