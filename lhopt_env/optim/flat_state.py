"""State that lies in one piece for speed, while each parameter's entry stays a tensor that torch's users can handle."""

import math
import weakref
from collections.abc import Sequence
from functools import partial

from torch import Tensor


class FlatState:
    """`tensors[name]` shares its memory with `state[name]` of each of the `states`, until someone replaces that."""

    def __init__(self, states: Sequence[dict[str, Tensor]]) -> None:
        self._states, self.tensors = states, dict[str, Tensor]()
        self.views = [self.tensors]
        """Dictionaries that view this memory. Whoever offloads the entries wants it back, so they are then emptied."""
        self._owners: list[dict[str, Tensor]] = []
        self._names: list[str] = []
        self._addresses: list[int] = []
        self._watches: list[weakref.ref[Tensor]] = []

    def add(self, name: str, flat: Tensor, shapes: Sequence[Sequence[int]]) -> None:
        """Each state's entry has its one of the `shapes`. One that exists already keeps its values."""
        parts = flat.view(-1).split_with_sizes(list(map(math.prod, shapes)))
        for state, part, shape in zip(self._states, parts, shapes, strict=True):
            own = _with_own_storage(part.view(shape))
            state[name] = own.copy_(state[name]) if name in state else own
            self._owners.append(state)
            self._names.append(name)
            self._addresses.append(own.data_ptr())
            self._watches.append(weakref.ref(own, partial(_empty, self.views)))
        self.tensors[name] = flat

    def is_in_use(self) -> bool:
        """Whether the entries still have the memory that `add` gave them."""
        try:
            addresses = list(map(Tensor.data_ptr, map(dict.__getitem__, self._owners, self._names)))
        except KeyError:
            return False
        return addresses == self._addresses and bool(self.tensors)


def _empty(views: list[dict[str, Tensor]], entry: object) -> None:
    for each in views:
        each.clear()


def _with_own_storage(view: Tensor) -> Tensor:
    """The same memory. A pickle of a plain view would hold all of the stack."""
    if type(view) is not Tensor or not (view.is_cpu or view.is_cuda) or not view.numel():
        return view
    first = view.storage_offset() * view.element_size()
    storage = view.untyped_storage()[first : first + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape)  # type: ignore[call-overload]
