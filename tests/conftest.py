import gc

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lhopt_env import Policy, Task
from lhopt_env.policy.actions import parse_action
from lhopt_env.policy.card import CARD
from lhopt_env.policy.settings import PolicySettings, observation_layout

torch.set_num_threads(1)


def pytest_collection_finish():
    """Every full collection of garbage would walk the imported libraries again."""
    gc.collect()
    gc.freeze()


def small_mlp():
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 2))


def squared_error(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


@pytest.fixture
def make_task():
    """A small regression as a user would write it. Its last batch of each epoch is short."""

    def make(**changes):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(140, 6, generator=generator)
        y = (x[:, :2] * x[:, 2:4]).tanh() + x[:, 4:]
        train = DataLoader(TensorDataset(x[:100], y[:100]), batch_size=8, shuffle=True)
        validation = DataLoader(TensorDataset(x[100:], y[100:]), batch_size=32)
        fields = {"model": small_mlp, "loss": squared_error, "train": train, "validation": validation, "steps": 60}
        return Task(**fields | changes)

    return make


@pytest.fixture
def make_policy():
    """A policy with random weights, whose moves depend on every observation."""

    def make(**settings):
        rng = np.random.default_rng(0)
        settings = PolicySettings(**CARD | settings)
        entries = len(observation_layout(settings).names(0))
        moves = sum(len(parse_action(name).log_factors) for name in settings.actions)
        weights = {"centre": np.zeros(entries), "spread": np.full(entries, 2.0)}
        weights |= {"0.weight": rng.normal(size=(8, entries)) / 6, "0.bias": np.zeros(8)}
        weights |= {"1.weight": rng.normal(size=(moves, 8)) / 3, "1.bias": np.zeros(moves)}
        return Policy(settings, weights)

    return make


@pytest.fixture
def play():
    """Plays an episode. Returns the observations, the rewards and the infos, the reset's included."""

    def run(env, seed=0, actions=None):
        observation, info = env.reset(seed=seed)
        observations, rewards, infos, done = [observation], [], [info], False
        while not done:
            action = env.unwrapped.neutral_action if actions is None else actions(len(rewards))
            observation, reward, done, truncated, info = env.step(action)
            assert not truncated
            observations.append(observation)
            rewards.append(reward)
            infos.append(info)
        return np.array(observations), np.array(rewards), infos

    return run
