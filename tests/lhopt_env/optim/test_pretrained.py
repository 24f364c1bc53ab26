import copy

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.optim.heuristics.pretrained import boost_moves
from lhopt_env.policy.constants import HeuristicSettings


def pretrained(seed=0):
    """A structured body and a new head."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 8))
    model[0].weight.data += 0.03 * torch.randn(64, 4) @ torch.randn(4, 32)
    return model


def unsteered(model, steps=200):
    return LHOpt(model, steps, policy=None, rule="adamw", shape="constant", weight_decay=0)


def push(optimizer, parameters, signs):
    """Steps on gradients of all ones times each sign. Returns how far the last step moved each parameter."""
    for sign in signs:
        before = [parameter.detach().clone() for parameter in parameters]
        optimizer.zero_grad()
        for parameter in parameters:
            parameter.grad = torch.full_like(parameter, sign)
        optimizer.step()
    return np.array([(p - b).abs().mean().item() for p, b in zip(parameters, before, strict=True)])


@pytest.mark.parametrize(
    ("cosine", "repeated", "schedule", "steps", "move"),
    [
        (0.0, False, 1.0, 10, 0.0),
        (0.043, False, 1.0, 10, 0.3),
        (0.043, True, 1.0, 10, 0.0),
        (0.0, True, 1.0, 10, -0.24),
        (-0.04, False, 0.5, 10, -0.12),
        (0.9, False, 1.0, 1, 0.2),
        (0.9, False, 0.8, 10, 0.55 + np.log(0.8)),
        (0.9, False, 0.5, 10, 0.0),
    ],
)
def test_a_move_follows_the_cosine_outside_its_band(cosine, repeated, schedule, steps, move):
    assert boost_moves(
        *(np.array([x]) for x in (cosine, repeated, schedule, steps)), HeuristicSettings()
    ) == pytest.approx([move])


def test_steady_gradients_boost_the_trained_matrix_to_the_limit_and_opposed_ones_bring_it_back():
    model = pretrained()
    optimizer, weights = unsteered(model), [model[0].weight, model[2].weight]
    start = optimizer.hyperparameters["lr"]
    first = push(optimizer, weights, [1.0])
    assert push(optimizer, weights, [1.0] * 60) / first == pytest.approx([32, 1], rel=0.01)
    assert optimizer.hyperparameters["lr"] == pytest.approx(32 * start)
    push(optimizer, weights, [-1.0, 1.0] * 69)
    assert optimizer.hyperparameters["lr"] < 4 * start


def test_a_boost_that_the_head_earned_alone_does_not_reach_a_body_that_is_unfrozen_later():
    model = pretrained()
    optimizer = unsteered(model)
    ceiling = optimizer.hyperparameters["lr"]
    first = push(optimizer, [model[2].weight], [1.0])
    assert push(optimizer, [model[2].weight], [1.0] * 60) / first == pytest.approx([32], rel=0.01)
    assert push(optimizer, [model[0].weight, model[2].weight], [1.0])[0] == pytest.approx(ceiling, rel=0.01)


def test_a_model_that_starts_from_scratch_is_never_boosted():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 8))
    optimizer, weights = unsteered(model), [layer.weight for layer in model]
    first = push(optimizer, weights, [1.0])
    assert push(optimizer, weights, [1.0] * 60) == pytest.approx(first, rel=0.01)


def test_a_boosted_run_resumes_bit_for_bit():
    model = pretrained()
    optimizer = unsteered(model)
    push(optimizer, list(model.parameters()), [1.0] * 15)
    twin = copy.deepcopy(model)
    resumed = unsteered(twin)
    resumed.load_state_dict(optimizer.state_dict())
    for each, its in ((model, optimizer), (twin, resumed)):
        push(its, list(each.parameters()), [1.0] * 15)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_small_new_head_is_seldom_taken_for_a_trained_one():
    assert sum(unsteered(pretrained(seed))._core.states["pretrained"].trained[0, 2] for seed in range(200)) <= 2


def test_the_default_adapts_a_pretrained_model_to_a_distant_job_as_well_as_tuned_adamw():
    teacher = torch.randn(32, 8, generator=torch.Generator().manual_seed(1)) / 3

    def loss(model, examples):
        x = torch.randn(examples, 32)
        return (model(x) - (x @ teacher).sin()).square().mean()

    def final_loss(lr=None):
        model = pretrained()
        optimizer = torch.optim.AdamW(model.parameters()) if lr else LHOpt(model, 200)
        for step in range(200):
            if lr:
                optimizer.param_groups[0]["lr"] = lr * (1 - step / 200)
            optimizer.zero_grad()
            loss(model, 64).backward()
            optimizer.step()
        return loss(model, 2000).item()

    assert final_loss() < 1.02 * min(final_loss(lr) for lr in (0.01, 0.03, 0.1))
