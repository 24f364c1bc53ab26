"""Rewrites of one member's operators that would be slow, or wrong, once a member axis is added."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

aten = torch.ops.aten

# A stack of convolutions is one grouped convolution, whose CPU kernel is slow where a group has few channels.
FEW_CHANNELS = 32


def _patches(images: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """`[examples, channels, height, width]` to `[channels, *kernel, height, width, examples]`.

    With the examples innermost, every copy moves whole vectors however small the image is.
    """
    padded = F.pad(images.permute(1, 2, 3, 0), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    windows = padded.contiguous().unfold(1, kernel[0], stride[0]).unfold(2, kernel[1], stride[1])
    return windows.permute(0, 4, 5, 1, 2, 3).contiguous()


def _convolution(patches: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = weight.flatten(1) @ patches.flatten(0, 2).flatten(1)
    if bias is not None:
        output = output + bias[:, None]
    return output.unflatten(1, patches.shape[3:]).permute(3, 0, 1, 2)


def _convolution_backward(
    gradient: Tensor, patches: Tensor, weight: Tensor, shape: Sequence[int], stride: Any, padding: Any, wanted: Any
) -> tuple[Tensor | None, Tensor, Tensor]:
    rows = gradient.permute(1, 2, 3, 0).flatten(1)
    of_images = None
    if wanted[0]:
        parts = (weight.flatten(1).T @ rows).view(patches.shape)
        (examples, channels, height, width), (down, across) = shape, patches.shape[3:5]
        total = parts.new_zeros(channels, height + 2 * padding[0], width + 2 * padding[1], examples)
        for i in range(weight.shape[2]):
            for j in range(weight.shape[3]):
                total[:, i :: stride[0], j :: stride[1]][:, :down, :across].add_(parts[:, i, j])
        of_images = total[:, padding[0] : padding[0] + height, padding[1] : padding[1] + width].permute(3, 0, 1, 2)
    return of_images, (rows @ patches.flatten(0, 2).flatten(1).T).view(weight.shape), rows.sum(1)


def _lower_convolutions(graph: fx.Graph) -> bool:
    patches: dict[Any, fx.Node] = {}
    for node in graph.nodes:
        forward = node.target is aten.convolution.default
        if not forward and node.target is not aten.convolution_backward.default:
            continue
        images, weight, bias, stride, padding, dilation, transposed, _, groups = node.args[not forward :][:9]
        kernel = weight.meta["val"]
        plain = kernel.ndim == 4 and len(stride) == len(padding) == 2 and set(dilation) == {1} and groups == 1
        if transposed or not plain or min(kernel.shape[:2]) > FEW_CHANNELS or not kernel.is_cpu:
            continue
        key = (images, tuple(kernel.shape[2:]), tuple(stride), tuple(padding))
        if key not in patches:
            with graph.inserting_before(node):
                patches[key] = graph.call_function(_patches, key)
        if forward:
            node.target, node.args = _convolution, (patches[key], weight, bias)
        else:
            shape = tuple(images.meta["val"].shape)
            arguments = (node.args[0], patches[key], weight, shape, stride, padding, node.args[10])
            node.target, node.args = _convolution_backward, arguments
    return bool(patches)


def _embedding_backward(gradient: Tensor, ids: Tensor, rows: int, *unused: Any) -> Tensor:
    chosen = ids.reshape(1, -1) == torch.arange(rows, device=ids.device)[:, None]
    return chosen.to(gradient.dtype) @ gradient.reshape(-1, gradient.shape[-1])


def lower(module: fx.GraphModule) -> None:
    graph = module.graph
    # These read the layout of memory, which the rewrites change.
    layout_matters = any(
        node.target in (aten.as_strided.default, aten.new_empty_strided.default) for node in graph.nodes
    )
    moved = not layout_matters and _lower_convolutions(graph)
    for node in graph.nodes:
        arguments: Any = node.args
        if (
            node.target is aten.embedding_dense_backward.default
            and arguments[2] <= 128
            and arguments[3:] == (-1, False)
        ):
            node.target = _embedding_backward
        elif node.target is aten.transpose_.default:
            # Later nodes read this one's result, so the input need not change.
            node.target = aten.transpose.int
        elif moved and node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
