import gc

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lhopt_env import Policy, Task
from lhopt_env.agents.network import neutral_policy
from lhopt_env.agents.recipe import Recipe
from lhopt_env.observers.trackers import RUN_TRACKERS
from lhopt_env.policy.settings import PolicySettings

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
    """A policy with the default settings and random weights. It also reads the loss and the skipped steps."""

    def make(**settings):
        settings = {"observers": (*RUN_TRACKERS, "loss-trend", "skipped-share")} | settings
        rng, neutral = np.random.default_rng(0), neutral_policy(Recipe(**settings))
        weights = neutral.weights | {
            name: rng.normal(size=array.shape) / 60 for name, array in neutral.weights.items() if not array.any()
        }
        return Policy(PolicySettings(**settings), weights, activation="tanh", output="squashed")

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
