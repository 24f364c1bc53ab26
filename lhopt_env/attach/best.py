"""The weights that gave the lowest validation loss."""

import copy
import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lhopt_env.attach.weights import Entry, ModelWeights, differing, put
from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.params import plain_path

# As `torch.nn.utils.prune` and `torch.ao.pruning` name theirs.
_PRUNING_MASK = re.compile(r"(weight|bias)\w*_mask$|parametrizations\..*\.mask$")


class BestWeights:
    """A trained parameter's are in its state, under "best". Buffers and all other parameters have theirs on the host.

    A loop can change those too, as it does an EMA teacher or a codebook.
    """

    def __init__(self, weights: ModelWeights, loaded: Any = (), extra_states: Any = ()) -> None:
        self._weights, self._others = weights, dict[str, Tensor](loaded)
        self.extra_states = dict[str, Any](extra_states)
        """What modules give from `get_extra_state`."""
        self._paths: set[str] | None = None
        """Of what belonged to the model. They are not known until the model of a loaded state can be read."""

    def keep(self) -> None:
        """The model's present ones."""
        self.forget()
        with self._weights.at_rest():
            self._complete(self._weights.entries())
            self.extra_states = self._get_extra_states()

    def _with_extra_state(self) -> dict[str, nn.Module]:
        modules = self._weights.model.named_modules() if self._weights.model is not None else ()
        return {plain_path(p): m for p, m in modules if type(m).set_extra_state is not nn.Module.set_extra_state}

    def _get_extra_states(self) -> dict[str, Any]:
        return {path: copy.deepcopy(module.get_extra_state()) for path, module in self._with_extra_state().items()}

    def _set_extra_states(self, states: Mapping[str, Any]) -> None:
        for path, module in self._with_extra_state().items():
            if path in states:
                module.set_extra_state(copy.deepcopy(states[path]))

    def forget(self) -> None:
        self._others, self.extra_states, self._paths = {}, {}, None
        for param in self._weights.params:
            param.state.pop("best", None)

    def _complete(self, entries: Mapping[str, Entry]) -> None:
        _KEEPERS.add(self)
        self._paths = _persistent(entries) | (self._others.keys() - entries.keys())
        for path, (values, param, *_) in entries.items():
            if param is not None and param.state:
                if "best" not in param.state:
                    precise = torch.promote_types(values.dtype, torch.float32)
                    param.state["best"] = self._others.pop(path, values).to(values.device, precise, copy=True)
            elif path not in self._others:
                self._others[path] = values.to("cpu", copy=True)

    def fit(self) -> bool:
        """Whether the model still has the same parts and pruning masks. It gives what a loaded state left out."""
        with self._weights.at_rest():
            entries = self._weights.entries()
            if self._paths is None:
                self._complete(entries)
        masks = {path: entry for path, entry in entries.items() if entry.buffer and _PRUNING_MASK.search(path)}
        return self._paths == _persistent(entries) and not differing(masks, self._others)

    def _values(self, entries: Mapping[str, Entry]) -> dict[str, Tensor]:
        states = {path: entry.param.state for path, entry in entries.items() if entry.param is not None}
        values = self._others | {path: state["best"] for path, state in states.items() if "best" in state}
        # A part of the model whose optimiser validates it by itself ends on its own best weights.
        theirs = {each for other in _KEEPERS for each in other._weights.parameters} - set(self._weights.parameters)
        return {path: values[path] for path in values.keys() & entries.keys() if not entries[path].is_of(theirs)}

    def restore(self) -> None:
        with self._weights.at_rest():
            put(entries := self._weights.entries(), self._values(entries))
            self._set_extra_states(self.extra_states)

    @contextmanager
    def tried(self) -> Iterator[None]:
        """Inside, the model holds them."""
        with self._weights.at_rest():
            values, extra_states = self._values(self._weights.entries()), self._get_extra_states()
        try:
            with self._weights.trying(values):
                self._set_extra_states(self.extra_states)
                yield
        finally:
            self._set_extra_states(extra_states)

    def save(self) -> dict[str, Tensor]:
        """Leaves out what the model still holds, such as a frozen base. One rank cannot speak for others' shards."""
        if self._paths is None:
            return dict(self._others)
        with self._weights.at_rest():
            self._complete(entries := self._weights.entries())
            whole = {path: entry for path, entry in entries.items() if not is_sharded(entry.parameter)}
            changed = differing(whole, self._others)
        # By the time that a resumed run can read the model, a forward pass has moved its buffers.
        buffers = [path for path, entry in entries.items() if entry.buffer and entry.persistent]
        return {path: self._others[path] for path in (*changed, *buffers)}


_KEEPERS: weakref.WeakSet[BestWeights] = weakref.WeakSet()


def _persistent(entries: Mapping[str, Entry]) -> set[str]:
    return {path for path, entry in entries.items() if entry.persistent}
