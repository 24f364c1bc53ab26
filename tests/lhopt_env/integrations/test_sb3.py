import numpy as np
import pytest
import scipy.stats
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecMonitor

import lhopt_env
from lhopt_env.environment import LHOptEnv
from lhopt_env.integrations.sb3 import CohortRanks, PopulationVecEnv, as_policy
from lhopt_env.policy.own import name_of
from lhopt_env.tasks.models import Quadratic, own_loss


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("action_type", ["discrete", "continuous"])
def test_sb3s_checker(make_task, action_type):
    check_env(LHOptEnv(task=make_task(), action_type=action_type, render_mode="rgb_array"), skip_render_check=False)


def test_ppo_trains_through_subprocesses():
    own = lhopt_env.Tracker("own", lambda snapshot: snapshot.run["progress"] ** 2)
    envs = make_vec_env(
        "lhopt_env:LHOpt-v2",
        2,
        seed=0,
        vec_env_cls=SubprocVecEnv,
        env_kwargs={"task": "noisy-quadratic", "decisions": 4, "observers": ["progress", own]},
        monitor_kwargs={"info_keywords": ("validation_loss", "diverged")},
    )
    model = PPO("MlpPolicy", envs, n_steps=4, batch_size=8, gamma=1.0).learn(8)
    assert [*map(name_of, as_policy(model).settings["observers"])] == ["progress", "own"]
    envs.close()
    with pytest.raises(ValueError, match="has been closed"):
        as_policy(model)
    assert [episode["l"] for episode in model.ep_info_buffer] == [4, 4]


def test_members_can_share_their_run_and_are_reset_in_the_same_step(make_task):
    envs = PopulationVecEnv(3, id="LHOpt-v2", task=make_task(), decisions=2, render_mode="rgb_array", shared=True)
    envs.seed(0)
    first = envs.reset()
    actions = np.array([envs.neutral_action, envs.neutral_action, envs.neutral_action + 1])
    envs.step(actions)
    observations, rewards, dones, infos = envs.step(actions)
    progress = envs.observation_names.index("progress")
    assert dones.all()
    assert rewards[0] == pytest.approx(rewards[1], abs=1e-6) != rewards[2]
    assert infos[0]["terminal_observation"][progress] == 1
    assert observations[0, progress] == first[0, progress]
    assert not infos[0]["TimeLimit.truncated"]
    assert envs.render().ndim == 3


def test_members_are_independent_unless_they_are_ranked(make_task):
    envs, firsts = PopulationVecEnv(3, id="LHOpt-v2", task=make_task(steps=6), decisions=1, compile=False), {}
    for each in (CohortRanks(envs), envs):
        each.reset()
        each.step(np.tile(envs.neutral_action, (3, 1)))
        firsts[each is envs] = {round(info["loss"], 5) for info in each.reset_infos}
    assert (len(firsts[False]), len(firsts[True])) == (1, 3)
    seeds = [*envs.seed(0), *envs.seed(1)]
    assert len(set(seeds)) == 6 and min(seeds) > 100 and envs.seed(0) == seeds[:3]


def test_an_episode_that_its_cohort_cuts_short_is_not_logged():
    task = lhopt_env.Task(lambda: Quadratic(torch.ones(4)), own_loss, [[torch.zeros(1, 4)]], steps=32, lr=0.05)
    envs = PopulationVecEnv(2, task=task, actions=["lr"], decisions=7, shape="constant", rule="sgd", compile=False)
    envs.reset()
    _, rewards, _, infos = zip(*(envs.step(np.array([[3], [6]])) for _ in range(7)), strict=True)
    logged = [info["episode"]["r"] for both in infos for info in both if "episode" in info]
    assert logged == pytest.approx([-np.log(100), np.sum(rewards, 0)[0]], rel=1e-5)
    assert infos[-1][1]["TimeLimit.truncated"]


def test_ranks_are_paid_when_a_cohort_ends_and_a_diverged_member_waits_for_that():
    task = lhopt_env.Task(lambda: Quadratic(torch.ones(4)), own_loss, [[torch.zeros(1, 4)]], steps=32, lr=0.05)
    settings = {"actions": ["lr"], "decisions": 7, "shape": "constant", "rule": "sgd", "cohort_size": 5}
    population = PopulationVecEnv(10, task=task, **settings)
    envs = CohortRanks(population)
    first = envs.reset()
    steps = [envs.step(np.array([[3], [0], [1], [3], [6]] * 2)) for _ in range(7)]
    assert not np.any([(rewards, dones) for _, rewards, dones, _ in steps[:-1]])
    observations, rewards, dones, infos = steps[-1]
    assert dones.all()
    assert [info["frozen"] for info in infos] == [info["diverged"] for info in infos] == [False, *[False] * 3, True] * 2
    assert infos[4]["steps"] < infos[3]["steps"] == 32
    returns = np.array([info["return"] for info in infos[:5]])
    ranks = np.clip((returns - np.median(returns)) / (scipy.stats.iqr(returns) / 1.35 + 0.002), -5, 2.5)
    np.testing.assert_allclose(rewards[:5], ranks, atol=1e-6)
    np.testing.assert_allclose(observations, first)
    assert [info["episode"]["r"] for info in infos[:5]] == returns.tolist()
    assert infos[4]["episode"]["l"] < infos[3]["episode"]["l"] == 7
    population.configure(steps=16)
    envs.reset()
    assert [envs.step(np.full((10, 1), 3)) for _ in range(7)][-1][3][0]["steps"] == 16


@pytest.mark.parametrize("wrapper", [pytest.param(VecMonitor, marks=pytest.mark.slow), CohortRanks])
def test_ppo_learns_to_raise_a_rate_that_is_far_too_low(wrapper):
    """From 1e-4 the weights cannot reach the minimum, so the best first move is the largest: four times."""
    task = lhopt_env.Task(lambda: Quadratic(torch.ones(4)), own_loss, [[torch.zeros(1, 4)]], steps=10, lr=1e-4)
    envs = wrapper(PopulationVecEnv(32, task=task, actions=["lr"], decisions=4, shape="constant"))
    model = PPO("MlpPolicy", envs, n_steps=4, batch_size=64, gamma=1.0, learning_rate=3e-3, seed=0).learn(128 * 30)
    assert model.predict(envs.reset(), deterministic=True)[0].tolist() == [[6]] * 32


def test_evaluate_policy_takes_our_policy(make_task, make_policy):
    policy = make_policy(decisions=3)
    envs = VecMonitor(PopulationVecEnv(2, id="LHOpt-v2", task=make_task(), **policy.settings))
    assert evaluate_policy(policy, envs, 2, return_episode_rewards=True)[1] == [3, 3]
