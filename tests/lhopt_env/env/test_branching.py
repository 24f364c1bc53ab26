"""Snapshots, and copying one member onto another."""

import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence
from torch import nn
from torch.utils.data import DataLoader

from lhopt_env import Family, Hyperparameter

same = partial(data_equivalence, exact=True)
LISTED = [(x, x[:, :2].cos()) for x in torch.arange(168.0).square().sin().view(7, 4, 6)]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 28

    def __getitem__(self, index):
        x = torch.randn(6) + random.random() + index / 28
        return x, x[:2].sin()


class Awkward(nn.Module):
    """Has all that a plain deep copy gets wrong."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh())
        self.cell, self.head, self.calls, seen = nn.GRU(8, 8), nn.Linear(8, 2), 0, [0]
        self.head.weight.register_hook(lambda gradient: gradient * (torch.arange(8) % 2))
        self.body.register_forward_hook(lambda module, x, y: seen.append(1) or y + len(seen) / 100)
        self.finish = [lambda hidden: self.head(hidden)]

    def forward(self, x):
        self.calls += 1
        self.kept = {"hidden": self.cell(self.body(x))[0]}
        return self.finish[0](self.kept["hidden"]) * (1 + self.calls / 100)


class Slowing(torch.optim.RMSprop):
    calls = 0

    def step(self):
        self.calls += 1
        self.param_groups[0]["lr"] /= self.calls
        super().step()


def normalised(dropout=0.2):
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 2))


def steps(env, count, seed):
    env.action_space.seed(seed)
    results = []
    for _ in range(count):
        results.append(env.step(env.action_space.sample()))
        if results[-1][2] is True:
            results.append(env.reset())
    return results


def check_branches(make, before=2, after=4):
    """Each branch must equal a run that was never saved."""
    plain, env = make(), make()
    for each in (plain, env):
        each.reset(seed=3)
        last = steps(each, before, seed=0)[-1]
    saved, expected = env.unwrapped.snapshot(), steps(plain, after, seed=1)
    assert same(steps(env, after, seed=1), expected)
    for each in (env, plain):
        assert same(each.unwrapped.restore(saved), (last[0], last[4]))
    assert not same(steps(plain, 2, seed=5), steps(env, 2, seed=1))
    env.unwrapped.restore(saved)
    assert same(steps(env, after, seed=1), expected)
    with torch.inference_mode():
        env.unwrapped.restore(saved)
        assert same(steps(env, 1, seed=1)[0], expected[0])


@pytest.mark.filterwarnings("error:Task.train")
@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"model": Awkward, "train": DataLoader(Noisy(), 4, shuffle=True)}, {}),
        ({"train": DataLoader(Noisy(), 4, True, generator=torch.Generator())}, {"actions": ["lr", "dropout"]}),
        ({}, {"rule": Slowing, "observers": ["activations", "log-update-size", "validation-gap"]}),
        ({"autocast": torch.float16, "train": LISTED}, {"rule": "muon", "accumulation": 3}),
        ({"model": lambda: normalised().bfloat16(), "autocast": torch.bfloat16}, {}),
    ],
)
def test_a_restored_run_goes_on_exactly(make_task, changes, settings):
    family = Family(lambda rng: make_task(**{"model": normalised, "steps": int(rng.integers(20, 26))} | changes))
    check_branches(lambda: gym.make("LHOpt-v2", task=family, decisions=4, fault_rate=0.15, **settings))


@pytest.mark.parametrize("options", [{"shared": True}, {"stack": False}, {"autoreset_mode": "SameStep"}])
def test_a_restored_population_goes_on_exactly(make_task, options):
    task = make_task(model=normalised, train=DataLoader(Noisy(), 4, shuffle=True), validation=None, steps=20)
    settings = {"task": task, "decisions": 4, "fault_rate": 0.15, "actions": ["lr", "dropout", "gradient-accumulation"]}
    check_branches(lambda: gym.make_vec("LHOpt-v2", 2, **settings, **options))


def test_restoring_sets_what_an_own_action_moves(make_task):
    job = {}
    noise = Hyperparameter("noise", apply=lambda model, value: job.update(noise=value))
    env = gym.make("LHOpt-v2", task=make_task(), actions=[noise], tensor_actions=[]).unwrapped
    env.reset(seed=0)
    saved = env.snapshot()
    env.step([1])
    assert job["noise"] == pytest.approx(4 / 3)
    env.restore(saved)
    assert job["noise"] == 1


@pytest.mark.parametrize(("stack", "indexed"), [(True, True), (True, False), (False, False)])
def test_a_copied_member_follows_its_source_and_disturbs_nobody(make_task, stack, indexed):
    train = DataLoader(make_task().train.dataset if indexed else Noisy(), 4, shuffle=True)
    task = make_task(model=lambda: normalised(0.0 if stack else 0.2), train=train, validation=None, steps=40)
    envs = gym.make_vec("LHOpt-v2", 3, task=task, decisions=4, fault_rate=0.1, stack=stack, accumulation=3)
    envs.reset(seed=0)
    steps(envs, 2, seed=0)
    saved, actions = envs.snapshot(), [envs.neutral_action] * 3
    expected = [envs.step(actions) for _ in range(2)]
    before = envs.restore(saved)[0]
    assert np.array_equal(envs.copy_member(2, 0)[0], before[[2, 1, 2]])
    for observations, rewards, *_ in expected:
        found = envs.step(actions)
        np.testing.assert_allclose(found[0], observations[[2, 1, 2]], atol=1e-4)
        np.testing.assert_allclose(found[1], rewards[[2, 1, 2]], atol=1e-5)
    with pytest.raises(ValueError, match="has ended"):
        envs.copy_member(2, 0)


def test_a_loader_with_a_state_of_its_own_gets_a_warning(make_task):
    class Drifting:
        rng = np.random.default_rng(0)

        def __iter__(self):
            return iter([[torch.full((2, 6), self.rng.random()), torch.ones(2, 2)]] * 50)

    env = gym.make("LHOpt-v2", task=make_task(train=Drifting())).unwrapped
    env.reset(seed=0)
    env.restore(env.snapshot())
    with pytest.warns(UserWarning, match="may not be exact"):
        env.step(env.neutral_action)


def test_mistakes(make_task):
    task, model = make_task(steps=4), normalised()
    env, envs = gym.make("LHOpt-v2", task=task).unwrapped, gym.make_vec("LHOpt-v2", 2, task=task, cohort_size=1)
    for each in (env, envs):
        with pytest.raises(gym.error.ResetNeeded):
            each.snapshot()
        each.reset(seed=0)

    def saving(**changes):
        other = gym.make("LHOpt-v2", task=make_task(**changes)).unwrapped
        other.reset(seed=0)
        return other.snapshot()

    for mistake, message in (
        (lambda: env.restore({}), "not a dict"),
        (lambda: env.restore(envs.snapshot()), "of a population of 2, and cannot be restored in one environment"),
        (lambda: env.restore(saving()), "another setting of 'task'"),
        (lambda: saving(train=iter(task.train)), "cannot be read again"),
        (lambda: saving(model=lambda: model), "the same parameter"),
        (lambda: envs.copy_member(0, 1), "different cohorts"),
        (lambda: envs.copy_member(0, 2), "from 0 to 1, not 2"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


def test_population_based_training_finds_a_better_rate(run_example, play):
    found = run_example("population_based_training.py")
    untouched = play(gym.make("LHOpt-v2", task="diabetes-mlp", lr=1e-5, decisions=1))[1].sum()
    assert found["returns"].max() > untouched + 0.3
