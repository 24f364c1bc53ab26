"""A population on a GPU."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def normalised():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


@pytest.fixture
def task(make_task):
    """Its batches have one shape, which keeps capturing short."""
    train = DataLoader(make_task().train.dataset, 8, shuffle=True, drop_last=True)
    return make_task(model=normalised, train=train, validation=None, steps=90)


def play_beside(ours, theirs, decisions=6, members=4, atol=1e-4, restarts=False):
    ours, theirs = (gym.make_vec("LHOpt-v2", members, decisions=decisions, **each) for each in (ours, theirs))
    np.testing.assert_allclose(ours.reset(seed=3)[0], theirs.reset(seed=3)[0], atol=atol)
    ours.action_space.seed(0)
    ended = []
    for _ in range(decisions):
        actions = ours.action_space.sample()
        found, expected = ours.step(actions), theirs.step(actions)
        np.testing.assert_allclose(found[0], expected[0], atol=atol)
        np.testing.assert_allclose(found[1], expected[1], atol=atol)
        assert np.array_equal(found[2:4], expected[2:4])
        for key in ("steps", "updates", "skipped_steps"):
            assert np.array_equal(found[4][key], expected[4][key])
        ended.append(expected[2].any())
    assert any(ended[:-1]) == restarts


@cuda
@pytest.mark.parametrize("rule", ["adamw", "shampoo"])
@pytest.mark.parametrize("options", [{}, {"compile": False}])
def test_cuda_equals_the_cpu(task, rule, options):
    settings = {"task": task, "rule": rule, "fault_rate": 0.1, "update_cost": 1.5, "lr": 0.01}
    play_beside(settings | options | {"device": "cuda"}, settings, atol=1e-2)
