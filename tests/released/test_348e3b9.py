"""States that the release 348e3b9 saved under its defaults. This file wrote them, as a script under that release."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt

FOLDER = Path(__file__).with_name("348e3b9")
STOP, STEPS = 20, 30
X = torch.from_numpy(np.random.RandomState(0).normal(size=(STEPS, 64, 4))).float()
RUNS = {
    "default": {"total_steps": STEPS},
    "open-ended": {"rule": "adamw"},
    "no-policy": {"total_steps": STEPS, "policy": None, "lr": 0.01},
    "torch-rule": {"total_steps": STEPS, "policy": None, "rule": torch.optim.RMSprop, "lr": 0.01},
}


def begin(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
    return model, LHOpt(model, **RUNS[name])


def train(model, optimizer, stop):
    for x in X[optimizer.steps : stop]:
        # The unit of the loss is far from 1, so that a moment in the wrong unit shows.
        (100 * (model(x) - x.sin().sum(1, keepdim=True)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def averaged(model, optimizer):
    with optimizer.averaged():
        return copy.deepcopy(model.state_dict())


def resume(name):
    saved, (model, optimizer) = torch.load(FOLDER / f"{name}.pt", weights_only=True), begin(name)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return saved, model, optimizer


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_as_it_would_have_but_unclipped(name):
    saved, model, optimizer = resume(name)
    assert (optimizer.history, optimizer.settings.clipping_kind) == (saved["history"], "outliers")
    start = train(model, optimizer, STOP)
    assert (train(model, optimizer, STOP + 2) - saved["later"]).norm() < 0.15 * (saved["later"] - start).norm()


def test_the_average_and_the_best_weights_are_whole():
    saved, model, optimizer = resume("open-ended")
    torch.testing.assert_close(averaged(model, optimizer), saved["averaged"])
    optimizer.total_steps = STOP
    torch.testing.assert_close(model.state_dict(), saved["best"], rtol=0, atol=0)


if __name__ == "__main__":
    for name in RUNS:
        model, optimizer = begin(name)
        train(model, optimizer, STOP - 5)
        optimizer.report(1.0)
        saved = {"best": copy.deepcopy(model.state_dict())}
        train(model, optimizer, STOP)
        optimizer.report(2.0)
        saved |= {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "history": optimizer.history}
        saved = copy.deepcopy(saved | ({"averaged": averaged(model, optimizer)} if name == "open-ended" else {}))
        torch.save(saved | {"later": train(model, optimizer, STOP + 2)}, FOLDER / f"{name}.pt")
