"""A param's tensors in a `state_dict`, in the form that `torch.distributed.checkpoint` needs.

That library loads into the `state_dict` of a new optimiser: it fills the entries that it finds there, and passes over
all others in silence. So every entry that a param can have is always present. One that does not exist at the moment is
the number 0, and in an optimiser that has not begun it is a tensor of zeros, ready to be filled.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.params import Param
from lhopt_env.optim.sharding import Gathered, weight_shaped
from lhopt_env.optim.transform import Transform
from lhopt_env.optim.weights import HALVES


def _blank(param: Param, transform: Transform, device: torch.device | str) -> dict[str, Tensor]:
    def zeros() -> Tensor:
        return torch.zeros_like(param.weight, dtype=torch.promote_types(param.weight.dtype, torch.float), device=device)

    state = {name: zeros() for name in transform.buffers}
    # A transform with more state than its `buffers` makes it in `begin`.
    if begin := getattr(transform.transform if isinstance(transform, Gathered) else transform, "begin", None):
        begin(dataclasses.replace(param, state=state), 1)
    state |= {"previous": zeros(), "accumulated": zeros()}
    return state | ({"master": zeros()} if param.weight.dtype in HALVES else {})


def export_state(param: Param, transform: Transform, to_be_filled: bool) -> dict[str, Any]:
    tensors = _blank(param, transform, param.weight.device) if to_be_filled else param.state
    entries: dict[str, Any] = dict.fromkeys([*_blank(param, transform, "meta"), "master"], 0)
    for name, tensor in tensors.items():
        entries[name] = param.shard.joined(tensor) if param.shard and name in weight_shaped(transform) else tensor
    return entries


def import_state(param: Param, transform: Transform, entries: dict[str, Any]) -> dict[str, Tensor]:
    state = {}
    for name, entry in entries.items():
        if not isinstance(entry, Tensor):
            continue
        if name in weight_shaped(transform) and entry.shape != param.shape:
            raise ValueError(
                f"The state of {param.names[0] if param.names else 'a parameter'} has shape {tuple(entry.shape)}, "
                f"but the parameter has shape {param.shape}."
            )
        if param.shard and name in weight_shaped(transform):
            entry = param.shard.own(entry)
        elif is_sharded(entry):
            entry = entry.full_tensor()  # type: ignore[attr-defined]
        state[name] = entry.to(param.weight.device, copy=True)
    if "previous" in state and "direction" in state:
        # A rule may store both in fewer bits once it has begun. The blank cannot know whether it had.
        state["previous"] = state["previous"].to(state["direction"].dtype)
    return state
