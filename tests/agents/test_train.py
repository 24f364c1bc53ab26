import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import scipy.stats
import torch
from stable_baselines3.common.logger import Logger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lhopt_env import Family, LHOpt, Policy, Tracker, references
from lhopt_env.agents import comparison, workers
from lhopt_env.agents.comparison import summarise, verdict
from lhopt_env.agents.episodes import Player
from lhopt_env.agents.learner import Learner, advantages
from lhopt_env.agents.network import neutral_policy, with_memory
from lhopt_env.agents.plan import make_plan
from lhopt_env.agents.recipe import Recipe
from lhopt_env.agents.rollout import play
from lhopt_env.agents.train import Training, train
from lhopt_env.cli import main
from lhopt_env.integrations.sb3 import WORST, standardise
from lhopt_env.tasks.examples import Examples
from lhopt_env.tasks.registry import find_task


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_training_learns_to_raise_a_low_rate_and_writes_its_files(mine, tiny, in_process):
    train(out="run", episodes=16 * 40, **tiny)
    task, policy = find_task("mine.py:bowl"), Policy.load(mine / "run/policy.safetensors")
    # The largest move is log 4, and the untrained policy's is zero.
    assert play(task, policy, 0).infos[-1]["hyperparameters"]["lr-tensor-0"] > 8e-3
    assert (summary(mine / "run")["episodes"], summary(mine / "run")["steps"]) == (640, 40 * 18 * 8)
    assert summary(mine / "run")["seconds"] > 0
    curve = EventAccumulator(str(mine / "run/tensorboard")).Reload().Scalars("rollout/gain_over_neutral")
    assert curve[-1].value > curve[0].value == 0
    stages = [Policy.load(path) for path in sorted((mine / "run/stages").iterdir())]
    assert len({stage.digest for stage in stages}) == 11
    assert stages[-1].digest == policy.digest
    assert not any(stages[0].weights[name].any() for name in ("1.weight", "tensor.1.weight", "tensor.direct.weight"))


def test_a_run_is_repeatable_kept_from_harm_and_can_be_continued(mine, tiny, in_process, monkeypatch):
    for out in ("a", "b"):
        train(out=out, episodes=80, **tiny)
    first = Policy.load("a/policy.safetensors")
    assert first.digest == Policy.load("b/policy.safetensors").digest
    with pytest.raises(FileExistsError, match="holds a run already"):
        train(out="a", episodes=80, **tiny)
    with pytest.raises(ValueError, match="with rule='shampoo'"):
        train(out="a", resume=True, rule="muon")
    assert train(out="a", resume=True, episodes=32, workers=1).episodes == 112
    monkeypatch.setattr(comparison, "SEEDS", 2)
    train(out="c", start_from="b/policy.safetensors", task=tiny["task"], episodes=1, ppo_lr=1e-9, rule="muon")
    continued = Policy.load("c/policy.safetensors")
    assert continued.settings == first.settings | {"rule": "muon"}
    np.testing.assert_allclose(continued.weights["0.weight"], first.weights["0.weight"], atol=1e-6)
    (mine / "a/checkpoint.pt").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="is damaged"):
        train(out="a", resume=True)


def test_a_checkpoint_of_the_first_release_resumes(tmp_path, in_process):
    released = Path(__file__).with_name("released") / "checkpoint-1.pt"
    shutil.copy(released, tmp_path / "checkpoint.pt")
    tally = train(out=tmp_path, resume=True, episodes=6, ppo_lr=1e-9, workers=1)
    assert (tally.episodes >= 30, tally.updates) == (True, 2)
    before, after = torch.load(released, weights_only=True)["network"], Policy.load(tmp_path / "policy.safetensors")
    np.testing.assert_allclose(after.weights["0.weight"], before["mlp_extractor.actor.0.weight"], atol=1e-6)
    np.testing.assert_array_equal(after.weights["centre"], before["mlp_extractor.centre"])


def test_a_checkpoint_of_format_3_resumes_and_names_the_settings_that_it_loses(tmp_path, in_process):
    shutil.copy(released := Path(__file__).with_name("released") / "checkpoint-3.pt", tmp_path / "checkpoint.pt")
    with pytest.warns(UserWarning, match="had noise=0.3.* now 0.2"):
        tally = train(out=tmp_path, resume=True, episodes=4, ppo_lr=1e-9, workers=1)
    before, after = torch.load(released, weights_only=True), torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert (tally.episodes, tally.updates) == (before["tally"]["episodes"] + 4, before["tally"]["updates"] + 1)
    torch.testing.assert_close(after["learner"]["weights"], before["learner"]["weights"])


def test_a_run_is_the_same_with_more_workers_and_after_a_stop(mine, tiny, in_process, monkeypatch):
    settings, save = tiny | {"episodes": 16 * 23, "cohorts": 2}, Training.save
    train(out="whole", **settings | {"workers": 3})

    def save_and_die(self):
        save(self)
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(Training, "save", save_and_die)
        patch.setattr(Training, "_save_due", property(lambda self: self.tally.cohorts == 20))
        with pytest.raises(SystemExit):
            train(out="stopped", **settings)
    assert train(out="stopped", resume=True, workers=1).updates == 7
    assert Policy.load("stopped/policy.safetensors").digest == Policy.load("whole/policy.safetensors").digest


def test_a_budget_that_ends_within_the_first_batch_still_makes_an_update(mine, tiny, in_process):
    assert train(out="run", episodes=16, **tiny).updates == 1
    assert Policy.load("run/policy.safetensors").weights["0.bias"].any()


def random_policy(recipe):
    start, rng = with_memory(neutral_policy(recipe), recipe), np.random.default_rng(0)
    noise = {name: rng.normal(0, 0.05, each.shape) * ("weight" in name) for name, each in start.weights.items()}
    weights = {name: each + noise[name] for name, each in start.weights.items()}
    return Policy(recipe.policy_settings(), weights, **start.design.model_dump())


@pytest.mark.parametrize("more", [{}, {"memory": 5, "layers": [4]}], ids=["linear", "recurrent"])
def test_ppo_sees_the_moves_that_the_workers_used_and_no_step_of_a_diverged_member(mine, more, monkeypatch):
    monkeypatch.setattr("lhopt_env.agents.episodes.NOISE", 1)
    settings = {"decisions": 7, "cohort_size": 30, "shape": "constant", "rule": "sgd", "open_share": 0}
    recipe = Recipe(task=[replace(find_task("mine.py:bowl"), lr=12.0)], **settings, **more)
    learner = Learner(recipe, policy := random_policy(recipe), Logger(None, []))
    episodes = Player(recipe, "cpu").play(policy, 0)
    starts = torch.zeros(len(episodes.moves))
    starts[np.cumsum(episodes.lengths) - episodes.lengths] = 1
    learner.policy.whiten(dict.fromkeys(("", "tensor."), torch.eye(len(policy.weights["centre"]) + 1)))
    means = learner.policy.means(torch.tensor(episodes.observations), starts)
    np.testing.assert_allclose(means.detach(), episodes.means, atol=1e-4)
    assert episodes.lengths.min() < 7 == episodes.lengths.max()
    assert episodes.lengths.sum() == len(episodes.moves)
    assert episodes.returns[episodes.lengths.argmin()] == episodes.returns.min()


def test_the_members_of_a_pair_explore_in_opposite_directions_and_keep_to_them(mine):
    recipe = Recipe(task=["mine.py:bowl"], decisions=3, cohort_size=400, actions=["lr", "momentum"])
    episodes = Player(recipe, "cpu").play(random_policy(recipe), 0)
    assert not episodes.moves[:3].any()
    np.testing.assert_array_equal(episodes.moves[3:6], episodes.means[3:6])
    noise = (episodes.moves - episodes.means)[6:].reshape(200, 2, 3, 3)
    np.testing.assert_allclose(noise[:, 0], -noise[:, 1], atol=1e-6)
    assert noise.std((0, 1, 2)) == pytest.approx([0.1, np.log(4 / 3) / 4, 0.2], rel=0.12)
    assert np.corrcoef(noise[:, 0, 1:, 2].ravel(), noise[:, 0, :-1, 2].ravel())[0, 1] == pytest.approx(0.6, abs=0.05)
    assert (np.diff(episodes.ahead.reshape(-1, 3)) < 0).all()


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("cost", [0, 2])
def test_the_decay_moves_only_on_repeated_data_and_the_accumulation_only_at_a_cost(make_task, repeats, cost):
    x = torch.randn(8 * (4 if repeats else 100), 6, generator=torch.Generator().manual_seed(0))
    task = make_task(train=Examples((x, x[:, :2]), 8), steps=80)
    recipe = Recipe(task=[task], cohort_size=2, update_costs=[cost], open_share=0)
    episodes = Player(recipe, "cpu").play(random_policy(recipe), 0)
    for part in (episodes.means, episodes.moves):
        assert part[:, :4].any(0).tolist() == [True, True, repeats, cost > 0]


def test_advantages_order_the_explorers_whatever_the_unit_and_one_wrecked_run():
    returns = np.array([0.5, 1.1, 1.0, 1.1, 1.3, 1.2, 1.05, -400])
    leads = advantages(returns)
    assert leads[:2].tolist() == [0, 0]
    assert leads[2:].argsort().tolist() == returns[2:].argsort().tolist()
    assert leads.sum() == pytest.approx(0, abs=1e-9)
    assert leads[3] - leads[2] > (leads[6] - leads[7]) / 12
    assert advantages(returns / 10 + 5) == pytest.approx(leads * 0.1**0.45, rel=1e-3)


def test_a_policy_that_wrecks_every_run_learns_from_the_member_with_no_moves(mine):
    recipe = Recipe(task=["mine.py:bowl"], decisions=3, cohort_size=4)
    learner = Learner(recipe, policy := random_policy(recipe), Logger(None, []))
    played = Player(recipe, "cpu").play(policy, 0)
    for number in range(3):
        learner.update([played._replace(returns=np.array([2.0, 0, 0, 0, 0, 0]))], 1, number)
    before, after = (each.act(played.observations[:3]) for each in (policy, learner.export("latest")))
    assert np.linalg.norm(after) < 0.9 * np.linalg.norm(before)


def test_a_reading_that_did_not_vary_in_training_does_not_change_the_moves(mine):
    recipe = Recipe(task=["mine.py:bowl"], decisions=3, cohort_size=8, open_share=0)
    learner = Learner(recipe, policy := neutral_policy(recipe), Logger(None, []))
    played = Player(recipe, "cpu").play(policy, 0)
    learner.calibrate([played])
    learner.update([played], 1, 0)
    trained, seen = learner.export("latest"), played.observations
    fixed = np.flatnonzero(seen.std(0)[: len(trained.layout.observers)] == 0)
    elsewhere = seen.copy()
    elsewhere[:, fixed] += 3
    assert len(fixed) and trained.act(seen).any()
    np.testing.assert_allclose(trained.act(elsewhere)[:, -1], trained.act(seen)[:, -1], atol=1e-3)


def test_one_wrecked_run_does_not_flatten_the_ranking():
    scores = standardise(np.array([1.0, 1.1, 1.2, 1.3, -4.6]))
    assert scores[-1] == WORST
    assert scores[3] - scores[0] > 1.5


@pytest.mark.parametrize("trouble", ["dies", pytest.param("hangs", marks=pytest.mark.slow)])
def test_a_lost_worker_is_replaced(mine, tiny, trouble, monkeypatch):
    call = workers.LocalWorker.call

    def timed_until_the_trouble(self, job, timeout):
        # Importing and compiling are left out, so that the limit can be short.
        call(self, workers.pack(standardise, [np.ones(3)]), None)
        return call(self, job, timeout if (mine / "trouble").exists() else None)

    monkeypatch.setattr(workers.LocalWorker, "call", timed_until_the_trouble)
    (mine / "trouble").touch()
    tally = train(out="run", episodes=64, timeout=4, **tiny | {"task": [f"mine.py:{trouble}"]})
    assert (tally.episodes, tally.lost_cohorts) == (64, 1)


def test_a_slow_cohort_holds_nobody_up(mine, tiny, monkeypatch):
    def submit(self, function, *arguments):
        job = workers.Future()
        # The first cohort never ends.
        if arguments[-1] > 0:
            job.set_result(function(*arguments))
        return job

    monkeypatch.setattr(workers.Workers, "submit", submit)
    monkeypatch.setattr(Training, "progress", property(lambda self: min(1, self.tally.cohorts / 8)))
    assert train(out="run", **tiny).episodes == 8 * 16


def test_cohorts_that_await_an_update_outlive_the_run(mine, tiny, in_process, monkeypatch):
    batches, save = [], Training.save

    def save_and_die(self):
        save(self)
        if self.tally.cohorts == 2:
            raise SystemExit

    monkeypatch.setattr(Training, "_learn", lambda self, batch: batches.append(list(batch)))
    train(out="whole", episodes=3 * 16, **tiny)
    monkeypatch.setattr(Training, "save", save_and_die)
    monkeypatch.setattr(Training, "_save_due", property(lambda self: self.tally.cohorts == 2))
    with pytest.raises(SystemExit):
        train(out="run", episodes=3 * 16, **tiny)
    monkeypatch.setattr(Training, "_save_due", False)
    train(out="run", resume=True, workers=1)
    np.testing.assert_equal(*batches)
    assert not torch.load("run/checkpoint.pt", weights_only=True)["pending"]


def test_an_error_in_a_users_task_keeps_its_traceback_and_leaves_no_run(mine):
    with pytest.raises(ValueError, match="my own mistake") as caught:
        main(["train", "--out", "run", "--task", "mine.py:raises", "--workers", "1"])
    assert "in my_loss" in str(caught.value.__cause__)
    assert not (mine / "run/checkpoint.pt").exists()


@pytest.mark.parametrize("how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_stopped_run_keeps_its_work_and_resumes(mine, in_process, how):
    # A shell that starts the tests in the background makes them, and so their children, ignore SIGINT.
    code = """if True:
        import signal, sys, lhopt_env.agents.train, lhopt_env.cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        lhopt_env.agents.train.CHECKPOINT_SECONDS = 0.2
        sys.exit(lhopt_env.cli.main())"""
    # A user's modules of these names must not get in the way of ours, in the learner or in its workers.
    for name in ("agents", "observers", "benchmarks"):
        (mine / f"{name}.py").touch()
    flags = ["--out", "run", "--task", "mine.py:bowl", "--workers", "1", "--decisions", "2", "--cohorts", "1"]
    process = subprocess.Popen([sys.executable, "-c", code, "train", *flags], start_new_session=True)
    while not (mine / "run/summary.json").exists():
        assert process.poll() is None
        time.sleep(0.1)
    with pytest.raises(FileExistsError, match="Another `lhopt train`"):
        train(out="run", resume=True)
    children = psutil.Process(process.pid).children()
    (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
    assert process.wait(60) == (130 if how == signal.SIGINT else -how)
    _, alive = psutil.wait_procs(children, 10)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert summary(mine / "run")["lost_cohorts"] == 0
    before = summary(mine / "run")["episodes"]
    assert main(["train", "--out", "run", "--resume", "--episodes", "24", "--workers", "1"]) == 0
    assert summary(mine / "run")["episodes"] >= before + 24 > 24


def test_a_memory_can_be_added_and_the_result_is_compared_with_its_start(mine, tiny, in_process, capsys, monkeypatch):
    monkeypatch.setattr(comparison, "SEEDS", 3)
    train(out="a", episodes=16, **tiny)
    flags = ["train", "--start-from", "a/policy.safetensors", "--task", "mine.py:bowls"]
    flags += ["--cohort-size", "16", "--cohorts", "1", "--workers", "1", "--memory", "4"]
    assert main([*flags, "--out", "same", "--episodes", "16", "--ppo-lr", "1e-30"]) == 0
    assert "no better than its start" in capsys.readouterr().out
    assert summary(mine / "same")["comparison"]["loss_ratio"] == pytest.approx(1, abs=1e-5)
    assert main([*flags, "--out", "more", "--episodes", "96"]) == 0
    assert "is better than its start" in capsys.readouterr().out
    assert Policy.load("more/policy.safetensors").weights["0.weight"][:, -4:].any()


def test_the_interval_of_a_comparison_is_students():
    gains = [0.3, -0.1, 0.2, 0.05]
    low, high = scipy.stats.ttest_1samp(gains, 0).confidence_interval()
    assert summarise(gains)["interval"] == pytest.approx(np.exp([-high, -low]))
    assert "it is worse" in verdict(summarise([-1, -1.1, -0.9]))


def test_cohorts_draw_their_rule_their_update_cost_and_whether_the_budget_is_hidden():
    recipe, rng = Recipe(other_rules=["adamw", "adamw", "muon"], update_costs=[0, 0, 0, 4]), np.random.default_rng(0)
    drawn = [{"rule": "shampoo"} | recipe.draw(rng) for _ in range(4000)]
    wanted = [("rule", "adamw", 0.2), ("rule", "muon", 0.1), ("update_cost", 4, 0.25), ("open_ended", True, 0.1)]
    for key, value, share in wanted:
        assert np.mean([each[key] == value for each in drawn]) == pytest.approx(share, abs=0.025)


def test_own_objects_reach_a_worker_and_are_asked_for_again(mine, capsys):
    own = ["--rule", "mine.py:rule", "--actions", "lr", "mine.py:action", "--observers", "progress", "mine.py:tracker"]
    flags = ["train", "--out", "run", "--episodes", "3", "--workers", "1"]
    assert main([*flags, *own, "--task", "mine.py:bowls=2", "mine.py:bowl", "--cohort-size", "3"]) == 0
    assert (mine / "applied").read_text() != str(os.getpid())
    assert make_plan({"out": "run", "resume": True}).settings.rule is torch.optim.RMSprop
    run = ["run", "mine.py:bowl", "--policy", "run/policy.safetensors"]
    assert main(run) == 2
    assert "your own 'RMSprop'" in capsys.readouterr().err
    with (mine / "mine.py").open("a") as file:
        file.write("def agent():\n    from lhopt_env import Policy\n")
        file.write("    return Policy.load('run/policy.safetensors', rule=rule, actions=action, observers=tracker)\n")
    references._run_file.cache_clear()
    assert main([*run[:-1], "mine.py:agent"]) == 0
    assert "strength" in capsys.readouterr().out


def test_objects_given_as_keywords_are_stored_by_name(mine, tiny, in_process):
    family = Family(lambda rng: find_task("mine.py:bowl"))
    own = {"task": {family: 2, "mine.py:flat": 1}, "observers": [Tracker("one", lambda seen: seen.run["progress"])]}
    train(out="run", episodes=16, **tiny | own)
    for missing in own:
        with pytest.raises(ValueError, match=f"Pass it again, as {missing}="):
            train(out="run", resume=True, **{key: own[key] for key in own.keys() - {missing}})
    assert train(out="run", resume=True, episodes=16, workers=1, **own).episodes == 32
    assert Policy.load("run/policy.safetensors", observers=own["observers"]).layout.observers == ["one"]


def test_a_policy_for_each_tensor_fits_a_larger_model(mine, tiny, in_process):
    train(out="run", episodes=16 * 9, **tiny)
    assert main(["run", "diabetes-mlp", "--policy", "run/policy.safetensors"]) == 0
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    optimizer = LHOpt(model, 8, policy="run/policy.safetensors")
    for _ in range(8):
        model(torch.ones(2)).square().sum().backward()
        optimizer.step()
    moves = optimizer.history[0]["moves"]
    assert len(moves) == 1 + 6
    assert np.ptp(moves[1:]) > 0
