"""What differs between the CPU and an accelerator."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

_has_autocast = cache(torch.amp.is_autocast_available)
_NUMPY = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}


def usable(device: Any) -> str:
    """The device's name, for a setting."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"The device {device!r} cannot be used here: {str(error).splitlines()[0]}") from None
    return str(device)


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """`values` on the device, without waiting for the work that it has queued. On the CPU they are not copied."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if tensor.device == device:
        return tensor
    if device.type != "cuda" or not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def upload_as(values: np.ndarray, like: Tensor) -> Tensor:
    """`upload` in another tensor's precision. It is rounded on the host, since some devices have no float64."""
    return upload(values.astype(_NUMPY[like.dtype]), like.device)


def by_device(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """A model may be spread over several devices, and one operation takes the tensors of only one."""
    groups: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.device, []).append(tensor)
    return list(groups.values())


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """One call for each dtype, since older releases of torch write all of a call's CUDA targets in the first one's."""
    by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for pair in zip(targets, sources, strict=True):
        by_dtype.setdefault(pair[0].dtype, []).append(pair)
    with torch.set_grad_enabled(False):
        for pairs in by_dtype.values():
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def read(values: Sequence[Tensor | np.ndarray]) -> list[np.ndarray]:
    """Each one's values, flat, on the host. Tensors go in one transfer, so that a device is waited for once."""
    wide = [_wide(each) if isinstance(each, Tensor) else each for each in values]
    tensors = [each for each in wide if isinstance(each, Tensor)]
    # Those that are on the host stay out of a device's transfer. Among themselves they go the same way, as one read.
    sent, found = [tensor for tensor in tensors if not tensor.is_cpu] or (tensors if len(tensors) > 1 else []), {}
    if sent:
        flat = (x if x.stride() == (1,) else x.clone(memory_format=torch.contiguous_format).view(-1) for x in sent)
        words = [each.view(torch.int32) for each in flat]
        whole, ends = joined(words).cpu().numpy(), list(accumulate(each.shape[0] for each in words))
        found = {id(x): whole[a:b].view(_NUMPY[x.dtype]) for x, a, b in zip(sent, [0, *ends], ends, strict=False)}
    return [found[id(x)] if id(x) in found else (x.numpy() if isinstance(x, Tensor) else x).ravel() for x in wide]


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, on the first one's device."""
    device = tensors[0].device
    return torch.cat([tensor if tensor.device == device else tensor.to(device) for tensor in tensors])


def _wide(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor if tensor.dtype in _NUMPY else tensor.float()


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A user's `autocast` may cover `step` too."""
    kind = device.type
    enabled = _has_autocast(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if enabled else nullcontext()


@contextmanager
def exact_products() -> Iterator[None]:
    """Inside, float32 products are not rounded to ten bits or fewer, under which iterations for roots diverge."""
    backends = [each.matmul for each in (torch.backends.cuda, torch.backends.mkldnn)]
    before = [backend.fp32_precision for backend in backends]
    rounding = [(backend, old) for backend, old in zip(backends, before, strict=True) if old not in ("none", "ieee")]
    for backend, _ in rounding:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, old in rounding:
            # torch reports an inherited precision as the backend's own. Setting that would stop it from inheriting.
            backend.fp32_precision = "none"
            if backend.fp32_precision != old:
                backend.fp32_precision = old


def synchronize(device: torch.device | str) -> None:
    """Waits for the device's queued work, as a timing must."""
    if torch.device(device).type != "cpu":
        torch.accelerator.synchronize(device)


def gains_from_bfloat16(matrices: Tensor) -> bool:
    """Whether products of these are faster in bfloat16. On a CPU without the hardware they are many times slower."""
    large = min(matrices.shape[-2:]) >= 128
    return matrices.is_cuda or (large and matrices.is_cpu and torch.cpu._is_avx512_bf16_supported())
