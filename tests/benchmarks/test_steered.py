from dataclasses import replace
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
import torch

from lhopt_env import LHOpt, Policy
from lhopt_env.benchmarks.runs import Outcome, Run
from lhopt_env.benchmarks.steered import FixedAccumulation, Replay, average_moves, in_unit, train_lhopt
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.registry import find_task


def train(policy, **settings):
    task = replace(find_task("digits-mlp"), steps=60)
    return train_lhopt(task, Run("digits-mlp", "lhopt", settings, keywords=cloudpickle.dumps({"policy": policy})))[0]


@pytest.mark.parametrize("name", ["digits-conv", "docs-gru"])
def test_another_unit_changes_the_stored_weights_and_not_the_function(name):
    plain, scaled = Job(find_task(name), 0), Job(in_unit(find_task(name), 64.0), 0)
    for job in (plain, scaled):
        job.loss(job.next_batch()).backward()
    assert scaled.validate() == pytest.approx(plain.validate(), rel=1e-6)
    for weight, stored in zip(plain.model.parameters(), scaled.model.parameters(), strict=True):
        torch.testing.assert_close(stored, 64 * weight)
        torch.testing.assert_close(64 * stored.grad, weight.grad)


def made(*pairs):
    return Outcome(1.0, decisions=[{"progress": progress, "moves": moves} for progress, *moves in pairs])


def test_the_average_schedule_is_the_mean_of_log_multipliers_at_equal_progress():
    runs = [made((0.2, 1.0), (0.6, 1.0)), made((0.2, 0.0), (0.4, -1.0), (0.6, -1.0))]
    assert average_moves(runs, runs[0], SimpleNamespace(settings={"actions": ["lr"]})).tolist() == [[0.5], [-0.5]]


def test_each_tensor_gets_the_mean_move_of_all_tensors_of_all_models():
    policy = SimpleNamespace(settings={"actions": ["lr"], "tensor_actions": ["lr", "momentum"]})
    runs = [made((0.5, 1, 2, 10, 4, 30)), made((0.5, 3, 7, 40))]
    assert average_moves(runs, runs[0], policy).tolist() == [[2, 5, 30, 5, 30]]


def test_a_run_replayed_from_its_own_moves_ends_where_it_did(make_policy):
    # An average over the tensors would not be the run's own moves.
    policy = make_policy(decisions=6, tensor_actions=[])
    seeing = train(policy)
    moves = average_moves([seeing], seeing, policy)
    assert np.abs(moves).max() > 0.01
    assert train(Replay(policy.settings, moves)).loss == pytest.approx(seeing.loss, rel=1e-3)


def test_a_fixed_accumulation_stays_while_the_rate_moves(policy_file):
    rising = Replay(Policy.load(policy_file).settings, np.full((6, 4 + 6), 0.5))
    decisions = train(FixedAccumulation(rising), accumulation=2, update_cost=4.0).decisions
    assert {made["hyperparameters"]["gradient-accumulation"] for made in decisions} == {2}
    assert decisions[-1]["hyperparameters"]["lr"] > 2 * decisions[0]["hyperparameters"]["lr"]


def test_invalid_gradients_end_the_run_as_diverged(policy_file):
    assert train(Policy.load(policy_file), fault_rate=1.0).loss is None


def test_a_validated_run_ends_no_worse_than_any_validation_on_the_way(policy_file, monkeypatch):
    seen, validate = [], Job.validate
    monkeypatch.setattr(Job, "validate", lambda job: seen.append(validate(job)) or seen[-1])
    outcome = train(Policy.load(policy_file), validate=True)
    assert len(seen) > len(outcome.decisions) > 1
    assert outcome.loss == pytest.approx(min(seen))


@pytest.mark.parametrize(("planned", "told_at"), [(None, None), (None, 0.8), (0.5, 0.5)])
def test_runs_of_unknown_length_are_the_loops_that_a_user_would_write(planned, told_at):
    task = replace(find_task("digits-mlp"), steps=40)
    settings = {"planned": planned} | ({"told_at": told_at} if told_at else {})
    run = Run("digits-mlp", "lhopt", settings, budget=0.5, keywords=cloudpickle.dumps({"policy": None}))
    job = Job(task, 0)
    optimizer = LHOpt(job.model, planned and 10, policy=None)
    with job.randomness:
        for step in range(20):
            if step / 20 == told_at:
                optimizer.total_steps = 20
            job.loss(job.next_batch()).backward()
            optimizer.step()
            optimizer.zero_grad()
    with optimizer.averaged():
        assert train_lhopt(task, run)[0].loss == job.validate()
