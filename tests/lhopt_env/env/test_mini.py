import math
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecMonitor

from lhopt_env.benchmarks import references
from lhopt_env.env.scores import stored
from lhopt_env.integrations.sb3 import PopulationVecEnv
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.mini import BY_JOB, MINI_TASKS
from lhopt_env.tasks.registry import find_task

ID = "lhopt_env:LHOptMini-v0"
STALE = "The references are stale. Run python -m lhopt_env.benchmarks.references, and give the id a new version."


def test_the_splits_share_no_job_and_every_task_has_references():
    train, test = (gym.make(ID, **split).unwrapped.task_names for split in ({}, {"split": "test"}))
    assert train == gym.make(ID, split="train").unwrapped.task_names
    assert not {name.split("-")[1] for name in train} & {name.split("-")[1] for name in test}
    assert [*stored()] == train + test == [*MINI_TASKS], STALE
    assert min(each["best"] - each["neutral"] for each in stored().values()) > 0.8


@pytest.mark.parametrize("names", BY_JOB, ids=lambda names: names[0])
def test_the_references_are_of_this_job(names):
    reference = stored()[names[0]]
    assert references.probe(names[0], reference["setting"]) == pytest.approx(reference["probe"], abs=2e-3), STALE


@pytest.mark.slow
@pytest.mark.parametrize("names", BY_JOB, ids=lambda names: names[0])
def test_on_new_seeds_the_neutral_action_scores_0_and_the_best_setting_1(names):
    runs = references.FixedRuns(64)
    for name in names:
        neutral, best = stored()[name]["neutral"], stored()[name]["best"]
        for setting, expected in (({}, neutral), (stored()[name]["setting"], best)):
            assert runs.gains(name, setting, range(64)).mean() == pytest.approx(expected, abs=0.07 * (best - neutral))


@pytest.mark.parametrize("names", BY_JOB, ids=lambda names: names[0])
def test_a_job_draws_no_random_number_as_its_class_promises(names):
    job = Job(find_task(names[0]), 0)
    before = torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()  # noqa: NPY002
    job.loss(job.next_batch()).backward()
    job.validate()
    assert (torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()) == before  # noqa: NPY002


@pytest.mark.parametrize(
    ("name", "raises"), [("mini-poisson-0.001", 3), ("mini-poisson-0.001", 0), ("mini-gated-1", 0)]
)
def test_the_score_follows_from_the_losses_and_is_the_return(name, raises):
    env = gym.make(ID, split="test")
    infos, total, done = [env.reset(seed=1, options={"task": name})[1]], 0, False
    while not done:
        _, reward, done, _, info = env.step([6 if len(infos) <= raises else 3, 1, 1])
        infos, total = [*infos, info], total + reward
    fall = max(0, math.log(Job(find_task(name), 1).validate() / info["validation_loss"]))
    neutral, best = stored()[name]["neutral"], stored()[name]["best"]
    assert info["score"] == pytest.approx((fall - neutral) / (best - neutral), abs=1e-6) == total
    assert info["score"] == pytest.approx(min(raises, 1), abs=0.15)
    assert {each["task"] for each in infos} == {name}
    assert not any("score" in each for each in infos[:-1])


@pytest.mark.parametrize(
    "change", [{"steps": 20}, {"lr": 0.1}, {"rule": "sgd"}, {"fault_rate": 0.1}, {"task": "diabetes-mlp"}], ids=str
)
def test_there_is_no_score_where_the_references_do_not_hold(play, change):
    with pytest.warns(UserWarning, match=f"do not hold for another {next(iter(change))}"):
        assert "score" not in play(gym.make(ID, decisions=2, **{"task": "mini-quadratic-0.003"} | change))[2][-1]


@pytest.mark.filterwarnings("error")
def test_what_the_agent_sees_and_does_may_change(play):
    own = {
        "observers": ["progress"],
        "actions": ["lr"],
        "action_type": "continuous",
        "decisions": 2,
        "reward": "terminal",
    }
    assert play(gym.make(ID, task="mini-quadratic-0.003", **own))[2][-1]["score"] == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gym.make(ID, split="tset"), "Choose from: train, test"),
        (lambda: PopulationVecEnv(2, id=ID, split="validation"), "Choose from: train, test"),
        (lambda: gym.make("LHOpt-v2", split="test"), "Only the tasks of LHOptMini-v0"),
        (lambda: gym.make(ID).reset(options={"task": "mini-gated-1"}), "Choose from: mini-least-squares"),
    ],
)
def test_bad_input_lists_what_there_is(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_sb3_logs_scores_and_a_test_population_plays_several_tasks(tmp_path):
    envs = PopulationVecEnv(2, id=ID, task="mini-quadratic-0.003", decisions=2, compile=False)
    judged = VecMonitor(PopulationVecEnv(4, id=ID, split="test", decisions=2), info_keywords=("score", "task"))
    callback = EvalCallback(judged, n_eval_episodes=4, eval_freq=2, log_path=tmp_path, verbose=0)
    judged.seed(0)
    model = PPO("MlpPolicy", envs, n_steps=2, batch_size=4, n_epochs=1, seed=0).learn(4, callback)
    assert [(episode["l"], -0.2 < episode["r"] < 1.2) for episode in model.ep_info_buffer] == [(2, True)] * 2
    assert len(set(callback.evaluations_results[0])) == 4
    judged.reset()
    *_, infos = [judged.step(np.tile(envs.neutral_action, (4, 1))) for _ in range(2)][-1]
    assert len({info["task"] for info in infos}) > 1
    assert [info["episode"]["r"] for info in infos] == pytest.approx([info["score"] for info in infos], abs=1e-6)
