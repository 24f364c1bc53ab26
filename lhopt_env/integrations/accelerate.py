"""`LHOpt` with Accelerate."""

from collections.abc import Sized
from typing import Any

from torch import Tensor, nn

try:
    from accelerate import Accelerator, DistributedType
    from accelerate.optimizer import AcceleratedOptimizer
except ImportError as error:
    raise ImportError("This helper needs Accelerate: pip install 'lhopt-env[transformers]'.") from error

from lhopt_env.attach.lhopt import LHOpt
from lhopt_env.integrations.relay import Relay


def _total_steps(accelerator: Accelerator, loader: Sized | None, epochs: int) -> int:
    if not getattr(loader, "_is_accelerate_prepared", False):
        raise ValueError(
            "LHOpt needs the length of the run. Pass total_steps=, or the loader that accelerator.prepare returned: "
            "only that one knows how many batches this process gets."
        )
    try:
        batches, together = len(loader), accelerator.gradient_accumulation_steps  # type: ignore[arg-type]
    except TypeError:
        raise ValueError("LHOpt needs the length of the run, and the loader has none. Pass total_steps=.") from None
    if accelerator.gradient_state.sync_with_dataloader:
        return epochs * -(-batches // together)
    return epochs * batches // together


def use_lhopt(
    accelerator: Accelerator, model: nn.Module, loader: Sized | None = None, epochs: int = 1, **keywords: Any
) -> AcceleratedOptimizer:
    """A prepared `LHOpt` for a prepared model and loader, with the accelerator's budget, loss and trackers.

    The keywords are those of `LHOpt`, which itself is the result's `.optimizer`.
    """
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
        raise ValueError(
            f"Under {accelerator.distributed_type.value}, Accelerate replaces the parameters and the optimiser's "
            "state. Use DDP, or fully_shard in a loop of your own."
        )
    if "total_steps" not in keywords:
        keywords["total_steps"] = _total_steps(accelerator, loader, epochs)
    optimizer = LHOpt(model, **keywords)
    relay = Relay(optimizer, lambda metrics, step: accelerator.log(metrics, step=step))
    backward = accelerator.backward

    # The wrapper passes `step` nothing but a closure.
    def relayed_backward(loss: Tensor, **named: Any) -> None:
        relay.add_loss(loss.detach() / accelerator.gradient_accumulation_steps)
        backward(loss, **named)

    accelerator.backward = relayed_backward
    return accelerator.prepare(optimizer)
