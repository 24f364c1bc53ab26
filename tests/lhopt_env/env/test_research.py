"""Autoreset modes, own rules and actions, entries per tensor, the validation loss, and `LHOpt-v1`."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics
from torch import nn
from torch.utils.data import DataLoader

from lhopt_env import Family, Hyperparameter, Policy
from lhopt_env.tasks.families import FAMILIES
from lhopt_env.tasks.job import Job


@pytest.fixture
def task(make_task):
    """Its batches have one shape, which keeps tracing short."""
    data = make_task().train.dataset
    return make_task(train=DataLoader(data, 10, shuffle=True), validation=[data[:20]], steps=20)


def beside_singles(decisions=3, **settings):
    """Plays two episodes in a population and in Gymnasium's own vector of single environments."""
    settings |= {"decisions": decisions, "lr": 0.01}
    ours = gym.make_vec("LHOpt-v2", 2, **settings)
    theirs = gym.make_vec("LHOpt-v2", 2, vectorization_mode="sync", **settings)
    np.testing.assert_allclose(ours.reset(seed=4)[0], theirs.reset(seed=4)[0], atol=2e-3)
    ours.action_space.seed(0)
    for _ in range(2 * decisions + 1):
        actions = ours.action_space.sample()
        found, expected = ours.step(actions), theirs.step(actions)
        for index in range(4):
            np.testing.assert_allclose(found[index], expected[index], atol=2e-3)
        assert found[4].keys() == expected[4].keys()
    np.testing.assert_allclose(found[4]["validation_loss"], expected[4]["validation_loss"], rtol=1e-3)
    return ours


def test_entries_for_each_tensor_and_the_validation_loss_stack(task, recwarn):
    per_tensor = {"tensor_observers": ["log-update-size"], "tensor_actions": ["lr"]}
    envs = beside_singles(task=task, observers=["validation-trend", "validation-gap"], **per_tensor)
    assert not [warning for warning in recwarn if "stacked" in str(warning.message)]
    assert envs.action_names[4:] == [f"lr-tensor-{row}" for row in range(6)]
    assert len(envs.observation_names) == 2 + 6 * 2


def test_drawn_tasks_get_a_fixed_number_of_rows(task):
    settings = {"task": Family(lambda rng: task), "tensor_observers": ["log-update-size"]}
    assert gym.make("LHOpt-v2", **settings).unwrapped.observation_names[-1] == "tensor-31/log-update-size"
    with pytest.raises(ValueError, match="has 6 trainable tensors, but tensors=5"):
        gym.make("LHOpt-v2", **settings, tensors=5)
    env = gym.make("LHOpt-v2", **settings, tensors=8, decisions=3)
    assert env.reset(seed=0)[0][-16::2].tolist() == [1] * 6 + [0] * 2


def test_the_validation_loss_is_observed_under_either_reward(task, play):
    settings = {"task": task, "observers": ["validation-trend"], "decisions": 3, "lr": 0.02}
    observations, rewards, _ = play(gym.make("LHOpt-v2", **settings))
    losses = np.exp(-rewards.cumsum())
    np.testing.assert_allclose(observations[2:, 0], 2 * np.diff(losses) / (losses[1:] + losses[:-1]), atol=1e-5)
    assert np.array_equal(play(gym.make("LHOpt-v2", **settings, reward="terminal"))[0], observations)


def test_any_optimiser_trains_as_it_does_on_its_own(task, play):
    rule = partial(torch.optim.RMSprop, lr=0.003, alpha=0.9)
    last = play(gym.make("LHOpt-v2", task=task, rule=rule, shape="constant", clipping="none"))[2][-1]
    job = Job(task, 0)
    optimizer = rule(job.model.parameters())
    for _ in range(task.steps):
        optimizer.zero_grad()
        job.loss(job.next_batch()).backward()
        optimizer.step()
    assert last["validation_loss"] == pytest.approx(job.validate(), rel=1e-4)


def test_a_population_with_an_own_rule_action_and_tracker_goes_one_by_one(task):
    slope = Hyperparameter("slope", apply=lambda model, value: model[1].__dict__.update(forward=lambda x: x * value))
    own = {"rule": torch.optim.RMSprop, "actions": ["lr", slope], "observers": [lambda s: s.run["progress"]]}
    with pytest.warns(UserWarning, match="one by one: a rule or an action of your own"):
        beside_singles(task=task, **own)


@pytest.mark.parametrize("stack", [True, False])
def test_next_step_mode_under_gymnasiums_wrappers_with_members_that_diverge(make_task, stack):
    task = make_task(model=lambda: nn.Linear(6, 2), train=[make_task().train.dataset[:8]], validation=None, steps=14)
    settings = {"task": task, "decisions": 4, "fault_rate": 0.15, "max_consecutive_invalid": 0, "stack": stack}
    envs = gym.make_vec("LHOpt-v2", 4, **settings)
    envs = NormalizeObservation(RecordEpisodeStatistics(envs))
    envs.reset(seed=0)
    done, returns, lengths, truncations = np.zeros(4, dtype=bool), np.zeros(4), np.zeros(4), 0
    for _ in range(40):
        observations, rewards, terminated, truncated, infos = envs.step([envs.unwrapped.neutral_action] * 4)
        assert np.isfinite(observations).all()
        assert not (done & (terminated | truncated | (rewards != 0) | (infos["steps"] > 3))).any()
        returns, lengths = (returns + rewards) * ~done, (lengths + 1) * ~done
        done, truncations = terminated | truncated, truncations + truncated.sum()
        assert np.array_equal(infos.get("_validation_loss", np.zeros(4, dtype=bool)), done)
        if done.any():
            np.testing.assert_allclose(infos["episode"]["r"][done], returns[done])
            assert np.array_equal(infos["episode"]["l"][done], lengths[done])
            np.testing.assert_allclose(returns[terminated & infos["diverged"]], -np.log(100))
    assert truncations > 2


def test_a_population_cannot_leave_resetting_to_its_user(task):
    with pytest.raises(ValueError, match="Unknown autoreset mode for a population 'Disabled'"):
        gym.make_vec("LHOpt-v2", 2, task=task, autoreset_mode=AutoresetMode.DISABLED)


@pytest.mark.filterwarnings("ignore:.*is out of date")
def test_the_earlier_versions_keep_their_spaces(task):
    policy = Policy.load(Path(__file__).parents[2] / "released/formats-2/shampoo.safetensors")
    ours, theirs = gym.make("LHOpt-v1", task=task).unwrapped, policy.make_env(task=task).unwrapped
    assert (ours.observation_names, ours.action_names) == (theirs.observation_names, theirs.action_names)
    assert gym.make("LHOpt-v0", task=task).action_space == gym.spaces.MultiDiscrete([7, 3, 3])
    families = set(gym.spec("LHOpt-v1").kwargs["task"])
    assert len(families & FAMILIES.keys()) == len(families) == 22
    modes = [gym.make_vec(f"LHOpt-v{version}", 2, task=task).metadata["autoreset_mode"] for version in (1, 0)]
    assert modes == [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]
