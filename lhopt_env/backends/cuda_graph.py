"""A stack whose training pass is a CUDA graph, which launches its hundreds of small kernels in one call."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lhopt_env.backends.graphs import Graph
from lhopt_env.backends.stacked import Stacked
from lhopt_env.backends.tracing import tensors_of

_log = logging.getLogger(__name__)


class CudaGraphed(Stacked):
    @cached_property
    def _recordings(self) -> dict[Graph, Graph]:
        """A recording is bound to the addresses of this stack's tensors, so no other stack can use it."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recordings": {}}

    def _graph(self, function: Any, batch: Any, stacked: bool) -> Graph | None:
        graph = super()._graph(function, batch, stacked)
        # Validation's few, large batches are not bound by launching kernels.
        if graph is None or function != self._pass.train_step:
            return graph
        if graph not in self._recordings:
            with torch.cuda.device(self._device):
                self._recordings[graph] = record(graph, [*self._weights, *self._buffers], tensors_of(batch))
        return self._recordings[graph]


@contextmanager
def _drawing_from(own: torch.Generator, generator: torch.Generator) -> Iterator[None]:
    """Lends `generator` the state object of `own`.

    A graph stays bound to the object that it was captured with, and a capture that fails can leave that in capture
    mode, where every draw raises. The generator's own object, to which other graphs may be bound, is kept out of it.
    """
    original = generator.graphsafe_get_state()
    generator.graphsafe_set_state(own)
    try:
        yield
    finally:
        generator.graphsafe_set_state(original)


def record(function: Graph, held: Sequence[Tensor], batch: Sequence[Tensor]) -> Graph:
    """`function(*held, *batch)`, for these very `held` tensors. A call overwrites the results of the one before."""
    inputs, graph = [tensor.clone() for tensor in batch], torch.cuda.CUDAGraph()
    device, pool = torch.cuda.current_device(), torch.cuda.graph_pool_handle()
    generator = torch.cuda.default_generators[device]
    own, stream, debug_mode = generator.clone_state(), torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        # A capture that fails does not put the stream back, so this outer context does.
        with torch.cuda.stream(stream), _drawing_from(own, generator):
            # Libraries allocate on their first call in a stream, which a capture does not allow. This call also finds
            # what waits for the device, the usual reason for a capture to fail, while that still does no harm.
            torch.cuda.set_sync_debug_mode("error")
            try:
                function(*held, *inputs)
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
            # By default a capture forbids other threads to allocate too, such as a DataLoader's that pins memory.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                results = function(*held, *inputs)
    except RuntimeError as reason:
        # Some releases of torch leave the allocator in capture mode, where it frees no cached memory. This raises if
        # it is not in that mode.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device, pool)
        _log.info("The pass is not a CUDA graph: %s", reason)
        return function
    finally:
        torch.cuda.current_stream().wait_stream(stream)

    def replay(*tensors: Tensor) -> list[Tensor]:
        for kept, given in zip(inputs, tensors[len(held) :], strict=True):
            kept.copy_(given)
        own.set_state(generator.get_state())
        graph.replay()
        generator.set_state(own.get_state())
        return results

    return replay
