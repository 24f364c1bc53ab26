"""`LHOpt` in PyTorch Lightning."""

import math
from typing import Any

from torch import Tensor

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
except ImportError as error:
    raise ImportError("This helper needs Lightning: pip install 'lhopt-env[lightning]'.") from error

from lhopt_env.attach.lhopt import LHOpt
from lhopt_env.integrations.relay import Relay


class _Link(Callback):
    """It has no state: all that a resumed run needs is in the optimiser."""

    def __init__(self, trainer: Trainer, optimizer: LHOpt) -> None:
        self._trainer, self._optimizer, self._relay = trainer, optimizer, Relay(optimizer, self._log)

    def _log(self, metrics: dict[str, float], step: int) -> None:
        for logger in self._trainer.loggers:
            logger.log_metrics(metrics, step=step)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._optimizer.start_epoch()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._relay.add_loss(loss.detach() / (trainer.scaler.get_scale() if trainer.scaler else 1))


def use_lhopt(module: LightningModule, **keywords: Any) -> LHOpt:
    """An `LHOpt` for `configure_optimizers` to return, with the trainer's budget, loss and loggers.

    The keywords are those of `LHOpt`.
    """
    trainer = module.trainer
    if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy):
        raise ValueError(
            f"{type(trainer.strategy).__name__} flattens the parameters, which hides their shapes and layers from "
            "LHOpt. Use DDP, or ModelParallelStrategy with fully_shard."
        )
    if trainer.scaler is not None and trainer.gradient_clip_val:
        raise ValueError(
            "Under '16-mixed' Lightning cannot clip for an optimiser that unscales its own gradients. Leave out "
            "gradient_clip_val: LHOpt clips by itself."
        )
    if "total_steps" not in keywords:
        steps = trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            raise ValueError(
                f"LHOpt needs the length of the run, and Lightning's estimate is {steps}. Set max_steps on the "
                "Trainer, or pass total_steps=."
            )
        keywords["total_steps"] = int(steps)
    optimizer = LHOpt(module, **keywords)
    # A second `fit` replaces the link to the first one's optimiser.
    others = [callback for callback in trainer.callbacks if not isinstance(callback, _Link)]  # type: ignore[attr-defined]
    trainer.callbacks = [_Link(trainer, optimizer), *others]  # type: ignore[attr-defined]
    return optimizer
