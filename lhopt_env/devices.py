"""What differs between the CPU and an accelerator."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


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
    if device.type != "cuda" or not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def synchronize(device: torch.device | str) -> None:
    """Waits for the device's queued work, as a timing must."""
    if torch.device(device).type != "cpu":
        torch.accelerator.synchronize(device)


def gains_from_bfloat16(matrices: Tensor) -> bool:
    """Whether products of these are faster in bfloat16. On a CPU without the hardware they are many times slower."""
    large = min(matrices.shape[-2:]) >= 128
    return matrices.is_cuda or (large and matrices.is_cpu and torch.cpu._is_avx512_bf16_supported())
