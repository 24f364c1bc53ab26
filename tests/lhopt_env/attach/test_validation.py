"""`validate=` and `report`."""

import copy
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt

X = torch.randn(112, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, :1] + torch.randn(112, 1, generator=torch.Generator().manual_seed(1))


def network():
    """It overfits its 12 examples."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.05), nn.Linear(32, 1))


def train(model, optimizer, steps):
    for _ in range(steps):
        (model(X[:12]) - Y[:12]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return everything(model)


def everything(model):
    return torch.cat([tensor.flatten().double() for tensor in model.state_dict().values()])


def held_out(model):
    return (model(X[12:]) - Y[12:]).square().mean()


def test_a_run_that_overfits_says_so_and_ends_with_its_best_weights(caplog):
    model, plain, seen = network(), network(), []

    def validate():
        seen.append(held_out(model).item())
        return seen[-1]

    optimizer = LHOpt(model, 60, validate=validate, validation_share=1, lr=0.01)
    train(model, optimizer, 60)
    train(plain, LHOpt(plain, 60, lr=0.01), 60)
    assert len(seen) == len(optimizer.history) + 1
    assert held_out(model.eval()).item() == min(seen) < held_out(plain.eval())
    responses = [entry["response"] for entry in optimizer.history if entry["response"]]
    assert "lowered the rate and raised the weight decay" in responses[0]
    assert responses[0] in caplog.text


def test_validation_disturbs_neither_modes_nor_random_streams():
    def run(validated):
        model, calls = network(), []
        model[1].eval()
        np.random.seed(1), random.seed(1)  # noqa: NPY002

        def validate():
            assert not torch.is_grad_enabled()
            assert not any(module.training for module in model.modules())
            calls.append((torch.rand(1).item(), np.random.rand(), random.random()))  # noqa: NPY002
            model.train()(X)
            return torch.tensor([1 / len(calls)])

        weights = train(model, LHOpt(model, 30, validate=validate if validated else None), 20)
        assert len(set(calls)) == validated
        return weights.tolist(), [m.training for m in model.modules()], np.random.rand(), random.random()  # noqa: NPY002

    assert run(True) == run(False)


@pytest.mark.parametrize(("cost", "fewest", "most"), [(0.001, 33, 33), (2.0, 3, 5)])
def test_validation_keeps_to_its_share_of_the_time(monkeypatch, cost, fewest, most):
    model, now, calls = network(), [0.0], []
    monkeypatch.setattr("lhopt_env.attach.validation.time", SimpleNamespace(perf_counter=lambda: now[0]))

    def validate():
        now[0] += cost
        calls.append(now[0])
        return -now[0]

    optimizer = LHOpt(model, 70, validate=validate, policy=None)
    for _ in range(70):
        now[0] += 1
        train(model, optimizer, 1)
    assert fewest <= len(calls) <= most
    assert calls[-1] == now[0]


@pytest.mark.parametrize("bad", [2.0, math.nan])
def test_reports_of_a_rise_go_back_also_after_resuming_and_for_a_layer_that_thawed_since(bad):
    model = network()
    model[0].requires_grad_(False)
    optimizer = LHOpt(model, 100, policy=None)
    best = train(model, optimizer, 5)
    optimizer.report(torch.tensor(1.0))
    model[0].requires_grad_(True)
    later = train(model, optimizer, 5)
    optimizer.report(bad)
    assert torch.equal(everything(model), later)
    other = copy.deepcopy(model)
    second = LHOpt(other, 100, policy=None)
    second.load_state_dict(optimizer.state_dict())
    second.report(bad)
    assert torch.equal(everything(other), best)


def test_a_report_inside_the_average_is_about_the_averaged_weights():
    model = network()
    optimizer = LHOpt(model, policy=None)
    averages = []
    for loss in (1.0, 2.0, 2.0):
        train(model, optimizer, 5)
        with optimizer.averaged():
            optimizer.report(loss)
            averages.append(everything(model))
    assert not torch.equal(averages[2], averages[0])
    assert torch.equal(everything(model), averages[0])


@pytest.mark.parametrize(("steps", "last", "kept"), [(12, None, 0), (15, 0.5, 2), (15, 1.001, 0)])
def test_a_run_with_reports_ends_no_worse_than_its_best(steps, last, kept):
    model, points = network(), []
    optimizer = LHOpt(model, steps, policy=None)
    for length, loss in ((5, 1.0), (5, 1.5), (steps - 10, last)):
        points.append(train(model, optimizer, length))
        if loss is not None:
            optimizer.report(loss)
    assert torch.equal(everything(model), points[kept])
    assert torch.equal(points[2], points[0]) == (last is None)


def test_bad_validation_is_named():
    model = network()
    for value in (None, "1.0", torch.ones(2), {"loss": 1}):
        with pytest.raises(ValueError, match="must be a number or a tensor of one element"):
            LHOpt(model, 9).report(value)
    with pytest.raises(ValueError, match="validate must be a function"):
        LHOpt(model, 9, validate=0.3)
    with pytest.warns(UserWarning, match="evaluation mode"):
        LHOpt(model.parameters(), 9, validate=float)


def test_a_validation_loss_that_is_never_finite_is_announced():
    with pytest.warns(UserWarning, match="No validation loss has been finite"):
        LHOpt(torch.nn.Linear(2, 1), 10).report(float("nan"))
