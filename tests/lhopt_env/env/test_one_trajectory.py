"""The shipped policy sees and does the same in a user's loop, in the environment and in a compiled population."""

import logging

import gymnasium as gym
import numpy as np
import pytest
from torch import nn
from torch.utils.data import DataLoader

from lhopt_env import LHOpt, Policy
from lhopt_env.backends.c.kernel import Kernel
from lhopt_env.backends.c.rows import RowKernel
from lhopt_env.optim.native.library import library
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.models import mlp

MEMBERS, SEED = 17, 20


@pytest.fixture
def task(make_task):
    """Its layers are wider than a vector of any CPU, and two have one shape."""
    data = make_task().train.dataset
    train, model = DataLoader(data, 50, shuffle=True), lambda: mlp((6, 20, 20, 20, 2), nn.Tanh)
    return make_task(model=model, train=train, validation=[data[:50]], steps=40, fault_rate=0.1)


def follow(env, first_seed, task, tolerance=5e-3):
    """Holds the last of the environment's runs to a plain loop."""
    job, policy = Job(task, SEED), Policy.load()
    optimizer = LHOpt(job.model, task.steps)
    while not optimizer.finished:
        job.loss(job.next_batch()).backward()
        optimizer.step()
        optimizer.zero_grad()
    observation, _ = env.reset(seed=first_seed)
    for entry in optimizer.history:
        np.testing.assert_allclose(np.atleast_2d(observation)[-1], [*entry["observation"].values()], atol=tolerance)
        observation, _, terminated, _, info = env.step(policy.predict(observation)[0])
    assert np.all(terminated)
    assert len({entry["hyperparameters"]["lr"] for entry in optimizer.history}) > 10
    assert np.ravel(info["skipped_steps"])[-1] == optimizer.skipped_steps > 0
    assert np.ravel(info["validation_loss"])[-1] == pytest.approx(job.validate(), rel=1e-3)


def test_the_environment_follows_the_loop(task):
    follow(gym.make("LHOpt-v2", task=task), SEED, task)


@pytest.mark.skipif(library() is None, reason="needs a C compiler")
@pytest.mark.filterwarnings("error:.*cannot be stacked")
def test_a_compiled_population_follows_the_loop(task, monkeypatch, caplog):
    called = set()
    for kind in (Kernel, RowKernel):
        monkeypatch.setattr(kind, "__call__", lambda *given, call=kind.__call__: called.add(given[0]) or call(*given))
    with caplog.at_level(logging.INFO, "lhopt_env"):
        # Its roots come from another algorithm, and the cosines of the last, tiny moves magnify the difference.
        follow(gym.make_vec("LHOpt-v2", MEMBERS, task=task), SEED - MEMBERS + 1, task, 0.02)
    assert "not compiled" not in caplog.text
    # Two of them are the passes that train and validate, and the others are the optimiser's.
    assert sum(isinstance(kernel, Kernel) for kernel in called) > 2
    assert any(isinstance(kernel, RowKernel) for kernel in called)
