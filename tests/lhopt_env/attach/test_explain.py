"""Each statement of `explain`, on a run that is built to show it, and its absence on one that is not."""

import copy
import math
import re

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt, Policy
from lhopt_env.attach import signs
from lhopt_env.attach.losses import Losses
from lhopt_env.policy.settings import PolicySettings

pytestmark = pytest.mark.filterwarnings("ignore:This LHOpt run is going badly")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))


def train(model, optimizer, steps, target=lambda x: x.sin().sum(1, keepdim=True), batch=None, poisoned=()):
    for step in range(1, steps + 1):
        x = torch.randn(32, 8) if batch is None else batch
        (loss := (model(x) - target(x)).square().mean() * (math.nan if step in poisoned else 1)).backward()
        optimizer.step(loss=loss)
        optimizer.zero_grad()
    return optimizer.explain()


def test_a_healthy_run_shows_its_rates_and_no_fault_and_explaining_changes_nothing():
    model = network()
    optimizer = LHOpt(model, 100, lr=1e-5)
    assert optimizer.explain() == "No step has been taken yet."
    text = train(model, optimizer, 70)
    assert text.startswith("Step 70 of 100") and len(text.splitlines()) < 20
    assert "No step was skipped" in text and "no sign of a stall" in text
    assert "schedule at 38% of its peak" in text
    rates = sorted(optimizer.hyperparameters[f"lr-tensor-{row}"] * 30 / 80 for row in (2, 3))
    assert f"  2  {rates[0]:.1e} to {rates[1]:.1e}" in text
    highest = max(range(4), key=lambda row: optimizer.hyperparameters[f"lr-tensor-{row}"])
    name, times = re.search(r"before the schedule:\n  (\S+): raised by a factor of ([\d,]+)", text).groups()
    assert name == [*dict(model.named_parameters())][highest]
    assert float(times.replace(",", "")) == pytest.approx(
        optimizer.hyperparameters[f"lr-tensor-{highest}"] / 1e-5, rel=0.05
    )
    assert "log-rate-over-shape was low" in text
    state = copy.deepcopy(optimizer.state_dict())
    (resumed := LHOpt(model, 100)).load_state_dict(state)
    assert resumed.explain() == optimizer.explain() == text


def test_the_plot_ends_on_each_tensors_rate_in_force():
    model = network()
    optimizer = LHOpt(model, 30, rule="sgd", policy=None, momentum=0, scale_free=False, clipping="none", weight_decay=0)
    train(model, optimizer, 29)
    lines = next(axes.lines for axes in optimizer.plot().axes if axes.get_title() == "lr")
    before = copy.deepcopy(model.state_dict())
    model(torch.ones(1, 8)).sum().backward()
    optimizer.step()
    taken = {name: ((before[name] - p).norm() / p.grad.norm()).item() for name, p in model.named_parameters()}
    assert {line.get_label(): line.get_ydata()[-1] for line in lines} == pytest.approx(taken, rel=0.01)


@pytest.mark.parametrize(("sign", "said"), [(1, "raised .*early was high"), (-1, "lowered .*early was high")])
def test_the_reading_that_is_named_is_the_one_that_the_policy_reads(sign, said):
    settings = PolicySettings(observers=["progress", "early"], actions=["lr"], tensor_observers=[], tensor_actions=[])
    weights = {"centre": np.zeros(2), "spread": np.ones(2), "0.weight": [[0, 0.2 * sign]], "0.bias": [0]}
    model = network()
    text = train(model, LHOpt(model, 30, policy=Policy(settings, weights, output="clipped")), 20)
    assert re.search(f"all tensors: {said}", text)
    assert "progress" not in text


def test_a_users_agent_is_not_called_again_and_its_reading_is_found():
    calls, model = [], network()

    def agent(seen):
        calls.append(1)
        return {"lr-head": 0.4 * seen["progress"]}

    optimizer = LHOpt(model, 40, policy=agent, actions=["lr-head"], observers=["loss-trend", "progress"], decisions=12)
    text = train(model, optimizer, 40)
    assert re.search(r"2\.weight: raised .*\(progress was high\)\.\n\n", text)
    assert len(calls) == 12


def test_skipped_steps_and_idle_tensors_are_named():
    model = network()
    model.register_parameter("un\nused", nn.Parameter(torch.ones(2)))
    text = train(model, LHOpt(model, 20, policy=None), 12, poisoned=(3, 9))
    assert "2 steps were skipped.\n  The gradient was not finite at step 3, 9, in the modules 0, 2." in text
    assert "No gradient has reached un used." in text
    assert "There is no policy" in text


def test_an_overflow_is_told_from_a_fault():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer = LHOpt(model, 20)
    scaler.scale(model(torch.ones(4, 8)).sum()).backward()
    scaler.step(optimizer)
    assert "Float16 overflowed at step 1" in optimizer.explain()


@pytest.mark.parametrize("validated", [True, False])
def test_overfitting(validated):
    model, x, y = network(), torch.randn(300, 8), torch.randn(300, 1)
    options = {"validate": lambda: (model(x[32:]) - y[32:]).square().mean(), "validation_share": 1} if validated else {}
    optimizer = LHOpt(model, 80, **options)
    text = train(model, optimizer, 80, lambda _: y[:32], x[:32]) if validated else ""
    if validated:
        best = min(optimizer.history, key=lambda entry: entry["validation"])
        assert f"Overfitting: the validation loss was lowest, {best['validation']:.3g}, at step {best['step']}" in text
    else:
        for _ in range(20):
            for rows in torch.randperm(64).view(4, 16):
                text = train(model, optimizer, 1, lambda _, rows=rows: y[rows], x[rows])
        passes, weights = map(int, re.search(r"may overfit.* about (\d+) times, with (\d+) weights", text).groups())
        assert (passes, weights) == pytest.approx((20, 321 / 64), rel=0.3)


@pytest.mark.parametrize(("signal", "said"), [(0, "began near"), (5, "with no clear gain since step")])
def test_a_stall(signal, said):
    model = network()
    assert re.search(f"Stall: .*{said}", train(model, LHOpt(model, 200), 200, lambda x: signal + torch.randn(32, 1)))


def test_a_few_reports_show_overfitting_also_after_the_model_went_back():
    model = network()
    optimizer = LHOpt(model, 30, policy=None)
    for loss in (2.0, 6.0, 7.0):
        train(model, optimizer, 10)
        optimizer.report(loss)
    (resumed := LHOpt(model, 30, policy=None)).load_state_dict(optimizer.state_dict())
    assert re.search("Overfitting: .* 2, at step 10, and rose to 7.*went back to the weights", resumed.explain())
    assert optimizer.plot().axes[0].lines[1].get_ydata()[-1] == 6
    optimizer.report(math.nan)
    assert "validation loss is not finite" in optimizer.explain()


def test_a_setback_is_no_stall_and_a_frozen_layer_has_no_rate():
    model = network()
    optimizer = LHOpt(model, 100)
    train(model, optimizer, 85)
    model[0].requires_grad_(False)
    text = train(model, optimizer, 15, lambda x: 30 * x[:, :1])
    assert 80 <= int(re.search(r"Setback: .* at step (\d+)", text)[1]) <= 85
    assert "Stall" not in text and "Frozen on the way: 0.weight, 0.bias." in text and "\n  0  " not in text


def test_noise_about_a_falling_or_a_level_loss_is_seldom_a_sign():
    rng, steps = np.random.default_rng(0), np.arange(10, 310, 10)

    def history(curve):
        return [{"step": s, "loss": loss} for s, loss in zip(steps, curve + rng.normal(0, 0.03, 30), strict=True)]

    def overfits(entries):
        losses = Losses()
        for entry in entries:
            losses.add(entry["loss"], entry["step"], False)
        return bool(signs.overfitting(losses, []))

    assert sum(overfits(history(1 + 5 / steps)) for _ in range(200)) < 20
    for sign in (signs.stall, signs.setback):
        assert not any(sign(history(3 - steps / 200), False) for _ in range(100))
        assert not sign(history(steps / 200), True)
    assert not any(signs.setback(history(1 + 0 * steps), False) for _ in range(200))


def test_a_deep_model_takes_few_lines():
    model = nn.ModuleDict({"blocks": nn.Sequential(*(nn.Linear(8, 8) for _ in range(30))), "head": nn.Linear(8, 1)})
    text = train(lambda x: model["head"](model["blocks"](x)), LHOpt(model, 10, rule="adamw"), 3)
    assert re.search(r"Rates.*\n  blocks .*\n  head .*\n\n", text)
