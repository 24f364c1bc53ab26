"""NumPy's interface on a device's tensors, so that the optimiser's bookkeeping runs there as it is written."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from lhopt_env.devices import upload

_LOGICAL: dict[Any, Callable[..., Tensor]] = {
    np.bitwise_and: torch.logical_and,
    np.bitwise_or: torch.logical_or,
    np.invert: torch.logical_not,
}
_NAMES = {"equal": "eq", "power": "pow"}


@lru_cache(maxsize=256)
def _scalar(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float64, device=device)


class Resident(NDArrayOperatorsMixin):
    """Booleans or float64 that stay on a device. Operations with NumPy's arrays give another, and none reads a value.

    The host knows only `possible`: where an entry may be other than zero, or `None` for anywhere.
    """

    def __init__(self, tensor: Tensor, possible: np.ndarray | None = None) -> None:
        self.tensor, self.possible = tensor if tensor.dtype == torch.bool else tensor.double(), possible

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __array__(self, *unused: Any, **options: Any) -> np.ndarray:
        raise TypeError("This array is on a device. Reading it would make the host wait: use `fetch` if it has to.")

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def _beside(self, value: Any) -> Tensor:
        if isinstance(value, int | float):
            return _scalar(float(value), self.tensor.device)
        return as_tensor(value if isinstance(value, Resident) else np.asarray(value), self.tensor.device)

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, out: Any = None) -> "Resident":
        tensors = [self._beside(each) for each in inputs]
        if function in _LOGICAL:
            result = Resident(_LOGICAL[function](*tensors))
            if function is not np.invert:
                result.possible = function(*(possibly(each) for each in inputs))
        else:
            name = _NAMES.get(function.__name__, function.__name__)
            result = Resident(getattr(torch, name)(*(tensor.double() for tensor in tensors)))
        if out is None:
            return result
        out[0][...] = result
        return out[0]

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.where:
            condition, chosen, other = map(self._beside, arguments)
            return Resident(torch.where(condition, chosen, other))
        if function is np.copyto:
            self[...] = np.where(options["where"], arguments[1], self)
            return None
        if function is np.stack:
            return Resident(torch.stack([self._beside(each).double() for each in arguments[0]], options.get("axis", 0)))
        if function is np.zeros_like:
            return Resident(self.tensor.new_zeros(options.get("shape", self.shape)))
        return NotImplemented

    def _index(self, index: Any) -> tuple[Any, ...]:
        parts = index if isinstance(index, tuple) else (index,)
        return tuple(self._beside(part) if isinstance(part, list) else part for part in parts)

    def __getitem__(self, index: Any) -> "Resident":
        """By slices and lists. The size of a selection by booleans would have to be read."""
        return Resident(self.tensor[self._index(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tensor[self._index(index)], self.possible = self._beside(value).to(self.tensor.dtype), None

    def min(self, axis: int) -> "Resident":
        return Resident(self.tensor.amin(axis))

    def max(self, axis: int) -> "Resident":
        return Resident(self.tensor.amax(axis))

    def all(self, axes: tuple[int, ...]) -> "Resident":
        return Resident(self.tensor.all(axes))


def possibly(values: Any) -> np.ndarray:
    """Where `values` may be true, as far as the host knows."""
    if not isinstance(values, Resident):
        return values
    return np.ones(values.shape, dtype=bool) if values.possible is None else values.possible


def as_tensor(values: Any, device: torch.device) -> Tensor:
    return values.tensor if isinstance(values, Resident) else upload(values, device)


def as_array(tensor: Tensor, resident: bool) -> Any:
    """On the device if `resident`, else on the host. Numbers become float64."""
    if resident:
        return Resident(tensor)
    values = tensor.cpu()
    return (values if values.dtype == torch.bool else values.double()).numpy()


def fetch(*arrays: Any) -> list[np.ndarray]:
    """The arrays on the host. The device is waited for once."""
    tensors = [array.tensor for array in arrays if isinstance(array, Resident)]
    if not tensors:
        return list(arrays)
    flat = torch.cat([tensor.double().flatten() for tensor in tensors]).cpu().numpy()
    pieces = iter(np.split(flat, np.cumsum([tensor.numel() for tensor in tensors])))
    return [
        next(pieces).reshape(array.shape).astype(bool if array.tensor.dtype == torch.bool else float)
        if isinstance(array, Resident)
        else array
        for array in arrays
    ]
