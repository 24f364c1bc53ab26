"""The default weight decay, when an agent moves it."""

import copy

import pytest
import torch
from torch import nn

from lhopt_env import LHOpt


def moving_the_decay(move, params, steps, **settings):
    spaces = {"actions": ["weight-decay"], "relative_to": "tensor", "relative_decay": 0.1, "shape": "constant"}
    return LHOpt(params, steps, policy=lambda seen: [move], lr=0.01, **spaces | settings)


def push(optimizer, weight, direction, steps):
    """Gradients along the weights: they make them grow for a `direction` of 1, and shrink for -1."""
    for _ in range(steps):
        weight.grad = -direction * weight.detach().sign()
        optimizer.step()
    return optimizer.param_groups[0]["weight_decay"] * (weight.square().mean().sqrt().item() + 0.01)


@pytest.mark.parametrize(("move", "direction", "factor"), [(0.4, 1, 10), (0.4, -1, 1), (-0.4, 1, 0.1), (-0.4, -1, 0.1)])
def test_a_raise_counts_only_while_a_matrix_grows_and_a_cut_always(move, direction, factor):
    weight = nn.Parameter(torch.full((4, 4), 20.0))
    pull = push(moving_the_decay(move, [weight], 400), weight, direction, 100)
    assert pull == pytest.approx(factor * 0.1 / 400**0.5, rel=0.05)


def test_a_matrix_that_has_shrunk_is_spared_until_it_is_as_large_again_also_after_resuming():
    weight = nn.Parameter(torch.full((4, 4), 20.0))
    optimizer = moving_the_decay(0.4, [weight], 2500)
    push(optimizer, weight, -1, 300)
    resumed = moving_the_decay(0.4, [weight], 2500)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    # The decay follows the size at the last decision, and these windows are long.
    assert push(resumed, weight, 1, 200) == pytest.approx(0.002, rel=0.1)
    assert push(resumed, weight, 1, 500) == pytest.approx(0.02, rel=0.1)


def test_the_decay_that_is_reported_is_the_one_in_force():
    for settings in ({}, {"weight_decay": 0.01}, {"weight_decay": 0.01, "relative_to": "model"}):
        weight = nn.Parameter(torch.full((4, 4), 2.0))
        optimizer = moving_the_decay(0.4, [weight], 400, **settings)
        push(optimizer, weight, -1, 50)
        in_force = settings.get("weight_decay", optimizer.param_groups[0]["weight_decay"])
        assert optimizer.hyperparameters["weight-decay"] == pytest.approx(in_force)


def test_many_passes_under_an_absolute_loss_do_not_erase_what_was_learned():
    """Such a loss has noisy gradients to the end, so a strong decay finds little to resist it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    x = torch.randn(4000, 10)
    clean = (x[:, :1] * x[:, 1:2]).sin() + x[:, 2:3].abs() + x[:, 3:4] / 2
    y, optimizer, errors = clean + 0.3 * torch.randn(4000, 1), LHOpt(model), []
    for steps in (400, 1600):
        for rows in torch.randint(2000, (steps, 64)):
            (model.train()(x[rows]) - y[rows]).abs().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        with optimizer.averaged():
            errors.append((model.eval()(x[2000:]) - clean[2000:]).abs().mean().item())
    assert errors[1] < 1.05 * errors[0]
