"""A rate for each tensor: its rows, its reach and its cost."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lhopt_env import Agent, LHOpt
from lhopt_env.agents.recipe import Recipe
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.policy.settings import PolicySettings


class ByRow(Agent):
    """Moves each row's rate by its own factor."""

    def __init__(self, move, **settings):
        self.move = move
        self.settings = dict(PolicySettings(observers=["progress"], tensor_observers=[], actions=["lr"], **settings))

    def act(self, observation):
        return [0.0, *map(self.move, range(len(observation) - 1))]


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(16, 4, generator=torch.Generator().manual_seed(step))
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def network(depth=1):
    torch.manual_seed(0)
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(4, 4), nn.Tanh())), nn.Linear(4, 1))


def rates(optimizer):
    return np.array([value for name, value in optimizer.hyperparameters.items() if name.startswith("lr-tensor")])


def test_one_tensor_moves_its_rate_a_thousandfold_in_five_decisions_and_the_others_keep_theirs():
    model = network()
    optimizer = LHOpt(model, 1000, policy=ByRow(lambda row: 9.0 * (row == 1)), lr=1e-7)
    train(model, optimizer, range(10))
    assert rates(optimizer) / 1e-7 == pytest.approx([1, 4**5, 1, 1])
    assert optimizer.hyperparameters["lr"] == pytest.approx(1e-7 * 4 ** (5 / 4))


@pytest.mark.parametrize("how", ["thawed", "added"])
def test_a_later_tensor_takes_the_next_row_and_the_run_resumes(how):
    def begin(model, late):
        model[0].requires_grad_(late or how == "added")
        policy = ByRow(lambda row: 0.01 * (row + 1))
        optimizer = LHOpt(model if how == "thawed" else model[2].parameters(), 200, policy=policy, lr=1e-3)
        if late and how == "added":
            optimizer.add_param_group({"params": model[0].parameters()})
        return optimizer

    optimizer = begin(model := network(), late=False)
    train(model, optimizer, range(10))
    assert len(rates(optimizer)) == 2
    model.zero_grad()
    model[0].requires_grad_(True) if how == "thawed" else optimizer.add_param_group({"params": model[0].parameters()})
    train(model, optimizer, range(10, 30))
    assert len(rates(optimizer)) == 4
    assert rates(optimizer)[3] > rates(optimizer)[2]
    resumed = begin(twin := copy.deepcopy(model), late=True)
    resumed.load_state_dict(optimizer.state_dict())
    assert torch.equal(train(twin, resumed, range(30, 60)), train(model, optimizer, range(30, 60)))


def test_a_frozen_tensor_takes_no_move_of_its_own():
    model = network()
    optimizer = LHOpt(model, 1000, policy=ByRow(lambda row: 1.0 * (row == 0)), lr=1e-7)
    train(model, optimizer, range(4))
    model[0].weight.requires_grad_(False)
    train(model, optimizer, range(4, 20))
    assert optimizer.history[-1]["observation"]["tensor-0/present"] == 0
    assert rates(optimizer)[0] == pytest.approx(1e-7 * np.e**2)


class Counted(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("rule", ["adamw", "shampoo"])
def test_rates_of_their_own_take_no_more_operations_in_a_deeper_model(rule):
    counts = []
    for depth in (6, 60):
        model, counted = network(depth), Counted()
        optimizer = LHOpt(model, 2000, policy=ByRow(lambda row: row / 500, rule=rule), weight_decay=0.01)
        train(model, optimizer, range(12))
        model(torch.ones(3, 4)).sum().backward()
        with counted:
            optimizer.step()
        assert len(set(rates(optimizer))) == 2 * depth + 2
        counts.append(counted.count)
    assert counts[0] == counts[1]


def test_a_bucket_and_the_fused_kernel_take_the_same_steps(monkeypatch):
    found = []
    monkeypatch.setattr("lhopt_env.optim.grouping.SMALL_MODEL", 0)
    monkeypatch.setattr("lhopt_env.optim.buckets.CACHED_WEIGHTS", 7)
    for large in (1, 10**6):
        monkeypatch.setattr("lhopt_env.optim.grouping.LARGE_TENSOR", large)
        model = network(5)
        found.append(train(model, LHOpt(model, 99, policy=ByRow(lambda row: row / 50, rule="adamw")), range(15)))
    torch.testing.assert_close(*found)


def test_the_trackers_of_net_moves_follow_their_formulas():
    names = ["cosine-consecutive-moves", "cosine-move-weights", "log-rate-over-weights", "log-rate-over-shape"]
    model, seen = network().double(), []
    optimizer = LHOpt(model, 100, policy=None, tensor_observers=names)
    while len(optimizer.history) < 9:
        model(torch.randn(8, 4, dtype=torch.float64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if len(optimizer.history) > len(seen):
            seen.append(model[0].weight.detach().numpy().ravel().copy())
    a, b, w = seen[-3:]
    rate, cosine = rates(optimizer)[0], lambda x, y: x @ y / np.linalg.norm(x) / np.linalg.norm(y)
    expected = [cosine(w - b, b - a), cosine(w - b, w + b), np.log(rate / np.mean(w**2) ** 0.5), np.log(rate * 2)]
    assert [optimizer.history[-1]["observation"][f"tensor-0/{name}"] for name in names] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("steady", [False, True])
def test_straightness_is_zero_for_noise_and_that_of_a_line_for_a_steady_gradient(steady):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(4000))
    optimizer = LHOpt([weight], policy=None, rule="sgd", lr=0.01)
    while optimizer.steps < 400 or optimizer.history[-1]["step"] < optimizer.steps:
        weight.grad = torch.ones(4000) if steady else torch.randn(4000)
        optimizer.step()
    steps = np.arange(optimizer.history[-1]["step"] - optimizer.history[-2]["step"])
    line = np.log(len(steps) ** 2 / (0.9 ** np.abs(steps[:, None] - steps)).sum()) / 2
    assert optimizer.history[-1]["observation"]["tensor-0/log-straightness"] == pytest.approx(line * steady, abs=0.05)


def test_the_optimiser_no_policy_training_and_the_latest_id_have_the_same_defaults():
    defaults = dict(OptimSettings())
    others = (LHOpt(network(), 9), LHOpt(network(), 9, policy=None), gym.make("LHOpt-v2").unwrapped)
    for settings in (*(each.settings for each in others), Recipe()):
        assert {key for key, value in settings if defaults.get(key, value) != value} <= {"tensors"}
