"""A loss that takes a derivative, as that of a differential equation does, is validated like any other."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lhopt_env import Task
from lhopt_env.backends.single import Single
from lhopt_env.observers.inputs import fingerprints
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.tasks.job import Job

TIMES = torch.randn(6, 16, 1, generator=torch.Generator().manual_seed(0))


def network():
    return nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))


def residual(model, times):
    value = model(times)
    (slope,) = torch.autograd.grad(value.sum(), times, create_graph=True)
    return (slope + value - times.cos()).square().mean()


def of_a_copy(model, batch):
    return residual(model, batch.clone().requires_grad_())


def of_the_weights(model, batch):
    error = (model(batch) - batch.sin()).square().mean()
    return error + sum(
        part.square().sum() for part in torch.autograd.grad(error, model.parameters(), create_graph=True)
    )


LOSSES = {
    "copy": of_a_copy,
    "batch in place": lambda model, batch: residual(model, batch.requires_grad_()),
    "weights": of_the_weights,
}


def task_of(loss, held=None):
    return Task(network, loss, list(TIMES[:4].clone()), held or list(TIMES[4:].clone()), steps=8)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_validation_loss_is_the_residual_of_the_derivative_worked_out_by_hand(mode):
    job, times = Job(task_of(of_a_copy), 0), TIMES[4:].flatten(0, 1)
    first, _, last = job.model
    slope = ((1 - first(times).tanh().square()) * first.weight.T) @ last.weight.T
    expected = (slope + job.model(times) - times.cos()).square().mean().item()
    with mode():
        assert job.validate() == pytest.approx(expected, rel=1e-5)
    assert all(weight.grad is None for weight in job.model.parameters())


def test_random_points_are_those_that_a_loss_with_its_own_enable_grad_draws():
    def loss(model, batch):
        return of_a_copy(model, torch.rand_like(batch))

    assert Job(task_of(loss), 0).validate() == Job(task_of(torch.enable_grad()(loss)), 0).validate()


def test_an_ordinary_loss_is_called_once_for_each_batch_and_saves_nothing():
    calls, saved = [], []
    job = Job(task_of(lambda model, batch: calls.append(1) or model(batch).square().mean()), 0)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda tensor: tensor):
        job.validate()
    assert (len(calls), saved) == (2, [])


def test_another_error_is_raised_at_once():
    calls = []
    with pytest.raises(RuntimeError, match="shapes"):
        Job(task_of(lambda model, batch: calls.append(1) or model(batch.T)), 0).validate()
    assert len(calls) == 1


@pytest.mark.parametrize("held", [None, DataLoader(TIMES[4:].flatten(0, 1), 12, shuffle=True, drop_last=True)])
@pytest.mark.parametrize("keywords", [{}, {"stack": False}])
@pytest.mark.parametrize("name", LOSSES)
def test_each_member_of_a_population_equals_a_single_environment(name, keywords, held):
    settings = {"task": task_of(LOSSES[name], held), "decisions": 1, "lr": 0.05}
    envs, env = gym.make_vec("LHOpt-v2", 2, **settings | keywords), gym.make("LHOpt-v2", **settings)
    with warnings.catch_warnings(record=True, action="always") as caught:
        envs.reset(seed=0)
        found = envs.step([envs.neutral_action] * 2)[4]["validation_loss"]
    assert not [warning.message for warning in caught if "cannot be stacked" in str(warning.message)]
    for seed in range(2):
        env.reset(seed=seed)
        info = env.step(env.unwrapped.neutral_action)[4]
        assert not info["diverged"]
        np.testing.assert_allclose(found[seed], info["validation_loss"], rtol=1e-4)


def test_held_out_examples_are_not_taken_for_training_examples():
    task, everyone = task_of(of_a_copy), np.ones(1, dtype=bool)
    backend = Single(task, 0, torch.device("cpu"), OptimSettings(observers=["log-passes"]))
    backend.validate()
    backend.gradients(everyone)
    (seen,) = backend.examples(everyone)
    assert seen.tolist() == fingerprints(task.train[0]).tolist()
