"""Runs with no budget, with one that changes, and with one that is far too large."""

import copy
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.optim.average import POWER
from lhopt_env.optim.control.clock import LONGEST_WINDOW, MOST_STEPS, Windows
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.tasks.job import Job

PLAIN = {"policy": None, "lr": 0.01}


def begin(steps=None, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)).to(dtype)
    return model, LHOpt(model, steps, **settings)


def train(model, optimizer, steps):
    """Returns the rate that each step was announced with."""
    rates = []
    for step in steps:
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)).to(model[0].weight.dtype)
        (model(x) - x[:, :2].sin()).square().mean().backward()
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        optimizer.zero_grad()
    return np.array(rates)


def everything(model):
    return torch.cat([tensor.flatten().double() for tensor in model.state_dict().values()])


def resumed(model, optimizer, steps, **settings):
    other, second = begin(steps, **settings)
    other.load_state_dict(model.state_dict())
    second.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return other, second


def test_a_run_that_is_told_its_end_cools_down_from_where_it_is():
    model, optimizer = begin(**PLAIN)
    assert train(model, optimizer, range(40))[10:] == pytest.approx(0.01)
    assert optimizer.total_steps is None
    optimizer.total_steps = 49
    assert train(model, optimizer, range(9)) == pytest.approx(np.arange(9, 0, -1) / 1000)
    assert optimizer.finished


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("larger", [200, None])
def test_a_finished_run_warms_up_again_whether_it_is_told_or_loaded(larger):
    model, optimizer = begin(30, **PLAIN)
    last, decisions = train(model, optimizer, range(30))[-1], len(optimizer.history)
    with nullcontext() if larger else pytest.warns(UserWarning, match="goes on open-ended"):
        other, second = resumed(model, optimizer, larger, **PLAIN)
    optimizer.total_steps = larger
    rates = train(model, optimizer, range(30, 45))
    assert last < rates[0] < rates[1] < rates.max() > 0.0099
    assert len(optimizer.history) > decisions
    assert train(other, second, range(30, 45)).tolist() == rates.tolist()
    assert torch.equal(everything(other), everything(model))


@pytest.mark.parametrize(("first", "later"), [(None, None), (None, 40), (30, 50), (50, 30), (30, None)])
def test_a_run_resumes_bit_for_bit_under_the_constructor_that_began_it(first, later):
    model, optimizer = begin(first, average=True, update_cost=0.25)
    train(model, optimizer, range(9))
    optimizer.total_steps = later
    train(model, optimizer, range(9, 12))
    other, second = resumed(model, optimizer, first, average=True)
    assert second.total_steps == later
    for pair in ((model, optimizer), (other, second)):
        train(*pair, range(12, 20))
    with optimizer.averaged(), second.averaged():
        assert torch.equal(everything(other), everything(model))
    assert torch.equal(everything(other), everything(model))


@pytest.mark.parametrize("inside", [False, True])
def test_a_run_that_is_ended_without_a_cool_down_keeps_its_weights_and_its_average(inside):
    model, optimizer = begin(**PLAIN)
    train(model, optimizer, range(9))
    last = everything(model)
    with optimizer.averaged():
        average = everything(model)
        optimizer.total_steps = 9 if inside else None
    optimizer.total_steps = 9
    assert torch.equal(everything(model), last)
    assert not torch.equal(last, average)
    with optimizer.averaged():
        assert torch.equal(everything(model), average)


def test_an_optimiser_without_a_budget_takes_that_of_an_unfinished_state():
    model, optimizer = begin(30, **PLAIN)
    train(model, optimizer, range(20))
    other, second = resumed(model, optimizer, None, **PLAIN)
    assert train(other, second, range(20, 30)).tolist() == train(model, optimizer, range(20, 30)).tolist()
    assert second.finished


def test_an_end_that_has_passed_is_refused():
    model, optimizer = begin(**PLAIN)
    train(model, optimizer, range(9))
    for steps, message in ((8, "cannot be 8 after 9"), (20.5, "whole number"), (10**12, "over the limit")):
        with pytest.raises(ValueError, match=message):
            optimizer.total_steps = steps
    with pytest.raises(ValueError, match="at step 9, but this LHOpt has only 5"):
        resumed(model, optimizer, 5, **PLAIN)
    assert optimizer.total_steps is None
    optimizer.total_steps = 9
    assert optimizer.finished


def test_a_huge_budget_starts_as_one_of_4000_unless_the_warm_up_is_given():
    # The default decay follows the true budget.
    same = PLAIN | {"weight_decay": 0.01}
    pairs = begin(4000, **same), begin(10**6, **same), begin(10**6, warmup=0.01, **same)
    usual, huge, slow = (train(*pair, range(40)) for pair in pairs)
    assert huge.tolist() == usual.tolist()
    assert pairs[0][1].history[-1]["observation"] == pairs[1][1].history[-1]["observation"]
    assert slow[-1] == pytest.approx(0.01 * 40 / 10**4)


@pytest.mark.parametrize("cost", [0, 2.5])
@pytest.mark.parametrize("pace", [None, 300, 4000])
def test_windows_cover_the_budget_and_any_position_finds_its_own(pace, cost):
    rng = np.random.default_rng(0)
    for budget in (4001, *np.exp(rng.uniform(8.5, 14, 10)).astype(int)):
        windows = Windows(budget, OptimSettings(clock="quadratic", update_cost=cost), pace)
        ends = windows.ends
        assert ends[-1] == budget
        assert 1 + cost <= np.diff(ends).min() <= np.diff(ends).max() <= LONGEST_WINDOW * np.ceil(1 + cost)
        positions = np.concatenate([[0], ends[:-1], ends - 1, ends - 0.25, rng.integers(budget, size=50)])
        np.testing.assert_array_equal(windows.around(positions), ends.searchsorted(positions, "right"))
    assert Windows(MOST_STEPS, OptimSettings(clock="quadratic"), 4000).around(np.array([1200])) >= 15


@pytest.mark.parametrize("cost", [0, 2.5])
def test_geometric_windows_grow_by_a_quarter_up_to_a_twentieth_of_the_budget(cost):
    rng, shortest = np.random.default_rng(0), 2 * np.ceil(1 + cost)
    for budget in (16, 41, *np.exp(rng.uniform(4, 20, 20)).astype(int)):
        windows = Windows(budget, OptimSettings(update_cost=cost))
        ends = windows.ends
        expected = np.maximum(shortest, np.minimum(ends[:-2] / 4, budget / 20))
        np.testing.assert_allclose(np.diff(ends)[:-1], expected, atol=0.5)
        assert (ends[0], ends[-1]) == (shortest, budget)
        positions = np.concatenate([[0], ends[:-1], ends - 1])
        np.testing.assert_array_equal(windows.around(positions), ends.searchsorted(positions, "right"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_average_is_polynomial_and_leaves_no_trace(dtype):
    (model, optimizer), (twin, untouched), seen = begin(dtype=dtype), begin(dtype=dtype), []
    for step in range(20):
        train(model, optimizer, [step])
        seen.append(everything(model))
        with pytest.raises(KeyError), optimizer.averaged(), optimizer.averaged():
            average = everything(model)
            model(torch.ones(3, 4, dtype=dtype))
            raise KeyError
        assert torch.equal(everything(model), seen[-1])
    shares = torch.diff(torch.arange(21.0).double().div(20) ** (POWER + 1))
    expected = shares @ torch.stack(seen)
    # So early in a run, batch norm keeps its latest statistics.
    buffers = torch.cat(
        [torch.full((t.numel(),), not t.requires_grad) for t in model.state_dict(keep_vars=True).values()]
    )
    expected = torch.where(buffers, seen[-1], expected)
    torch.testing.assert_close(average, expected, atol=2 * torch.finfo(dtype).eps + 1e-6, rtol=0)
    assert not torch.equal(average, seen[-1])
    train(twin, untouched, range(20))
    assert torch.equal(everything(twin), everything(model))


def test_batch_norms_statistics_are_those_of_the_batches_that_the_average_covers():
    model = nn.BatchNorm1d(1)
    optimizer = LHOpt(model, **PLAIN)
    # A mean that rises steadily, as it does when weights grow.
    for step in range(1, 201):
        model(torch.tensor([[step - 1.0], [step + 1.0]])).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    with optimizer.averaged():
        assert model.running_mean.item() == pytest.approx(200 * (POWER + 1) / (POWER + 2), abs=2.5)
    assert model.running_mean.item() == pytest.approx(191, abs=0.1)


def test_what_cannot_be_done_inside_the_average():
    model, optimizer = begin(**PLAIN)
    train(model, optimizer, range(3))
    state = optimizer.state_dict()
    with optimizer.averaged():
        for call in (optimizer.step, lambda: optimizer.load_state_dict(state)):
            with pytest.raises(RuntimeError, match="inside averaged"):
                call()


def test_only_runs_that_use_the_average_keep_one():
    def kept(optimizer):
        return [parameter for parameter, state in optimizer.state.items() if "average" in state]

    (model, optimizer), (other, without) = begin(12, **PLAIN), begin(average=False, **PLAIN)
    model[0].requires_grad_(False)
    train(model, optimizer, range(3))
    train(other, without, range(3))
    assert not kept(optimizer) + kept(without)
    with pytest.raises(ValueError, match="average=False"), without.averaged():
        pass
    with pytest.warns(UserWarning, match="begins only now"), optimizer.averaged():
        pass
    train(model, optimizer, range(9))
    assert len(kept(optimizer)) == 4
    cooled = everything(model)
    with optimizer.averaged():
        assert torch.equal(everything(model), cooled)


# A stack takes Shampoo's roots by another algorithm than a single run.
@pytest.mark.parametrize(("rule", "tolerance"), [("shampoo", 1e-3), ("adamw", 1e-4)])
def test_the_open_ended_environment_and_population_follow_the_open_ended_loop(make_task, make_policy, rule, tolerance):
    def network():
        return nn.Sequential(nn.Linear(6, 12, bias=False), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 2))

    task, policy = make_task(model=network, steps=30, fault_rate=0.1), make_policy(rule=rule, actions=["lr"])
    job = Job(task, 5)
    optimizer = LHOpt(job.model, policy=policy)
    for _ in range(task.steps):
        loss = job.loss(job.next_batch())
        loss.backward()
        optimizer.step(loss=loss)
        optimizer.zero_grad()
    settings = {"task": task, "open_ended": True}
    env = policy.make_env(**settings)
    envs = gym.make_vec("LHOpt-v2", 2, compile=False, **settings | dict(policy.settings))
    observation, stacked, done = env.reset(seed=5)[0], envs.reset(seed=4)[0], False
    for entry in (entry for entry in optimizer.history if entry["step"] < task.steps):
        np.testing.assert_allclose(observation, list(entry["observation"].values()), atol=2e-3)
        observation, _, done, _, info = env.step(policy.predict(observation)[0])
        stacked, *_, infos = envs.step(policy.predict(stacked)[0])
    assert done
    last = job.validate()
    with optimizer.averaged():
        assert info["validation_loss"] == pytest.approx(job.validate(), rel=1e-4)
        assert last != pytest.approx(job.validate(), rel=1e-3)
        assert infos["validation_loss"][1] == pytest.approx(job.validate(), rel=tolerance)
