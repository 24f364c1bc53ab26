import warnings
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lhopt_env import Guard, LHOpt, Monitor

lightning = pytest.importorskip("lightning.pytorch")

from lhopt_env.integrations.lightning import use_lhopt  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Module(lightning.LightningModule):
    def __init__(self, network, configure, leave_out=()):
        super().__init__()
        self.network, self.configure, self.leave_out = network, configure, leave_out

    def training_step(self, batch, index):
        return None if index in self.leave_out else self.network(batch)["loss"]

    def configure_optimizers(self):
        return self.configure(self)


def as_plain(history):
    """Without the name that `Module` gives to the network."""
    return [
        entry | {"rates": {name.removeprefix("network."): rate for name, rate in entry["rates"].items()}}
        for entry in history
    ]


@pytest.fixture
def fit(problem, tmp_path):
    def run(rows, configure, resume=None, leave_out=(), **settings):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
        trainer = lightning.Trainer(
            accelerator="cpu", default_root_dir=tmp_path, enable_model_summary=False, **quiet | settings
        )
        module = Module(problem.model(), configure, leave_out)
        trainer.fit(module, DataLoader(rows, problem.batch_size), ckpt_path=resume)
        return module.network, trainer.optimizers[0]

    return run


def test_returned_from_configure_optimizers_it_equals_the_plain_loop_and_ignores_a_scheduler(problem, policy, fit):
    def configure(module):
        optimizer = LHOpt(module, 30, policy=policy)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)]

    with pytest.warns(UserWarning, match="ignores the one that a scheduler wrote"):
        model, optimizer = fit(problem.rows(10), configure, max_epochs=3)
    expected = problem.plain(problem.rows(10), 3, policy=policy)
    assert torch.equal(problem.weights(model), problem.weights(expected[0]))
    assert as_plain(optimizer.history) == expected[1].history


def test_accumulation_by_lightning_is_pointed_out(problem, fit):
    with pytest.warns(UserWarning, match="total_steps=12 stands for 48 batches"):
        fit(problem.rows(12), lambda module: LHOpt(module, 12), accumulate_grad_batches=4)


def test_the_helper_fills_in_the_budget_passes_the_loss_and_logs(problem, policy, fit, tmp_path):
    logger = lightning.loggers.TensorBoardLogger(tmp_path)
    settings = {"max_epochs": 3, "accumulate_grad_batches": 2, "logger": logger}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*LHOpt")
        model, optimizer = fit(problem.rows(15), lambda module: use_lhopt(module, policy=policy), **settings)
    expected = problem.plain(problem.rows(15), 3, 2, policy=policy)
    assert (optimizer.total_steps, optimizer.finished) == (24, True)
    assert torch.equal(problem.weights(model), problem.weights(expected[0]))
    assert as_plain(optimizer.history) == expected[1].history
    events = EventAccumulator(logger.log_dir).Reload()
    rates = [decision["hyperparameters"]["lr"] for decision in optimizer.history]
    assert [point.value for point in events.Scalars("lhopt/lr")] == pytest.approx(rates)
    assert len(events.Scalars("lhopt-statistics/tensors/log-straightness")) == 5


def test_float16_equals_the_plain_loop_and_clipping_there_is_refused(problem, policy, fit):
    def precision():
        # Lightning would turn "16-mixed" into bfloat16 on a CPU.
        return [lightning.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**22))]

    with mock.patch.object(torch.amp.GradScaler, "get_scale", side_effect=AssertionError("It waits for the device.")):
        _, optimizer = fit(problem.rows(30), lambda module: use_lhopt(module, policy=policy), plugins=precision())
    expected = problem.plain(problem.rows(30), scaler=torch.amp.GradScaler("cpu", 2.0**22), policy=policy)[1]
    assert optimizer.skipped_steps > 3
    assert as_plain(optimizer.history) == expected.history
    with pytest.raises(ValueError, match="LHOpt cuts outliers by itself"):
        fit(problem.rows(30), use_lhopt, plugins=precision(), gradient_clip_val=1.0)


def test_resuming_is_exact(problem, policy, fit, tmp_path):
    def configure(module):
        return use_lhopt(module, policy=policy, accumulation=3)

    saving = lightning.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    rows = problem.rows(7, poisoned=0.15)
    whole = fit(rows, configure, max_epochs=4, callbacks=[saving], enable_checkpointing=True)
    for epoch in range(3):
        model, optimizer = fit(rows, configure, tmp_path / f"epoch={epoch}.ckpt", max_epochs=4)
        assert torch.equal(problem.weights(model), problem.weights(whole[0]))
        assert optimizer.history == whole[1].history


def test_poisoned_batches(problem, fit):
    problem.check_poisoned(lambda rows, **keywords: fit(rows, lambda module: use_lhopt(module, **keywords))[0])


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_batch_that_is_left_out_uses_a_step_and_is_no_fault(problem, fit):
    def configure(module):
        return use_lhopt(module, max_consecutive_invalid=0)

    _, optimizer = fit(problem.rows(10), configure, leave_out=(3, 4))
    assert (optimizer.finished, optimizer.skipped_steps) == (True, 0)


def test_a_skipped_step_after_the_last_decision_is_logged(problem, fit, tmp_path):
    logger = lightning.loggers.TensorBoardLogger(tmp_path)
    fit(problem.late_poison(12), use_lhopt, logger=logger)
    last = EventAccumulator(logger.log_dir).Reload().Scalars("lhopt/skipped-steps")[-1]
    assert (last.step, last.value) == (12, 1)


def test_the_guard_and_the_monitor(problem, fit):
    attached = []

    def configure(module):
        optimizer = torch.optim.AdamW(module.parameters())
        attached.extend([Guard(module, optimizer), Monitor(module, optimizer)])
        return optimizer

    assert problem.weights(fit(problem.rows(10, poisoned=0.2), configure)[0]).isfinite().all()
    assert attached[0].skipped_steps == 2
    assert attached[1].latest()["activations/network.body.0/variance"] > 0


def test_the_example(run_example):
    assert run_example("with_lightning.py")["trainer"].optimizers[0].history[-1]["loss"] < 0.3
