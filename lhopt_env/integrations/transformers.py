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
from lhopt_env.integrations.relay import Relay


class _OwnRate(torch.optim.lr_scheduler.LRScheduler):
    """`Trainer` insists on a scheduler, and logs its rate. This one reports the rate that `LHOpt` chose."""

    def get_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]


class _Epochs(TrainerCallback):
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        others["optimizer"].optimizer.start_epoch()


def _total_steps(trainer: Trainer) -> int:
    args = trainer.args
    if args.max_steps > 0:
        return args.max_steps
    loader = trainer.get_train_dataloader()
    if not has_length(loader):
        raise ValueError("LHOpt needs the length of the run, and the training set has none. Set max_steps.")
    return math.ceil(args.num_train_epochs * math.ceil(len(loader) / args.gradient_accumulation_steps))


def use_lhopt(trainer: Trainer, **keywords: Any) -> LHOpt:
    """Makes `trainer` use an `LHOpt` with its budget, loss and loggers, in place of its own schedule and clipping.

    The keywords are those of `LHOpt`. Of the training arguments it takes `weight_decay`, unless that is zero.
    """
    args = trainer.args
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise ValueError(
            "Under FSDP and DeepSpeed, Trainer takes no optimiser from outside. Use DDP, or fully_shard in a loop of "
            "your own."
        )
    if trainer.model_init is not None or args.auto_find_batch_size:
        raise ValueError(
            "model_init and auto_find_batch_size start the run again with another model or length, and an LHOpt "
            "belongs to one run. Pass model= and a batch size."
        )
    if trainer.optimizer is not None:
        raise ValueError(f"This Trainer already has an optimiser, a {type(trainer.optimizer).__name__}. Leave it out.")
    if "total_steps" not in keywords:
        keywords["total_steps"] = _total_steps(trainer)
    optimizer = LHOpt(trainer.model, **{"weight_decay": args.weight_decay or None} | keywords)

    def log(metrics: dict[str, float], step: int) -> None:
        trainer.state.log_history.append(metrics | {"step": step})
        # Trainer.log would also print several dozen numbers at each decision.
        for callback in trainer.callback_handler.callbacks:
            if not isinstance(callback, PrinterCallback | ProgressCallback):
                callback.on_log(args, trainer.state, trainer.control, logs=dict(metrics), model=trainer.model)

    relay, training_step = Relay(optimizer, log), trainer.training_step

    # Callbacks are not given the loss.
    def relayed_step(*given: Any, **named: Any) -> Tensor:
        loss = training_step(*given, **named)
        relay.add_loss(loss)
        return loss

    trainer.training_step = relayed_step
    trainer.optimizer, trainer.lr_scheduler = optimizer, _OwnRate(optimizer)
    trainer.add_callback(_Epochs())
    # Clipping first would hide the gradient's true size from the statistics.
    args.max_grad_norm = 0.0
    return optimizer
