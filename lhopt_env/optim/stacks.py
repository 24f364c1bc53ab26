"""State that is stacked for speed, while each parameter's entry stays a tensor that torch's users can handle."""

import weakref
from collections.abc import Sequence

from torch import Tensor


class StackedState:
    """`tensors[name]` shares its memory with `state[name]` of each of the `states`, until someone replaces that."""

    def __init__(self, states: Sequence[dict[str, Tensor]]) -> None:
        self._states, self.tensors = states, dict[str, Tensor]()
        self._entries: list[tuple[dict[str, Tensor], str, int, weakref.ref[Tensor]]] = []

    def add(self, name: str, stacked: Tensor, shape: Sequence[int]) -> None:
        """Each state's entry has this `shape`. One that exists already keeps its values."""
        tensors = self.tensors
        for state, view in zip(self._states, stacked.view(len(self._states), *shape), strict=True):
            own = _with_own_storage(view)
            state[name] = own.copy_(state[name]) if name in state else own
            # Whoever offloads the entries wants the device's memory back.
            self._entries.append((state, name, own.data_ptr(), weakref.ref(own, lambda _: tensors.clear())))
        tensors[name] = stacked

    def is_in_use(self) -> bool:
        """Whether the entries are still those that `add` made."""
        if not self.tensors:
            return False
        for state, name, address, made in self._entries:
            if (entry := state.get(name)) is None or entry is not made() or entry.data_ptr() != address:
                return False
        return True


def _with_own_storage(view: Tensor) -> Tensor:
    """The same memory. A pickle of a plain view would hold all of the stack."""
    if type(view) is not Tensor or not (view.is_cpu or view.is_cuda) or not view.numel():
        return view
    first = view.storage_offset() * view.element_size()
    storage = view.untyped_storage()[first : first + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape)  # type: ignore[call-overload]
