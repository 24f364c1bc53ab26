"""`LHOpt` with Accelerate."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

try:
    from accelerate import Accelerator, DistributedType
    from accelerate.data_loader import DataLoaderStateMixin
    from accelerate.optimizer import AcceleratedOptimizer
except ImportError as error:
    raise ImportError("This helper needs Accelerate: pip install 'lhopt-env[transformers]'.") from error

from lhopt_env.integrations.relay import Relay
from lhopt_env.observers.shards import is_sharded


def refuse_flat_parameters(accelerator: Accelerator) -> None:
    kind = accelerator.distributed_type
    if kind in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM) or (
        kind == DistributedType.FSDP and not accelerator.is_fsdp2
    ):
        raise ValueError(
            f"{'FSDP version 1' if kind == DistributedType.FSDP else kind.value} flattens the parameters, which hides "
            "their shapes and layers from LHOpt. Use DDP, or FSDP with fsdp_version 2."
        )


def _length(accelerator: Accelerator, loader: Any, epochs: int) -> int | None:
    if loader is None:
        return None
    if not isinstance(loader, DataLoaderStateMixin):
        raise ValueError(
            "LHOpt needs the loader that accelerator.prepare returned: only that one knows how many batches this "
            "process gets. Pass that one, or total_steps=."
        )
    try:
        batches, together = len(loader), accelerator.gradient_accumulation_steps
    except TypeError:
        return None
    if accelerator.gradient_state.sync_with_dataloader:
        return epochs * -(-batches // together)
    return epochs * batches // together


def use_lhopt(
    accelerator: Accelerator, model: nn.Module, loader: Iterable[Any] | None = None, epochs: int = 1, **keywords: Any
) -> AcceleratedOptimizer:
    """A prepared `LHOpt` for a prepared model and loader, with the accelerator's budget, loss and trackers.

    Without a loader that has a length, the run is open-ended. The keywords are those of `LHOpt`, which itself is the
    result's `.optimizer`.
    """
    refuse_flat_parameters(accelerator)
    if accelerator.is_fsdp2 and not any(map(is_sharded, model.parameters())):
        raise ValueError("The model is not sharded yet. Call model = accelerator.prepare(model) before use_lhopt.")

    def log(metrics: dict[str, float], step: int) -> None:
        accelerator.log(metrics, step=step)

    relay, backward = Relay(model, keywords, lambda: _length(accelerator, loader, epochs), log), accelerator.backward

    # Accelerate has no hook that is given the loss, and its wrapper passes `step` nothing but a closure.
    def relayed_backward(loss: Tensor, **named: Any) -> None:
        relay.add_loss(loss.detach() / accelerator.gradient_accumulation_steps)
        backward(loss, **named)

    accelerator.backward = relayed_backward
    # Under FSDP2, `prepare` takes no optimiser without its model.
    return (accelerator.prepare_optimizer if accelerator.is_fsdp2 else accelerator.prepare)(relay.optimizer)
