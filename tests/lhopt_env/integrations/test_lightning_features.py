"""`use_lhopt` with Lightning's validation, callbacks, tuners, precisions and manual optimisation."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

lightning = pytest.importorskip("lightning.pytorch")

from lhopt_env.integrations.lightning import use_lhopt  # noqa: E402

callbacks = lightning.callbacks
pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
ROWS = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
PRECISIONS = ["32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true"]


class Module(lightning.LightningModule):
    """Six batches an epoch. `script` replaces the validation losses."""

    def __init__(self, configure=use_lhopt, metric="val_loss", script=None):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh()), nn.Linear(8, 1)
        self.configure, self.metric, self.script, self.batch_size, self.lr = configure, metric, script, 8, 0.01
        self.validated = []

    def loss(self, x):
        return (self.head(self.backbone(x)) - x[:, :1] - x[:, 1:2]).float().square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        value = self.script[self.current_epoch] if self.script else self.loss(batch).item()
        self.validated.append((value, copy.deepcopy(self.state_dict())))
        self.log(self.metric, value)

    def train_dataloader(self):
        return DataLoader(ROWS, self.batch_size)

    def val_dataloader(self):
        return DataLoader(ROWS, len(ROWS))

    def configure_optimizers(self):
        return self.configure(self)


class TwoOptimisers(Module):
    """The head is stepped at every batch, and the backbone at every second one, on a loss that is 100 higher."""

    def __init__(self):
        super().__init__(lambda module: [use_lhopt(module, module.head), use_lhopt(module, module.backbone)])
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for number, optimizer in enumerate(self.optimizers()[: 1 + index % 2]):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch) + 100 * number)
                optimizer.step()


@pytest.fixture
def make_trainer(tmp_path, monkeypatch):
    # The tuners collect garbage at each trial, which takes longer than the trials.
    monkeypatch.setattr(gc, "collect", lambda: 0)

    def make(precision="32-true", **settings):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        if precision == "16-mixed":
            # Lightning would turn it into bfloat16 on a CPU.
            settings["plugins"] = lightning.plugins.MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 64.0))
        else:
            settings["precision"] = precision
        return lightning.Trainer(accelerator="cpu", default_root_dir=tmp_path, **quiet | {"max_epochs": 4} | settings)

    return make


def fitted(trainer, module, **keywords):
    trainer.fit(module, **keywords)
    return trainer.optimizers[0]


def check_learned(module):
    assert module.float().eval().loss(ROWS) < 0.9 * Module().eval().loss(ROWS)


def test_validation_is_reported_but_not_the_sanity_check_or_a_later_one(make_trainer, reports):
    trainer, module = make_trainer(max_epochs=2), Module(lambda module: use_lhopt(module, monitor="error"), "error")
    trainer.fit(module)
    trainer.validate(module, verbose=False)
    _, first, second, _ = (value for value, _ in module.validated)
    assert reports == [(6, pytest.approx(first)), (12, pytest.approx(second))]


@pytest.mark.parametrize("patience", [9, 2], ids=["to the end", "stopped early"])
@pytest.mark.parametrize("monitor", [None, "val_loss"])
def test_checkpoints_hold_what_was_scored_and_only_a_named_loss_chooses_the_end(
    make_trainer, tmp_path, monitor, patience
):
    module = Module(lambda module: use_lhopt(module, module.head, monitor=monitor), script=[2.0, 1.0, 3.0, 4.0, 5.0])
    saving = callbacks.ModelCheckpoint(tmp_path, "{epoch}", "val_loss", save_top_k=-1)
    stop = callbacks.EarlyStopping("val_loss", patience=patience)
    make_trainer(max_epochs=5, callbacks=[saving, stop], enable_checkpointing=True, num_sanity_val_steps=0).fit(module)
    scored = [weights for _, weights in module.validated]
    saved = [torch.load(tmp_path / f"epoch={epoch}.ckpt")["state_dict"] for epoch in range(len(scored))]
    torch.testing.assert_close(saved, scored, rtol=0, atol=0)
    torch.testing.assert_close(module.state_dict(), scored[1 if monitor else -1], rtol=0, atol=0)
    assert not any(part._forward_pre_hooks for part in module.modules())


def test_a_run_that_is_resumed_from_its_last_checkpoint_ends_on_its_best_too(make_trainer, tmp_path):
    first, second = (Module(lambda module: use_lhopt(module, monitor="val_loss"), script=[1.0, 2.0]) for _ in range(2))
    make_trainer(max_epochs=2, callbacks=callbacks.ModelCheckpoint(tmp_path, "last"), enable_checkpointing=True).fit(
        first
    )
    make_trainer(max_epochs=2).fit(second, ckpt_path=tmp_path / "last.ckpt")
    torch.testing.assert_close(second.state_dict(), first.validated[1][1], rtol=0, atol=0)


def test_a_stateful_loader_resumes_where_it_was(make_trainer, tmp_path):
    class Stream:
        place = 0

        def __iter__(self):
            while True:
                self.place += 1
                yield ROWS.roll(self.place, 0)[:8]

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

        def __len__(self):
            return 9

    def run(resume=None, **settings):
        (module := Module()).train_dataloader = Stream
        return fitted(make_trainer(max_epochs=1, **settings), module, ckpt_path=resume).history, module.head.weight

    saving = callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    whole, resumed = run(callbacks=saving, enable_checkpointing=True), run(tmp_path / "step=4.ckpt")
    assert resumed[0] == whole[0]
    assert torch.equal(resumed[1], whole[1])


def test_what_is_done_through_lightnings_wrapper_reaches_the_optimiser(make_trainer):
    def change(trainer, module):
        if trainer.current_epoch == 1:
            wrapper = module.optimizers()
            wrapper.load_state_dict(copy.deepcopy(wrapper.state_dict()))
            wrapper.add_param_group({"params": list(module.backbone.parameters())})
            wrapper.total_steps = 20

    trainer = make_trainer(max_epochs=2, callbacks=callbacks.LambdaCallback(on_train_epoch_start=change))
    optimizer = fitted(trainer, module := Module(lambda module: use_lhopt(module, module.head)))
    assert (optimizer.steps, optimizer.total_steps, module.optimizers().steps) == (12, 20, 12)
    assert not torch.equal(module.backbone[0].weight, Module().backbone[0].weight)


def test_a_validation_loss_that_is_not_there_is_named(make_trainer):
    with pytest.raises(ValueError, match=r"'typo' among the metrics \['val_loss'\]"):
        make_trainer().fit(Module(lambda module: use_lhopt(module, monitor="typo")))
    with pytest.raises(ValueError, match="two validation losses"):
        make_trainer().fit(Module(lambda module: use_lhopt(module, monitor="val_loss", validate=lambda: 1.0)))


def test_a_run_without_an_end_is_open_ended(make_trainer):
    stop = callbacks.EarlyStopping("val_loss", stopping_threshold=0.5, patience=20)
    optimizer = fitted(make_trainer(max_epochs=-1, callbacks=stop), module := Module())
    assert optimizer.total_steps is None
    assert module.validated[-1][0] < 0.5


@pytest.mark.filterwarnings("error:.*LHOpt")
def test_a_run_resumes_with_another_length(make_trainer, tmp_path):
    earlier = fitted(trainer := make_trainer(max_epochs=2), Module()).history
    trainer.save_checkpoint(path := tmp_path / "end.ckpt")
    for settings, steps in (({"max_epochs": 3}, 18), ({"max_epochs": 3, "accumulate_grad_batches": 3}, 14)):
        optimizer = fitted(make_trainer(**settings), Module(), ckpt_path=path)
        assert optimizer.steps == optimizer.total_steps == steps
        assert optimizer.history[: len(earlier)] == earlier
    trainer.fit_loop.max_epochs = 3
    optimizer = fitted(trainer, trainer.lightning_module)
    assert optimizer.steps == optimizer.total_steps == 6


def test_a_budget_that_the_user_gives_stands(make_trainer):
    lengthen = callbacks.LambdaCallback(
        on_train_start=lambda trainer, _: setattr(trainer.optimizers[0], "total_steps", 50)
    )
    assert fitted(make_trainer(max_epochs=2, callbacks=lengthen), Module()).total_steps == 50
    assert (
        fitted(make_trainer(max_epochs=2), Module(lambda module: use_lhopt(module, total_steps=40))).total_steps == 40
    )


def pruning(**settings):
    return callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.03, **settings)


CALLBACKS = {
    "accumulation and rate monitor": lambda: [
        callbacks.GradientAccumulationScheduler({1: 2, 3: 4}),
        callbacks.LearningRateMonitor(log_momentum=True, log_weight_decay=True),
    ],
    "finders": lambda: [
        callbacks.BatchSizeFinder(init_val=12, max_trials=1, steps_per_trial=1),
        callbacks.LearningRateFinder(num_training_steps=3, update_attr=False),
    ],
    "pruning": lambda: [pruning(use_lottery_ticket_hypothesis=False)],
    "averaging": lambda: [callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=3)],
    "unfreezing": lambda: [callbacks.BackboneFinetuning(1)],
}


@pytest.mark.filterwarnings("ignore:.*LHOpt (sets its own|goes on|does not train)")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", CALLBACKS)
def test_callbacks_in_each_precision(make_trainer, tmp_path, name, precision):
    logger = "monitor" in name and lightning.loggers.CSVLogger(tmp_path)
    trainer = make_trainer(precision, callbacks=CALLBACKS[name](), logger=logger, num_sanity_val_steps=0)
    module = Module(lambda module: use_lhopt(module, module.head if name == "unfreezing" else None))
    if (name, precision) == ("averaging", "16-mixed"):
        with pytest.raises(ValueError, match="Use 'bf16-mixed'"):
            trainer.fit(module)
        return
    optimizer = fitted(trainer, module)
    steps = 6 + 3 + 3 + 2 if "accumulation" in name else 4 * len(module.train_dataloader())
    assert (optimizer.total_steps, optimizer.finished) == (steps, True)
    assert (module.backbone[0].weight - Module().backbone[0].weight).abs().median() > 0.002
    check_learned(module)


def test_lottery_tickets_work_unless_they_have_another_precision(make_trainer):
    assert fitted(make_trainer(max_epochs=2, callbacks=pruning()), Module()).finished
    with pytest.raises(ValueError, match="use_lottery_ticket_hypothesis=False"):
        make_trainer("bf16-true", callbacks=pruning()).fit(Module())


def test_the_tuners_leave_no_trace(make_trainer):
    tuner, module = lightning.tuner.Tuner(trainer := make_trainer()), Module()
    with pytest.warns(UserWarning, match="LHOpt sets its own learning rate") as caught:
        tuner.lr_find(module, num_training=14)
    assert any("lr_find" in str(warning.message) for warning in caught)
    tuner.scale_batch_size(module, init_val=4, max_trials=2, steps_per_trial=1)
    (untuned := Module()).batch_size = module.batch_size
    assert fitted(trainer, module).history == fitted(make_trainer(), untuned).history
    with pytest.raises(ValueError, match="Leave out lr_find, or lr="):
        tuner.lr_find(Module(lambda module: use_lhopt(module, lr=module.lr)))


@pytest.mark.filterwarnings("ignore:LHOpt sets its own")
def test_resuming_after_unfreezing(make_trainer, tmp_path):
    def run(epochs, **keywords):
        trainer = make_trainer(max_epochs=epochs, callbacks=callbacks.BackboneFinetuning(1))
        trainer.fit(Module(lambda module: use_lhopt(module, module.head)), **keywords)
        return trainer

    run(2).save_checkpoint(path := tmp_path / "unfrozen.ckpt")
    optimizer = run(3, ckpt_path=path).optimizers[0]
    assert (len(optimizer.param_groups), optimizer.steps, optimizer.total_steps) == (2, 18, 18)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_manual_optimisation_gives_each_optimiser_its_own_budget_loss_and_log(make_trainer, tmp_path, precision):
    trainer = make_trainer(precision, logger=lightning.loggers.CSVLogger(tmp_path))
    trainer.fit(module := TwoOptimisers())
    head, backbone = trainer.optimizers
    assert (head.steps, head.total_steps, backbone.steps, backbone.total_steps) == (24, 24, 12, 12)
    assert all(entry["loss"] < 10 for entry in head.history)
    assert all(100 < entry["loss"] < 110 for entry in backbone.history)
    assert {"lhopt/lr", "lhopt-1/lr"} <= set(trainer.logger.experiment.metrics_keys)
    check_learned(module)


def test_under_manual_optimisation_max_steps_counts_all_optimisers(make_trainer):
    (trainer := make_trainer(max_epochs=-1, max_steps=27)).fit(TwoOptimisers())
    assert [(each.steps, each.total_steps) for each in trainer.optimizers] == [(18, 18), (9, 9)]
