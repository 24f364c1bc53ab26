import dataclasses
import math
import random
import subprocess
import sys
import traceback

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lhopt_env import Task
from lhopt_env.env.rewards import Outcome, log_fall
from lhopt_env.tasks.job import Job

FLOOR = -math.log(100)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [{}, {"task": "digits-mlp", "action_type": "discrete", "rule": "muon"}])
def test_gymnasiums_checker(settings):
    check_env(gym.make("lhopt_env:LHOpt-v2", **settings).unwrapped)


def test_an_episode(make_task, play):
    task = make_task()
    env = gym.make("LHOpt-v2", task=task, decisions=7, lr=0.02)
    observations, rewards, infos = play(env, seed=3)
    assert len(rewards) == 7
    assert all(observation in env.observation_space for observation in observations)
    assert observations.shape[1] == len(env.unwrapped.observation_names)
    assert set(infos[0]["hyperparameters"]) == set(env.unwrapped.action_names)
    assert (infos[-1]["steps"], infos[-1]["updates"], infos[-1]["diverged"]) == (60, 60, False)
    assert rewards.sum() == pytest.approx(math.log(Job(task, 3).validate() / infos[-1]["validation_loss"]))
    assert rewards.sum() > 0.5
    paid_at_the_end = play(gym.make("LHOpt-v2", task=task, decisions=7, lr=0.02, reward="terminal"), seed=3)[1]
    assert paid_at_the_end.tolist() == pytest.approx([0] * 6 + [rewards.sum()])
    assert env.spec.kwargs["task"] is task


def test_without_a_validation_set_the_training_loss_pays(make_task, play):
    _, rewards, infos = play(gym.make("LHOpt-v2", task=make_task(validation=None), decisions=5))
    np.testing.assert_allclose(rewards, -np.diff(np.log([info["loss"] for info in infos])), atol=1e-7)


def test_the_log_fall_rises_as_a_loss_of_any_sign_falls():
    for first in (2.0, 0.0, -2.0):
        falls = [log_fall(Outcome(first, loss, 0, -math.inf, 1, True, False)) for loss in (5, 1, 0, -1e-3, -7)]
        assert np.isfinite(falls).all()
        assert (np.diff(falls) > 0).all()


def test_a_users_own_reward(make_task, play):
    env = gym.make("LHOpt-v2", task=make_task(), decisions=3, reward=lambda outcome: outcome.progress)
    _, rewards, infos = play(env)
    assert rewards.tolist() == [info["steps"] / 60 for info in infos[1:]]
    with pytest.raises(ValueError, match="reward function returned nan"):
        play(gym.make("LHOpt-v2", task=make_task(), reward=lambda outcome: math.nan))


def test_episodes_survive_faults(make_task, play):
    _, rewards, infos = play(gym.make("LHOpt-v2", task=make_task(steps=200), fault_rate=0.2, lr=0.02))
    assert 25 < infos[-1]["skipped_steps"] < 55
    assert infos[-1]["updates"] + infos[-1]["skipped_steps"] == 200
    assert rewards.sum() > 1


@pytest.mark.parametrize("reward", ["log-loss", "terminal"])
@pytest.mark.parametrize(
    "settings", [{"lr": 100.0}, {"fault_rate": 1.0}, {"fault_rate": 0.5, "max_consecutive_invalid": 0}]
)
def test_a_diverged_run_gets_exactly_the_floor(make_task, play, reward, settings):
    observations, rewards, infos = play(gym.make("LHOpt-v2", task=make_task(), reward=reward, **settings))
    assert infos[-1]["diverged"]
    assert infos[-1]["steps"] < 60
    assert rewards.sum() == pytest.approx(FLOOR)
    assert np.isfinite([*observations.flat, infos[-1]["loss"], infos[-1]["validation_loss"]]).all()
    if settings == {"fault_rate": 1.0}:
        assert infos[-1]["skipped_steps"] == 11


def test_a_new_epoch_starts_the_count_of_invalid_steps_again(make_task, play):
    good, bad = (torch.ones(2, 6), torch.ones(2, 2)), (torch.full((2, 6), math.nan), torch.ones(2, 2))
    env = gym.make("LHOpt-v2", task=make_task(train=[bad, bad, good, bad, bad]), max_consecutive_invalid=2)
    last = play(env)[2][-1]
    assert (last["diverged"], last["skipped_steps"]) == (False, 48)


class Augmented(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        x = torch.randn(6) + random.random() + np.random.rand()  # noqa: NPY002
        return {"x": x, "y": x[:2] + index / 20}


def test_the_seed_decides_everything_and_the_global_generators_are_left_alone(play):
    generator = torch.Generator()
    task = Task(
        lambda: nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.3), nn.Linear(8, 2)),
        lambda model, batch: (model(batch["x"]) - batch["y"]).square().mean(),
        DataLoader(Augmented(), 4, shuffle=True, generator=generator),
        DataLoader(Augmented(), 10),
        steps=24,
    )
    env = gym.make("LHOpt-v2", task=task, decisions=4)

    def states():
        numpy = np.random.get_state()[1:3]  # noqa: NPY002
        return torch.get_rng_state().tolist(), generator.get_state().tolist(), random.getstate(), repr(numpy)

    def meddle(decision):
        torch.rand(3), random.random(), np.random.rand()  # noqa: NPY002
        return env.unwrapped.neutral_action

    before = states()
    first = play(env, seed=1)
    assert states() == before
    again = play(env, seed=1, actions=meddle)
    assert np.array_equal(first[0], again[0])
    assert first[2] == again[2] != play(env, seed=2)[2]


def test_rendering_shows_the_run_so_far(make_task):
    env = gym.make("LHOpt-v2", task=make_task(), render_mode="rgb_array")
    env.reset(seed=0)
    first = env.render()
    env.step(env.unwrapped.neutral_action + 1)
    assert first.dtype == np.uint8
    assert first.shape == env.render().shape == (384, 960, 3)
    assert (first != env.render()).any()


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_a_budget_shorter_than_the_decisions(make_task, play, steps):
    assert play(gym.make("LHOpt-v2", task=make_task(steps=steps)))[2][-1]["steps"] == steps


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_follows_the_cpu(make_task, play):
    cpu, cuda = (play(gym.make("LHOpt-v2", task=make_task(), device=device))[1] for device in ("cpu", "cuda"))
    np.testing.assert_allclose(cuda, cpu, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "digit-mlp"}, "Unknown task 'digit-mlp'. Did you mean 'digits-mlp'"),
        ({"task": 3}, "must be a Task, a name or a list"),
        ({"desicions": 3}, "Unknown setting 'desicions'. Did you mean 'decisions'"),
        ({"actions": ["momentun"]}, "Did you mean 'momentum'"),
        ({"actions": ["lr-hiden"]}, "Unknown scope 'hiden'. Did you mean 'hidden'"),
        ({"actions": ["momentum", "adam-beta-one"]}, "move the same hyperparameter"),
        ({"actions": ["gradient-accumulation-head"]}, "always global"),
        ({"observers": ["noise-scale"]}, "Did you mean 'log-noise-scale'"),
        ({"reward": "termnal"}, "Did you mean 'terminal'"),
        ({"device": "gpu"}, "The device 'gpu' cannot be used"),
        ({"decisions": 0}, "'decisions' cannot be 0"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        gym.make("LHOpt-v2", **{"task": "diabetes-mlp"} | settings)


@pytest.mark.parametrize(
    ("action", "message"),
    [([1, 1], r"shape \(2,\), not \(10,\)"), ([math.nan] * 10, "finite"), ([9] * 10, "whole"), ("up", "numbers")],
)
def test_bad_actions_leave_the_episode_as_it_was(make_task, action, message):
    env = gym.make("LHOpt-v2", task=make_task(), decisions=1, action_type="discrete").unwrapped
    env.reset(seed=0)
    with pytest.raises(ValueError, match=message):
        env.step(action)
    assert env.step(env.neutral_action)[2]
    with pytest.raises(gym.error.ResetNeeded, match="has ended"):
        env.step(env.neutral_action)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda task: {"train": []}, "Task.train is empty"),
        (lambda task: {"train": DataLoader(task.train.dataset, 500, drop_last=True)}, "Task.train is empty"),
        (lambda task: {"validation": []}, "Task.validation is empty"),
        (lambda task: {"train": iter(task.train)}, "Task.train is a one-shot iterator"),
        (lambda task: {"validation": iter(task.validation)}, "Task.validation is a one-shot iterator"),
        (
            lambda task: {"loss": lambda model, batch: model(batch[0])},
            r"scalar tensor, not a tensor of shape \(32, 2\)",
        ),
        (lambda task: {"loss": lambda model, batch: 1.0}, "scalar tensor, not a float"),
        (lambda task: {"loss": lambda model, batch: batch[0].sum()}, "does not depend on any trainable"),
        (lambda task: {"model": nn.ReLU}, "nothing to train"),
        (lambda task: {"model": nn.ReLU()}, "function that builds a new model"),
        (lambda task: {"steps": 0}, "at least 1"),
    ],
)
def test_bad_tasks(make_task, play, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        play(gym.make("LHOpt-v2", task=dataclasses.replace(make_task(), **change(make_task()))))


@pytest.mark.filterwarnings("ignore:.*cannot be stacked")
@pytest.mark.parametrize("members", [None, 2])
def test_an_exception_in_a_task_reaches_the_user(make_task, members):
    calls = []

    def my_loss(model, batch):
        calls.append(1)
        if len(calls) > 30:
            raise KeyError("mine")
        return model(batch[0]).square().mean()

    task = make_task(loss=my_loss)
    env = gym.make_vec("LHOpt-v2", members, task=task) if members else gym.make("LHOpt-v2", task=task)
    env.reset(seed=0)
    with pytest.raises(KeyError, match="mine") as caught:
        for _ in range(32):
            env.step(env.action_space.sample())
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "my_loss"


def test_importing_is_light(tmp_path):
    code = """
import sys, lhopt_env
heavy = {"stable_baselines3", "sklearn", "matplotlib", "lhopt_env.agents", "lhopt_env.benchmarks"}
print(sorted(heavy & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "[]"
