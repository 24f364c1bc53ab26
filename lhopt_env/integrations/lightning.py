"""`LHOpt` in PyTorch Lightning."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import (
        GradientAccumulationScheduler,
        LearningRateFinder,
        ModelPruning,
        StochasticWeightAveraging,
    )
    from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
except ImportError as error:
    raise ImportError("This helper needs Lightning: pip install 'lhopt-env[lightning]'.") from error

from lhopt_env.attach.lhopt import LHOpt
from lhopt_env.integrations.relay import Relay

# They go by name, since the second came with Lightning 2.6.
_CHOOSE_THE_FINAL_WEIGHTS = {"StochasticWeightAveraging", "WeightAveraging"}


def _callbacks(trainer: Any, kind: type) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


class _Link(Callback):
    """Lives for one `fit`. It saves no state: all that a resumed run needs is in the optimiser."""

    def __init__(self, trainer: Trainer, params: Any, monitor: str | None, keywords: dict[str, Any]) -> None:
        # StochasticWeightAveraging later adds an epoch in which nothing trains.
        self._trainer, self._epochs, self._begun = trainer, trainer.max_epochs or 1, False
        self._dtypes = {parameter.dtype for parameter in trainer.lightning_module.parameters()}
        earlier = len(_callbacks(trainer, _Link))
        self.relay = Relay(
            params, keywords, self._length, self._log, monitor, f"lhopt-{earlier}" if earlier else "lhopt"
        )
        self.relay.follow_caller(trainer.lightning_module)

    def _log(self, metrics: dict[str, float], step: int) -> None:
        for logger in self._trainer.loggers:
            logger.log_metrics(metrics, step=step)

    def _length(self) -> int | None:
        """Lightning's estimate counts the batches by setting the loader up, which must not precede its saved state."""
        if self._trainer.ckpt_path is not None or self._trainer.strategy.restore_checkpoint_after_setup:
            # Any budget will do until the first batch, at which the run is planned.
            return 1
        return (self._steps_left(0, 0) or None) if 0 < self._trainer.estimated_stepping_batches < math.inf else None

    def _steps_left(self, batch: int, steps_taken: int) -> int | None:
        """This optimiser's calls of `step`, from this batch of the present epoch on."""
        trainer, epoch = self._trainer, self._trainer.current_epoch
        batches, manual = trainer.num_training_batches, not trainer.lightning_module.automatic_optimization
        # Under manual optimisation `global_step` counts the steps of all optimisers, and each has a pace of its own.
        measured = manual and steps_taken and trainer.global_step and (epoch or batch)
        share = steps_taken / trainer.global_step if measured else 1 / max(1, len(trainer.optimizers))
        limits = [(trainer.max_steps - trainer.global_step) * share] if trainer.max_steps > 0 else []
        if self._epochs > 0 and batches < math.inf:
            if measured:
                limits.append(((self._epochs - epoch) * batches - batch) * steps_taken / (epoch * batches + batch))
            else:
                limits.append(self._steps_in_epochs(epoch, batch, int(batches)))
        return max(0, round(min(limits))) if limits else None

    def _steps_in_epochs(self, epoch: int, batch: int, batches: int) -> int:
        accumulation = {0: self._trainer.accumulate_grad_batches}
        for scheduler in _callbacks(self._trainer, GradientAccumulationScheduler):
            accumulation = dict(sorted(scheduler.scheduling.items()))
        steps = 0
        for (start, together), end in zip(accumulation.items(), [*list(accumulation)[1:], self._epochs], strict=True):
            steps += len(range(max(start, epoch), min(end, self._epochs))) * math.ceil(batches / together)
            steps -= batch // together if start <= epoch < end else 0
        return steps

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        """It comes before `configure_optimizers`, so this link is left from an earlier `fit`."""
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.relay.optimizer.start_epoch()
        if _callbacks(trainer, ModelPruning) and {each.dtype for each in pl_module.parameters()} != self._dtypes:
            raise ValueError(
                f"ModelPruning has put back weights from before they were cast for {trainer.precision!r}. Pass it "
                "use_lottery_ticket_hypothesis=False, or cast the module yourself before fit."
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # A tuner, a checkpoint or a new loader may have changed the number of batches.
        if batch_idx == 0 or not self._begun:
            self._begun = True
            self.relay.plan(self._steps_left(batch_idx, self.relay.optimizer.steps))

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        # `get_scale` would wait for the device.
        scale = trainer.scaler.scale(loss.new_ones((), dtype=torch.float32)) if trainer.scaler else 1
        self.relay.add_loss(loss.detach() / scale)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            value = self.relay.validation_loss(trainer.callback_metrics)
            # A metric that only some ranks log would leave them waiting for the others.
            if trainer.strategy.reduce_boolean_decision(value is not None):
                self.relay.report(value)

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        kinds = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
        self.relay.optimizer.end(best=kinds.isdisjoint(_CHOOSE_THE_FINAL_WEIGHTS))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A run that is resumed from its last checkpoint has no training to end."""
        self.on_train_end(trainer, pl_module)


def _check(trainer: Trainer, keywords: dict[str, Any]) -> None:
    if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy):
        raise ValueError(
            f"{type(trainer.strategy).__name__} flattens the parameters, which hides their shapes and layers from "
            "LHOpt. Use DDP, or ModelParallelStrategy with fully_shard."
        )
    if trainer.scaler is not None and trainer.gradient_clip_val:
        raise ValueError(
            "Under '16-mixed' Lightning cannot clip for an optimiser that unscales its own gradients. Leave out "
            "gradient_clip_val: LHOpt cuts outliers by itself, and clips if you pass clipping= and grad_norm_clip=."
        )
    averaging = StochasticWeightAveraging
    if (
        trainer.scaler is not None
        and _callbacks(trainer, averaging)
        and averaging.pl_module_contains_batch_norm(trainer.lightning_module)
    ):
        raise ValueError(
            "With batch norm, StochasticWeightAveraging ends on an epoch without gradients, in which the loss scaler "
            "of '16-mixed' fails. Use 'bf16-mixed', or leave the callback out: LHOpt(average=True) keeps an average."
        )
    if _callbacks(trainer, LearningRateFinder):
        said = "LHOpt sets its own learning rate and ignores the sweep of lr_find, whose suggestion is meaningless."
        if keywords.get("lr") is not None:
            raise ValueError(f"{said} Leave out lr_find, or lr=.")
        warnings.warn(f"{said} You can leave it out.", stacklevel=3)


def use_lhopt(
    module: LightningModule,
    params: nn.Module | Iterable[Any] | None = None,
    *,
    monitor: str | None = None,
    **keywords: Any,
) -> LHOpt:
    """An `LHOpt` for `configure_optimizers` to return, with the trainer's budget, losses and loggers.

    Args:
        module: The module whose `configure_optimizers` this is.
        params: The submodule, parameters or groups to train. By default the whole module.
        monitor: A logged validation loss. With it, `fit` ends on the weights at which it was lowest.
        **keywords: Those of `LHOpt`.
    """
    trainer: Any = module.trainer
    _check(trainer, keywords)
    link = _Link(trainer, module if params is None else params, monitor, keywords)
    # First, so that a checkpoint's state includes the validation that it follows.
    trainer.callbacks = [link, *trainer.callbacks]
    return link.relay.optimizer
