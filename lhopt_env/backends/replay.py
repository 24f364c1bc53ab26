"""A captured pass as a CUDA graph, which launches its hundreds of small kernels in one call."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_log = logging.getLogger(__name__)


def replayed(
    function: Callable[..., list[Tensor]], held: Sequence[Tensor], batch: Sequence[Tensor]
) -> Callable[..., list[Tensor]]:
    """`function(*held, *batch)`, for these very `held` tensors. A call overwrites the results of the one before."""
    inputs, graph = [tensor.clone() for tensor in batch], torch.cuda.CUDAGraph()
    with torch.cuda.device(held[0].device):
        # Libraries allocate on their first call in a stream, which a recording does not allow.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*held, *inputs)
        torch.cuda.current_stream().wait_stream(stream)
        try:
            with torch.cuda.graph(graph, stream=stream):
                results = function(*held, *inputs)
        except RuntimeError as reason:
            _log.info("The pass is not a CUDA graph: %s", reason)
            return function

    def replay(*tensors: Tensor) -> list[Tensor]:
        for kept, given in zip(inputs, tensors[len(held) :], strict=True):
            kept.copy_(given)
        graph.replay()
        return results

    return replay
