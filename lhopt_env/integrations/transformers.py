"""`LHOpt` in the `Trainer` of Transformers."""

import copy
import dataclasses
import math
import warnings
from typing import Any

import torch
from torch import Tensor

try:
    from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainingArguments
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
        self._relay.optimizer.end(best=not args.load_best_model_at_end)


def _length(trainer: Trainer) -> int | None:
    args = trainer.args
    if args.max_steps > 0:
        return args.max_steps
    if not has_length(loader := trainer.get_train_dataloader()):
        return None
    return math.ceil(args.num_train_epochs * math.ceil(len(loader) / args.gradient_accumulation_steps))


def _changed(args: TrainingArguments, *names: str) -> list[str]:
    """Those that the user has set. One that was set to its default cannot be told from one that was left out."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    return [name for name in names if getattr(args, name) != defaults[name]]


def _keywords(args: TrainingArguments, given: dict[str, Any]) -> dict[str, Any]:
    """What the arguments for `Trainer`'s own optimiser stand for."""
    keywords = {"weight_decay": args.weight_decay or None}
    if _changed(args, "learning_rate"):
        keywords["lr"] = args.learning_rate
    ignored = _changed(args, "lr_scheduler_type", "warmup_steps")
    adam = {"adam_beta1": "momentum", "adam_beta2": "adam_beta_two", "adam_epsilon": "eps"}
    if callable(given.get("rule")) or given.keys() & {"betas", "adam_eps"}:
        ignored += _changed(args, *adam)
    else:
        keywords |= {adam[name]: getattr(args, name) for name in _changed(args, *adam)}
    if ignored:
        warnings.warn(f"LHOpt ignores Trainer's {' and '.join(ignored)}, and sets its own.", stacklevel=3)
    return keywords | given


def use_lhopt(trainer: Trainer, *, monitor: str | None = None, **keywords: Any) -> LHOpt:
    """Makes `trainer` use an `LHOpt` with its budget, losses and loggers, in place of its own optimiser and schedule.

    Args:
        trainer: Its `learning_rate`, `weight_decay`, betas, epsilon and `max_grad_norm` count if you have set them.
        monitor: A metric that is a validation loss. With it, `train` ends on the weights at which it was lowest.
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
        handler = copy.copy(trainer.callback_handler)
        handler.callbacks = [c for c in handler.callbacks if not isinstance(c, PrinterCallback | ProgressCallback)]
        handler.call_event("on_log", trainer.args, trainer.state, trainer.control, logs=dict(metrics))

    relay = Relay(trainer.model, _keywords(args, keywords), lambda: _length(trainer), log, monitor)
    relay.follow_caller(trainer.model)
    if args.weight_decay and "weight_decay" not in keywords:
        decaying = set(trainer.get_decay_parameter_names(trainer.model))
        relay.optimizer.exempt_from_decay(
            each for name, each in trainer.model.named_parameters() if name not in decaying
        )
    training_step = trainer.training_step

    # No callback is given the loss, and a hook on the model would miss one from `compute_loss`.
    def relayed_step(*given: Any, **named: Any) -> Tensor:
        loss = training_step(*given, **named)
        relay.add_loss(loss)
        return loss

    trainer.training_step = relayed_step
    trainer.optimizer, trainer.lr_scheduler = relay.optimizer, _OwnRate(relay.optimizer)
    trainer.add_callback(_Link(relay))
    if not _changed(args, "max_grad_norm"):
        # Clipping that nobody asked for would move the optimum. The user's own arguments may serve another Trainer.
        trainer.args = copy.copy(args)
        trainer.args.max_grad_norm = 0.0
    return relay.optimizer
