"""Finds the other ranks that train the same parameters, and refuses the arrangements that cannot work."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.distributed.wrappers import wrappers_of


class TrainingGroup(NamedTuple):
    ranks: Ranks
    wrappers: Sequence[DistributedDataParallel]
    """Empty where the parameters are sharded."""

    @property
    def unsynchronised(self) -> bool:
        """Whether the last forward pass ran under `no_sync`, so that each rank has a gradient of its own."""
        return not all(wrapper.require_forward_param_sync for wrapper in self.wrappers)

    def check_agreement(self, **facts: Any) -> None:
        everyone = self.ranks.gather(facts)
        for name in facts:
            other = next((rank for rank, theirs in enumerate(everyone) if theirs[name] != everyone[0][name]), None)
            if other is not None:
                raise ValueError(
                    f"Every rank needs the same {name}, but rank 0 has {everyone[0][name]!r:.200} and rank {other} has "
                    f"{everyone[other][name]!r:.200}."
                )


def find_group(parameters: Sequence[Tensor]) -> TrainingGroup | None:
    """`None` for parameters that are this process's alone, whether or not there is a process group."""
    if any(hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "ds_id") for parameter in parameters):
        raise ValueError(
            "FullyShardedDataParallel and DeepSpeed flatten the parameters, which hides their shapes and layers. "
            "Shard with torch.distributed.fsdp.fully_shard instead."
        )
    if not (dist.is_available() and dist.is_initialized()):
        return None
    device = parameters[0].device
    meshes = [parameter.device_mesh for parameter in parameters if is_sharded(parameter)]  # type: ignore[attr-defined]
    if meshes:
        spanned = max(mesh.size() for mesh in meshes)
        if spanned < dist.get_world_size():
            raise ValueError(
                f"The parameters are spread over {spanned} of {dist.get_world_size()} ranks, so the others could not "
                "skip and decide with them. Pipeline stages are not supported. For replicas, use fully_shard on a "
                "mesh of all ranks."
            )
        return TrainingGroup(Ranks(None, device), ())
    wrappers = wrappers_of(parameters)
    if not wrappers:
        return None
    averaged = {
        p for each in wrappers for name, p in each.module.named_parameters() if name not in each.parameters_to_ignore
    }
    stray = next((p for p in parameters if p.grad is not None and p not in averaged), None)
    if stray is not None:
        raise ValueError(
            f"A parameter of shape {tuple(stray.shape)} is trained outside DistributedDataParallel. Its gradient "
            "differs between ranks, so they would clip and skip differently. Move it into the wrapped module."
        )
    # torch has no public way to ask this.
    if any(wrapper._join_config.enable for wrapper in wrappers):
        raise ValueError("A rank that leaves early under join() would hang the others. Give all ranks as many batches.")
    return TrainingGroup(Ranks(wrappers[0].process_group, device), wrappers)
