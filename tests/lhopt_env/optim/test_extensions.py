"""A user's own rule and action, and observations and actions for each tensor."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import Hyperparameter, LHOpt

PLAIN = {"shape": "constant", "clipping": "none"}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))


def train(model, optimizer, steps, after=lambda step: None):
    for step in steps:
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(x) - x[:, :2]).square().mean().backward()
        optimizer.step()
        after(step)
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize(
    "rule",
    [
        torch.optim.RMSprop,
        torch.optim.Adagrad,
        torch.optim.NAdam,
        partial(torch.optim.SGD, lr=0.05, momentum=0.8, weight_decay=0.1),
        lambda params: torch.optim.AdamW(params, 0.01, (0.8, 0.9)),
    ],
)
def test_a_torch_optimiser_as_the_rule_follows_its_twin_through_moves_and_a_checkpoint(rule):
    def steer(model):
        return LHOpt(model, 66, rule=rule, policy=lambda observation: {"lr": -0.1}, **PLAIN)

    twin = rule((theirs := network()).parameters())

    def lower(step):
        twin.param_groups[0]["lr"] *= np.exp(-0.1 * (step % 2))

    first = steer(model := network())
    train(model, first, range(7))
    second = steer(other := copy.deepcopy(model))
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(train(other, second, range(7, 14)), train(theirs, twin, range(14), lower))


def test_the_agent_moves_a_torch_rules_momentum_and_sees_the_step_that_it_took(monkeypatch):
    monkeypatch.setattr("lhopt_env.optim.statistics.MEMORY", 0)
    settings = {"scopes": ["all"], **PLAIN}
    model, weights = network(), []
    optimizer = LHOpt(model, 66, rule=torch.optim.RMSprop, policy=lambda seen: {"momentum": -0.2}, **settings)
    train(model, optimizer, range(6), lambda _: weights.append(nn.utils.parameters_to_vector(model.parameters()).data))
    assert optimizer._core.updater.optimizer.param_groups[0]["momentum"] == pytest.approx(1 - np.exp(-0.4))
    size = ((weights[4] - weights[3]).norm() / weights[4].norm()).log().item()
    assert optimizer.history[-1]["observation"]["log-update-size/all"] == pytest.approx(size, abs=1e-3)


def test_an_own_action_sets_its_value_within_its_range_and_again_on_resuming():
    smoothing = Hyperparameter("smoothing", high=0.2, start=0.1, apply=lambda model, v: setattr(model, "smoothing", v))
    settings = {"actions": ["lr", smoothing], "policy": lambda seen: {"smoothing": np.log(4 / 3)}}
    model, values = network(), []
    optimizer = LHOpt(model, 66, **settings)
    train(model, optimizer, range(7), lambda _: values.append(model.smoothing))
    assert values[::2] == pytest.approx([0.1, 0.1 * 4 / 3, 0.1 * 16 / 9, 0.2])
    LHOpt(other := network(), 66, **settings).load_state_dict(optimizer.state_dict())
    assert other.smoothing == optimizer.hyperparameters["smoothing"] == pytest.approx(0.2)


def test_each_tensor_has_its_own_observations_and_moves():
    class Third:
        settings = {"actions": ["lr"], "observers": ["log-update-size"], "scopes": ["2.weight"], "tensors": 7}  # noqa: RUF012
        settings |= {"tensor_observers": ["log-update-size", "role-share", "hyperparameters"], "tensor_actions": ["lr"]}

        def act(self, observation):
            return 0.3 * (np.arange(8) == 3)

    optimizer = LHOpt(model := network(), 66, policy=Third(), lr=0.01)
    train(model, optimizer, range(4))
    seen = optimizer.history[-1]["observation"]
    assert seen["tensor-2/log-update-size"] == seen["log-update-size/2.weight"] != 0
    assert [seen[f"tensor-{row}/present"] for row in range(7)] == [1] * 6 + [0]
    assert (seen["tensor-4/role-share/head"], seen["tensor-2/hyperparameters/lr"]) == pytest.approx((1, 0.3))
    rates = [optimizer.hyperparameters[f"lr-tensor-{row}"] for row in range(6)]
    assert rates == pytest.approx(0.01 * np.exp(0.6 * (np.arange(6) == 2)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rule": torch.optim.LBFGS}, "evaluates the loss by itself"),
        ({"rule": lambda params: 3}, "must make a torch optimiser"),
        ({"rule": torch.optim.SGD(network().parameters())}, "pass the class SGD"),
        ({"actions": [Hyperparameter("noise")]}, "apply="),
        ({"tensor_observers": ["progress"]}, "no value for each tensor"),
        ({"tensor_actions": ["lr"], "tensors": 2}, "6 trainable tensors"),
    ],
)
def test_bad_extensions(settings, message):
    with pytest.raises(ValueError, match=message):
        LHOpt(network(), 10, policy=None, **settings)


def test_the_agent_moves_each_tensors_rate_under_a_torch_rule():
    model, rows = network(), {"tensor_actions": ["lr"], "tensor_observers": ["log-update-rms"]}
    optimizer = LHOpt(model, 66, rule=torch.optim.RMSprop, policy=lambda seen: {"lr-tensor-0": -0.3}, **rows)
    train(model, optimizer, range(6))
    rates = [optimizer.hyperparameters[f"lr-tensor-{row}"] for row in (0, 1)]
    assert rates == pytest.approx([0.01 * np.exp(-0.3 * len(optimizer.history)), 0.01])
