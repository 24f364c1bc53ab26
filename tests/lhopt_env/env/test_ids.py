"""What holds for every registered id."""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from torch import nn

from lhopt_env import Family
from lhopt_env.integrations.sb3 import PopulationVecEnv

IDS = [name for name in gym.registry if name.startswith("LHOpt")]
pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")


def small(name):
    """Two tasks of different sizes, which the id can draw."""
    if "Mini" in name:
        return {"task": ["mini-quadratic-0.003", "mini-least-squares-0.001"], "decisions": 4, "compile": False}
    return {"task": ["noisy-quadratic", "diabetes-mlp"], "steps": 10, "decisions": 4, "compile": False}


def test_the_ids_are_rows_of_settings_over_one_class():
    assert len(IDS) == 4
    assert len({(gym.spec(name).entry_point, gym.spec(name).vector_entry_point) for name in IDS}) == 1


@pytest.mark.parametrize("name", IDS)
def test_gymnasiums_checker(name):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="gymnasium.utils")
        check_env(gym.make(name, **small(name)).unwrapped, skip_render_check=True)


@pytest.mark.parametrize("name", IDS)
def test_the_option_task_chooses_the_task_in_every_kind_of_environment(name):
    settings = small(name)
    env, envs, vec = (
        gym.make(name, **settings),
        gym.make_vec(name, 2, **settings),
        PopulationVecEnv(2, id=name, **settings),
    )
    assert env.unwrapped.task_names == envs.task_names == vec.task_names == settings["task"]
    for task in settings["task"]:
        alone = gym.make(name, **settings | {"task": task})
        expected = alone.reset(seed=3)[1]["loss"]
        assert env.reset(seed=3, options={"task": task})[1]["loss"] == expected
        assert envs.reset(seed=3, options={"task": task})[1]["loss"][0] == pytest.approx(expected, rel=1e-4)
        seeds = vec.seed(0)
        vec.set_options({"task": task})
        vec.reset()
        assert vec.reset_infos[1]["loss"] == pytest.approx(alone.reset(seed=seeds[1])[1]["loss"], rel=1e-4)
    vec.set_options([{"task": task} for task in settings["task"]])
    with pytest.raises(ValueError, match="cohort_size=1"):
        vec.reset()
    for each in (env, envs):
        with pytest.raises(ValueError, match=f"no task 'digits-mlp'. Choose from: {', '.join(settings['task'])}"):
            each.reset(options={"task": "digits-mlp"})
        with pytest.raises(ValueError, match=r"Unknown option 'lr'.*task"):
            each.reset(options={"lr": 1})


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_max_episode_steps_truncates_a_population_as_it_does_single_environments(mode):
    spec = gym.make("LHOpt-v2", task="noisy-quadratic", steps=20, decisions=6, max_episode_steps=2).spec
    ours = gym.make_vec(spec, 2, autoreset_mode=mode)
    theirs = gym.make_vec(spec, 2, vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode})
    for each in (ours, theirs):
        each.reset(seed=0)
    found, expected = ([each.step([ours.neutral_action] * 2) for _ in range(6)] for each in (ours, theirs))
    assert sum(step[3].all() for step in expected) >= 2
    for mine, other in zip(found, expected, strict=True):
        assert np.array_equal(mine[2:4], other[2:4])
        assert np.array_equal(mine[4]["steps"], other[4]["steps"])
    np.testing.assert_allclose([step[1] for step in found[:2]], [step[1] for step in expected[:2]], atol=1e-5)


def test_no_episode_draws_a_task_that_the_benchmark_scores(make_task):
    drawn = []
    family = Family(lambda rng: drawn.append((rng.uniform(), torch.rand(()).item())) or make_task(steps=4))
    env = gym.make("LHOpt-v2", task=family)
    drawn.clear()
    for seed in range(4):
        env.reset(seed=seed)
        family.draw(seed)
    assert len(drawn) == 8
    assert all(len(set(column)) == 8 for column in zip(*drawn, strict=True))


def test_threads_do_not_share_random_numbers(make_task, play):
    task = make_task(model=lambda: nn.Sequential(nn.Linear(6, 32), nn.Dropout(0.2), nn.Linear(32, 2)), steps=40)

    def episode(seed):
        return play(gym.make("LHOpt-v2", task=task, decisions=4), seed)[2][-1]["validation_loss"]

    alone, before = [*map(episode, range(3))], torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(episode, range(3))] == alone
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("members", [0, 2])
def test_a_frame_shows_the_rate_in_force(make_task, monkeypatch, members):
    histories = []
    monkeypatch.setattr(
        "lhopt_env.plots.frame", lambda history, names: histories.append(history) or np.zeros((1, 1, 3), "uint8")
    )
    settings = {"task": make_task(steps=50), "lr": 0.01, "decisions": 2, "render_mode": "rgb_array"}
    env = gym.make_vec("LHOpt-v2", members, **settings) if members else gym.make("LHOpt-v2", **settings)
    env.reset(seed=0)
    for _ in range(2):
        env.step([env.neutral_action] * members if members else env.unwrapped.neutral_action)
    env.render()
    # The last of the 40 steps that cool down.
    assert all(math.isclose(rate, 0.01 / 40) for rate in histories[-1][-1]["rates"].values())
    assert histories[-1][-1]["rates"]


@pytest.mark.parametrize("stack", [True, False])
def test_a_members_frame_follows_copies_snapshots_and_new_episodes(make_task, monkeypatch, stack):
    monkeypatch.setattr("lhopt_env.plots.frame", lambda curve, names: [point["loss"] for point in curve])
    task = make_task(train=[make_task().train.dataset[:8]], validation=None, steps=8)
    envs = gym.make_vec("LHOpt-v2", 2, task=task, decisions=2, stack=stack, render_mode="rgb_array")
    actions = [envs.neutral_action] * 2
    losses = np.column_stack([envs.reset(seed=0)[1]["loss"], envs.step(actions)[4]["loss"]])
    saved = envs.snapshot()
    envs.copy_member(1, 0)
    assert np.array_equal(envs.render(), losses[[1, 1]])
    envs.step(actions)
    assert np.array_equal(envs.step(actions)[4]["loss"][:, None], envs.render())
    envs.restore(saved)
    assert np.array_equal(envs.render(), losses)
