"""`LHOpt` in the `Trainer` of Transformers."""

import math
from typing import Any

import torch
from torch import Tensor

try:
    from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback
    from transformers.trainer_utils import has_length
except ImportError as error:
    raise ImportError("This helper needs Transformers: pip install 'lhopt-env[transformers]'.") from error

from lhopt_env.attach.lhopt import LHOpt
from lhopt_env.integrations.accelerate import refuse_flat_parameters
from lhopt_env.integrations.relay import Relay


class _OwnRate(torch.optim.lr_scheduler.LRScheduler):
    """`Trainer` insists on a scheduler, and logs its rate. This one reports the rate that `LHOpt` chose."""

    def get_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]


class _Link(TrainerCallback):
    """It saves no state: all that a resumed run needs is in the optimiser."""

    def __init__(self, relay: Relay) -> None:
        self._relay, self._training = relay, False

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._relay.plan(max(0, state.max_steps - state.global_step))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._relay.optimizer.start_epoch()
        self._training = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._training and (value := self._relay.validation_loss(others["metrics"])) is not None:
            self._relay.report(value)

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._training = False


def _length(trainer: Trainer) -> int | None:
    args = trainer.args
    if args.max_steps > 0:
        return args.max_steps
    if not has_length(loader := trainer.get_train_dataloader()):
        return None
    return math.ceil(args.num_train_epochs * math.ceil(len(loader) / args.gradient_accumulation_steps))


def use_lhopt(trainer: Trainer, *, monitor: str | None = "auto", **keywords: Any) -> LHOpt:
    """Makes `trainer` use an `LHOpt` with its budget, losses and loggers, in place of its own schedule and clipping.

    Args:
        trainer: Of its training arguments `LHOpt` takes `weight_decay`, unless that is zero.
        monitor: The metric that is the validation loss. "auto" is "eval_loss", and `None` passes none on.
        **keywords: Those of `LHOpt`.
    """
    args = trainer.args
    refuse_flat_parameters(trainer.accelerator)
    if trainer.model_init is not None or args.auto_find_batch_size:
        raise ValueError(
            "model_init and auto_find_batch_size start the run again with another model or length, and an LHOpt "
            "belongs to one run. Pass model= and a batch size."
        )
    if trainer.optimizer is not None:
        raise ValueError(f"This Trainer already has an optimiser, a {type(trainer.optimizer).__name__}. Leave it out.")
    if trainer.is_fsdp_enabled:
        # `train` would shard it later, and until the first step the optimiser would keep all of the old weights alive.
        # Most releases of Accelerate shard only a model that comes with an optimiser.
        model, _ = trainer.accelerator.prepare(trainer.model, torch.optim.SGD(trainer.model.parameters()))
        trainer.model = trainer.model_wrapped = model

    def log(metrics: dict[str, float], step: int) -> None:
        trainer.state.log_history.append(metrics | {"step": step})
        # Trainer.log would also print several dozen numbers at each decision.
        for callback in trainer.callback_handler.callbacks:
            if not isinstance(callback, PrinterCallback | ProgressCallback):
                callback.on_log(args, trainer.state, trainer.control, logs=dict(metrics), model=trainer.model)

    keywords = {"weight_decay": args.weight_decay or None} | keywords
    relay, training_step = Relay(trainer.model, keywords, lambda: _length(trainer), log, monitor), trainer.training_step
    relay.follow_length()

    # No callback is given the loss, and a hook on the model would miss one from `compute_loss`.
    def relayed_step(*given: Any, **named: Any) -> Tensor:
        loss = training_step(*given, **named)
        relay.add_loss(loss)
        return loss

    trainer.training_step = relayed_step
    trainer.optimizer, trainer.lr_scheduler = relay.optimizer, _OwnRate(relay.optimizer)
    trainer.add_callback(_Link(relay))
    # Clipping first would hide the gradient's true size from the statistics.
    args.max_grad_norm = 0.0
    return relay.optimizer
