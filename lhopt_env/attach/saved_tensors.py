"""A parameter's tensors in a `state_dict`, in the form that `torch.distributed.checkpoint` needs.

That library loads into the `state_dict` of a new optimiser: it fills the entries that it finds there, and passes over
all others in silence. So every entry that a parameter can have is always present. One that does not exist at the moment
is the number 0, and in an optimiser that has not begun it is a tensor of zeros, ready to be filled. The library drops
the entries of a parameter that is frozen while it loads, and cannot save sparse ones, so `saved_run` puts those aside.
So it does with those of a rule that the run chose for the parameter's values, which a new optimiser cannot foresee.
"""

from typing import Any

import torch
from torch import Tensor

from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.layout import SKETCHES, state_shapes, state_shard
from lhopt_env.optim.master_weights import HALVES
from lhopt_env.optim.params import Param
from lhopt_env.optim.rules.base import Rule


def _shapes(param: Param, rule: Rule) -> dict[str, tuple[int, ...]]:
    whole = tuple(param.weight.shape)
    return dict.fromkeys(("previous", "accumulated", "master", "average", "best"), whole) | state_shapes(param, rule, 1)


def _precise(param: Param) -> torch.dtype:
    return torch.promote_types(param.weight.dtype, torch.float32)


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def export_tensors(core: InnerOptimizer, index: int, to_be_filled: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entries that any optimiser of this model has for the parameter, and any others."""
    param = core.params[index]
    shapes, tensors = _shapes(param, rule := core.updater.rule_of(param)), param.state
    if to_be_filled:
        wanted = (name for name in shapes if name != "master" or param.weight.dtype in HALVES)
        tensors = {name: param.weight.new_zeros(shapes[name], dtype=_precise(param)) for name in wanted}
    else:
        rule = core.updater.rules[index]
    entries: dict[str, Any] = dict.fromkeys(shapes, 0)
    for name, tensor in tensors.items():
        entries[name] = state_shard(param, rule, name).joined(tensor) if param.shard else tensor
    others = {name: entries.pop(name) for name in list(entries) if name not in shapes}
    return entries, others


def whole_tensors(entries: dict[str, Any]) -> dict[str, Tensor]:
    """For a place where no library handles shards. All ranks must call."""
    return {name: _whole(entry) for name, entry in entries.items() if isinstance(entry, Tensor)}


def import_tensors(core: InnerOptimizer, index: int, entries: dict[str, Any]) -> None:
    """Copies them into a new core, in the parameter's present precision and on its device."""
    param, rule = core.params[index], core.updater.rules[index]
    shapes, owner = _shapes(param, rule), param.names[0] if param.names else f"parameter {index}"
    tensors = {name: entries[name] for name in shapes if isinstance(entries.get(name), Tensor)}
    begun = tensors.keys() & {*rule.buffers, *rule.extra_state()} or core.updater.state.count[0, index]
    for name in (*rule.buffers, *rule.extra_state()) if begun else ():
        if name not in tensors:
            raise ValueError(f"The saved state of {owner} lacks the entry {name!r}.")
    for name, entry in tensors.items():
        shard = state_shard(param, rule, name) if param.shard else None
        sketch = name in SKETCHES and name not in rule.buffers
        if sketch and param.stride > 1 and entry.shape == param.shape and not entry.is_sparse:
            entry = _whole(entry).reshape(1, -1)[:, :: param.stride]
        expected = shard.shape if shard else param.shape if entry.is_sparse else shapes[name]
        if entry.shape != expected:
            if sketch:
                # A sketch from another layout of the model costs one sample.
                continue
            raise ValueError(
                f"The state of {owner} has shape {tuple(entry.shape)}, but the parameter has shape {param.shape}."
            )
        entry = shard.own(entry) if shard else _whole(entry)
        if name != "master" or param.weight.dtype in HALVES:
            param.state[name] = entry.to(param.weight.device, _precise(param), copy=True)
