"""`validate=` and `report`."""

import copy
import math
import random
from contextlib import nullcontext
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves

from lhopt_env import LHOpt
from lhopt_env.attach.losses import NONE, ON_FRESH_DATA, Losses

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


@pytest.mark.parametrize("given", [lambda model: model, lambda model: model.parameters()], ids=["model", "parameters"])
def test_a_run_that_overfits_trains_as_any_other_and_ends_with_its_best_weights(caplog, given):
    model, plain, seen = network(), network(), []

    def validate():
        seen.append(held_out(model).item())
        return seen[-1]

    optimizer = LHOpt(given(model), 60, validate=validate, validation_share=1, lr=0.01)
    unvalidated = LHOpt(given(plain), 60, lr=0.01)
    with torch.random.fork_rng():
        expected = train(plain, unvalidated, 59)
    assert torch.equal(train(model, optimizer, 59), expected)
    train(model, optimizer, 1)
    assert held_out(model.eval()).item() == min(seen) < held_out(plain.eval())
    assert "went back to the weights of step" in caplog.text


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


@pytest.mark.parametrize(("cost", "fewest", "most"), [(0.001, 34, 34), (2.0, 4, 6)])
def test_validation_keeps_to_its_share_of_the_time(monkeypatch, cost, fewest, most):
    model, now, calls = network(), [0.0], []
    monkeypatch.setattr("lhopt_env.attach.validation.time", SimpleNamespace(perf_counter=lambda: now[0]))

    def validate():
        now[0] += cost
        calls.append(now[0])
        return -now[0]

    optimizer = LHOpt(model, 70, validate=validate, policy=None, decisions=32)
    for _ in range(70):
        now[0] += 1
        train(model, optimizer, 1)
    assert fewest <= len(calls) <= most
    assert calls[-1] == now[0]


@pytest.mark.parametrize("bad", [2.0, math.nan])
def test_reports_of_a_rise_go_back_at_the_end_also_after_resuming_and_for_a_layer_that_thawed_since(bad):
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
    assert torch.equal(everything(other), later)
    second.total_steps = 10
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
    optimizer.total_steps = 15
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


def reported(losses, fresh):
    """The index of the report on whose weights the run ends."""
    model, points = nn.Linear(6, 1), []
    optimizer = LHOpt(model, len(losses), policy=None, observers=["log-passes"], decisions=1)
    for step, loss in enumerate(losses):
        model(X[:2] + (step if fresh else step % 2)).sum().backward()
        optimizer.step()
        points.append(everything(model).tolist())
        optimizer.report(loss)
    return points.index(everything(model).tolist())


def test_noise_in_the_reported_loss_is_no_rise_but_a_rise_under_noise_is():
    rng, steps = np.random.default_rng(0), np.arange(30)
    level = 1 + 2 * np.exp(-steps / 2)
    risen = []
    for _ in range(300):
        record = Losses()
        for step, loss in enumerate(level + rng.normal(0, 0.1, 30)):
            record.add(loss, step, of_average=False)
        # A best among the last few leaves too few losses to tell, and is close to the last weights anyway.
        risen.append([record.best_step < 24 and record.has_risen(doubt) for doubt in (ON_FRESH_DATA, NONE)])
    doubted, undoubted = np.mean(risen, 0)
    assert doubted < undoubted / 3
    for noise, slope in ((0, 1e-4), (0.01, 0.02)):
        losses = level + slope * steps + rng.normal(0, noise, 30)
        assert reported(losses, fresh=True) == losses.argmin() < 24


def test_on_repeated_data_it_takes_more_losses_to_put_a_wobble_down_to_noise():
    wobble = [0.9, 0.5, 0.8, 0.6, 0.85, 0.65, 0.8, 0.6, 0.8]
    assert [reported(wobble, fresh) for fresh in (False, True)] == [1, 8]
    assert reported(wobble + 2 * wobble[3:7], fresh=False) == 16


class Tracked(nn.Module):
    """Its output rests on a large buffer, one that grows, an extra state, and a frozen teacher that it moves."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(6, 1), nn.Linear(6, 1).requires_grad_(False)
        self.base = nn.Parameter(torch.zeros(2**17), requires_grad=False)
        self.register_buffer("book", torch.zeros(2**17))
        self.register_buffer("bank", torch.zeros(0))
        self.calls = 0

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)

    def forward(self, x):
        self.book.data += 1
        self.calls += 1
        self.bank = torch.cat([self.bank, x[:1, 0]])
        self.teacher.weight.data.lerp_(self.student.weight.data, 0.1)
        return self.student(x)


@pytest.mark.parametrize("resumed", [False, True])
def test_all_that_was_scored_comes_back(resumed):
    model = Tracked()
    optimizer = LHOpt(model, 9)
    best = train(model, optimizer, 3)
    optimizer.report(1.0)
    train(model, optimizer, 3)
    if resumed:
        state, optimizer = copy.deepcopy(optimizer.state_dict()), LHOpt(model, 9)
        optimizer.load_state_dict(state)
        # The base has not changed, so the state has no copy of it.
        assert [x.numel() for x in tree_leaves(state) if torch.is_tensor(x)].count(2**17) == 1
    train(model, optimizer, 3)
    optimizer.report(2.0)
    assert torch.equal(everything(model), best)


def test_a_state_saved_at_the_best_step_keeps_its_buffers():
    model = network()
    optimizer = LHOpt(model, 6)
    best = train(model, optimizer, 3)
    optimizer.report(1.0)
    (resumed := LHOpt(model, 6)).load_state_dict(optimizer.state_dict())
    train(model, resumed, 3)
    resumed.report(2.0)
    assert torch.equal(everything(model), best)


def test_the_end_does_not_undo_pruning():
    model = network()
    prune.l1_unstructured(model[0], "weight", 0.25)
    optimizer = LHOpt(model, 20, validate=lambda: -float(model[0].weight_mask.sum()))
    train(model, optimizer, 10)
    prune.l1_unstructured(model[0], "weight", 1 / 3)
    train(model, optimizer, 10)
    assert model[0].weight_mask.mean() == 0.5


def test_the_best_weights_obey_a_mask_that_the_loop_applies_after_each_step():
    model, kept = network(), torch.rand(32, 6) < 0.5
    optimizer = LHOpt(model, validate=lambda: abs(optimizer.steps - 10))
    for _ in range(20):
        train(model, optimizer, 1)
        model[0].weight.data *= kept
    last, optimizer.total_steps = everything(model), 20
    assert not torch.equal(everything(model), last)
    assert not model[0].weight[~kept].any()


def test_two_parts_of_a_model_each_end_on_their_own_best():
    model, seen = nn.ModuleList([network(), network()]), []
    optimizers = [LHOpt(part.parameters(), 3) for part in model]
    for losses in ((1, 2), (2, 1), (3, 3)):
        seen.append([train(part, optimizer, 1) for part, optimizer in zip(model, optimizers, strict=True)])
        for optimizer, loss in zip(optimizers, losses, strict=True):
            optimizer.report(loss)
    assert torch.equal(everything(model), torch.cat([seen[0][0], seen[1][1]]))


@pytest.mark.parametrize(
    ("way", "how"), [*product(["validate", "report"], ["loaded", "extended"]), ("validate", "same run")]
)
def test_the_best_of_an_easier_stage_does_not_count(way, how):
    model, target = nn.Linear(6, 1), [X[:, :1]]

    def loss():
        return (model(X) - target[0]).square().mean()

    def make(steps):
        return LHOpt(model, steps, policy=None, lr=0.1, validate=loss if way == "validate" else None)

    def learn(optimizer):
        for _ in range(20):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
            if way == "report":
                optimizer.report(loss())

    learn(optimizer := make(40 if how == "same run" else 20))
    if how == "loaded":
        state, optimizer = optimizer.state_dict(), make(40)
        optimizer.load_state_dict(state)
    optimizer.total_steps, target[0] = 40, Y - 2 * X[:, :1]
    before = loss().item()
    learn(optimizer)
    assert loss() < 0.8 * before


class Folding(nn.Module):
    """An adapter that is a part of its base in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.base, self.adapter = nn.Parameter(torch.ones(6, 1), False), nn.Parameter(torch.zeros(6, 1))

    def train(self, mode=True):
        self.base.data += (self.training - mode) * self.adapter.data
        return super().train(mode)

    def forward(self, x):
        return x @ (self.base + self.adapter if self.training else self.base)


@pytest.mark.parametrize("way", ["validate", "report", "report the average"])
def test_modes_are_switched_by_the_models_own_methods(way):
    model, seen = nn.Sequential(Folding()), []

    def score():
        seen.append((model[0].base - 0.5).square().mean().item())
        return seen[-1]

    optimizer = LHOpt(model, 30, policy=None, lr=0.1, average=True, validate=score if way == "validate" else None)
    for _ in range(30):
        train(model.train(), optimizer, 1)
        if way != "validate":
            with optimizer.averaged() if "average" in way else nullcontext():
                model.eval()
                optimizer.report(score())
    torch.testing.assert_close(model.train()[0].base, torch.ones(6, 1))
    model.eval()
    assert min(seen) < 0.1 * seen[-5]
    assert min(seen) == pytest.approx(score(), rel=1e-4)


def test_bad_validation_is_named():
    model = network()
    for value in (None, "1.0", torch.ones(2), {"loss": 1}):
        with pytest.raises(ValueError, match="must be a number or a tensor of one element"):
            LHOpt(model, 9).report(value)
    with pytest.raises(ValueError, match="validate must be a function"):
        LHOpt(model, 9, validate=0.3)


def test_a_validation_loss_that_is_never_finite_is_announced():
    with pytest.warns(UserWarning, match="No validation loss has been finite"):
        LHOpt(torch.nn.Linear(2, 1), 10).report(float("nan"))


def test_a_validation_may_take_a_derivative_and_its_points_are_no_training_examples():
    torch.manual_seed(0)
    model, held, found = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(64, 1), []

    def residual(t):
        t = t.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(t).sum(), t, create_graph=True)
        return (slope - t.cos()).square().mean()

    def validate():
        found.append(residual(held).item())
        return found[-1]

    optimizer = LHOpt(model, 60, validate=validate, validation_share=1)
    for t in torch.randn(60, 16, 1):
        residual(t).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert residual(held).item() == pytest.approx(min(found), rel=1e-4)
    assert min(found) < found[0] / 3
    assert not any(entry["observation"]["log-planned-passes"] for entry in optimizer.history)
