import copy

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from lhopt_env import LHOpt
from lhopt_env.optim.heuristics.pretrained import multiplier_moves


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
    assert multiplier_moves(*(np.array([x]) for x in (cosine, repeated, schedule, steps))) == pytest.approx([move])


def test_steady_gradients_raise_the_trained_matrix_to_the_limit_and_opposed_ones_bring_it_back():
    model = pretrained()
    optimizer, weights = unsteered(model), [model[0].weight, model[2].weight]
    start = optimizer.hyperparameters["lr"]
    first = push(optimizer, weights, [1.0])
    assert push(optimizer, weights, [1.0] * 60) / first == pytest.approx([32, 1], rel=0.01)
    assert optimizer.hyperparameters["lr"] == pytest.approx(32 * start)
    push(optimizer, weights, [-1.0, 1.0] * 69)
    assert optimizer.hyperparameters["lr"] < 4 * start


def test_a_raise_that_the_head_earned_alone_does_not_reach_a_body_that_is_unfrozen_later():
    model = pretrained()
    optimizer = unsteered(model)
    ceiling = optimizer.hyperparameters["lr"]
    first = push(optimizer, [model[2].weight], [1.0])
    assert push(optimizer, [model[2].weight], [1.0] * 60) / first == pytest.approx([32], rel=0.01)
    assert push(optimizer, [model[0].weight, model[2].weight], [1.0])[0] == pytest.approx(ceiling, rel=0.01)


def test_a_model_that_starts_from_scratch_is_never_raised():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 8))
    optimizer, weights = unsteered(model), [layer.weight for layer in model]
    first = push(optimizer, weights, [1.0])
    assert push(optimizer, weights, [1.0] * 60) == pytest.approx(first, rel=0.01)


def test_a_raised_run_resumes_bit_for_bit():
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


def wide(trained):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(130, 130), nn.Tanh(), nn.Linear(130, 64), nn.Tanh(), nn.Linear(64, 2))
    for layer in (model[0], model[2]):
        layer.weight.data += trained * 0.05 * torch.outer(*map(torch.randn, layer.weight.shape))
    return model, LHOpt(model, 30)


def fit(model, optimizer, steps):
    for step in steps:
        model(torch.randn(8, 130, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize(("trained", "large"), [(False, True), (True, False), (True, True)])
def test_only_a_large_and_wide_pretrained_model_takes_adam(trained, large, monkeypatch):
    monkeypatch.setattr("lhopt_env.optim.heuristics.pretrained.LARGE_MODEL", 10**4 if large else 10**5)
    model, optimizer = wide(trained)
    fit(model, optimizer, range(2))
    assert ["variance" in optimizer.state[layer.weight] for layer in model[::2]] == [trained and large] * 3


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_such_a_run_resumes_through_a_distributed_checkpoint_in_a_model_that_was_built_anew(tmp_path, monkeypatch):
    monkeypatch.setattr("lhopt_env.optim.heuristics.pretrained.LARGE_MODEL", 0)
    (model, optimizer), (other, resumed) = wide(True), wide(False)
    fit(model, optimizer, range(7))
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    dcp.load(state := dict(zip("mo", get_state_dict(other, resumed), strict=True)), checkpoint_id=tmp_path)
    set_state_dict(other, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert torch.equal(fit(other, resumed, range(7, 15)), fit(model, optimizer, range(7, 15)))
