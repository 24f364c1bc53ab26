import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt


class Regression(nn.Module):
    """It returns its loss as Transformers' models do."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh())
        self.classifier = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 1))

    def forward(self, x):
        target = x[:, :1].sin() + x[:, 1:2] + 0.3 * x[:, 6:]
        return {"loss": (self.classifier(self.body(x[:, :6])).float() - target).square().mean()}


class Problem:
    """One job for every framework, and the plain loop that each must equal."""

    model, batch_size = Regression, 8

    def rows(self, batches, poisoned=0.0):
        x = torch.randn(batches, self.batch_size, 7, generator=torch.Generator().manual_seed(0))
        x[np.random.default_rng(0).choice(batches, round(poisoned * batches), replace=False)] = math.nan
        return x.flatten(0, 1)

    def weights(self, model):
        return nn.utils.parameters_to_vector(model.parameters()).detach()

    def held_out_loss(self, model):
        return model(torch.randn(4096, 7, generator=torch.Generator().manual_seed(1)))["loss"].item()

    def plain(self, rows, epochs=1, together=1, clip=None, scaler=None, **keywords):
        model, batches = Regression(), rows.split(self.batch_size)
        groups = [batches[start : start + together] for start in range(0, len(batches), together)] * epochs
        optimizer = LHOpt(model, len(groups), **keywords)
        scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        for group in groups:
            total = 0
            for batch in group:
                with torch.autocast("cpu", torch.float16, scaler.is_enabled()):
                    loss = model(batch)["loss"] / together
                scaler.scale(loss).backward()
                total += loss.detach()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The loop accumulates")
                scaler.step(optimizer, loss=None if clip else total)
            scaler.update()
            optimizer.zero_grad()
        return model, optimizer

    def late_poison(self, batches):
        """Only the last batch, which comes after the last decision."""
        rows = self.rows(batches)
        rows[-1] = math.nan
        return rows

    def check_poisoned(self, fit):
        """`fit(rows, **keywords)` trains a model for one epoch."""
        rows, keywords = self.rows(200, poisoned=0.05), {"policy": None, "lr": 0.02}
        clean = self.held_out_loss(self.plain(rows[rows[:, 0].isfinite()], **keywords)[0])
        assert clean < 0.2
        assert self.held_out_loss(fit(rows, **keywords)) == pytest.approx(clean, rel=0.03)


@pytest.fixture
def problem():
    return Problem()


@pytest.fixture
def policy(make_policy):
    """It reads the loss, so a run is only the same if the loss arrives."""
    return make_policy(decisions=5)


@pytest.fixture
def reports(monkeypatch):
    """The step and the value of each call of `LHOpt.report`, which still runs."""
    calls, report = [], LHOpt.report

    def noted(optimizer, value):
        calls.append((optimizer.steps, float(value)))
        report(optimizer, value)

    monkeypatch.setattr(LHOpt, "report", noted)
    return calls


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps its settings in objects that the whole process shares."""
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
