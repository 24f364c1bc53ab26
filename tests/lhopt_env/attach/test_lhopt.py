import copy
import io
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import InvalidGradientError, LHOpt
from lhopt_env.policy.settings import RULE_NAMES
from lhopt_env.tasks.job import Job


def train(job, optimizer, steps, pass_loss=True):
    for _ in range(steps):
        loss = job.loss(job.next_batch())
        loss.backward()
        optimizer.step(loss=loss if pass_loss else None)
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(job.model.parameters()).detach()


def with_batch_norm():
    return nn.Sequential(nn.Linear(6, 12, bias=False), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 2))


@pytest.mark.parametrize("update_cost", [0, 2])
@pytest.mark.parametrize("rule", RULE_NAMES)
def test_the_loop_the_environment_and_the_population_follow_one_trajectory(make_task, make_policy, rule, update_cost):
    task, policy = make_task(steps=90, fault_rate=0.15), make_policy(rule=rule, decisions=10)
    job = Job(task, 5)
    optimizer = LHOpt(job.model, task.steps, policy=policy, update_cost=update_cost)
    while not optimizer.finished:
        train(job, optimizer, 1)
    env = policy.make_env(task=task, update_cost=update_cost)
    envs = gym.make_vec("LHOpt-v2", 2, task=task, update_cost=update_cost, **policy.settings)
    observation, stacked = env.reset(seed=5)[0], envs.reset(seed=4)[0]
    for entry in optimizer.history:
        np.testing.assert_allclose(observation, list(entry["observation"].values()), atol=2e-3)
        np.testing.assert_allclose(stacked[1], observation, atol=2e-3)
        observation, _, done, _, info = env.step(policy.predict(observation)[0])
        stacked, *_, infos = envs.step(policy.predict(stacked)[0])
    assert done
    assert len({entry["hyperparameters"]["lr"] for entry in optimizer.history}) == 10
    assert info["validation_loss"] == pytest.approx(job.validate(), rel=1e-4)
    assert infos["validation_loss"][1] == pytest.approx(job.validate(), rel=1e-4)
    assert info["skipped_steps"] == optimizer.skipped_steps > 0


@pytest.mark.parametrize("stop", [0, 1, 14, 37])
@pytest.mark.parametrize("rule", RULE_NAMES)
def test_a_state_dict_resumes_bit_for_bit(make_task, make_policy, rule, stop):
    def begin():
        job = Job(make_task(model=with_batch_norm, fault_rate=0.1), 0)
        return job, LHOpt(job.model, 60, policy=make_policy(rule=rule, decisions=6), accumulation=3)

    whole_job, whole = begin()
    expected = train(whole_job, whole, 60)
    job, first = begin()
    train(job, first, stop)
    file = io.BytesIO()
    torch.save({"model": job.model.state_dict(), "optimizer": first.state_dict()}, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    other, second = begin()
    second.load_state_dict(saved["optimizer"])
    other.model.load_state_dict(saved["model"])
    job.model = other.model
    assert torch.equal(train(job, second, 60 - stop), expected)
    assert torch.equal(job.model[1].running_mean, whole_job.model[1].running_mean)
    assert second.history == whole.history


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_goes_on_as_the_original(make_task, clone):
    job, twin = Job(make_task(), 0), Job(make_task(), 0)
    optimizer = LHOpt(job.model, 60)
    train(job, optimizer, 15)
    for _ in range(15):
        twin.next_batch()
    twin.model, copied = clone((job.model, optimizer))
    assert torch.equal(train(twin, copied, 20), train(job, optimizer, 20))


@pytest.mark.parametrize("rule", ["adamw", "muon", "shampoo"])
def test_shipped_policies_need_no_loss_and_mind_neither_its_sign_nor_its_unit(make_task, rule):
    task, results = make_task(), []
    shifted = make_task(loss=lambda model, batch: 1024 * task.loss(model, batch) - 1e4)
    for which, pass_loss in ((task, True), (task, False), (shifted, True)):
        job = Job(which, 0)
        results.append(train(job, LHOpt(job.model, 60, rule=rule), 60, pass_loss))
    assert torch.equal(results[0], results[1])
    torch.testing.assert_close(results[0], results[2], atol=1e-3, rtol=0)


def test_a_closure_is_called_with_gradients_on_and_its_loss_recorded(make_task):
    job, losses = Job(make_task(), 0), []
    optimizer = LHOpt(job.model, 66)

    def closure():
        optimizer.zero_grad()
        losses.append(job.loss(job.next_batch()))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert optimizer.step(closure) is losses[0]
        optimizer.step(closure)
    assert optimizer.history[0]["loss"] == pytest.approx((losses[0] + losses[1]).item() / 2)


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.twice = nn.Embedding(10, 4, sparse=True), nn.Linear(4, 4)
        self.again = self.twice
        self.conv = nn.Conv2d(4, 4, 2).to(memory_format=torch.channels_last)
        self.scalar, self.empty = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.empty(0, 3))
        self.five = nn.Parameter(torch.randn(1, 2, 3, 2, 2))
        self.waves = nn.Parameter(torch.randn(3, 3, dtype=torch.cfloat))
        self.wide = nn.Parameter(torch.randn(3, 3, dtype=torch.float64))
        self.sometimes, self.never, self.frozen = (nn.Parameter(torch.ones(3, 3)) for _ in range(3))
        self.frozen.requires_grad_(False)

    def forward(self, step):
        x = self.again(self.twice(self.table(torch.arange(4)))).view(1, 4, 2, 2)
        parts = [self.conv(x), self.scalar, self.five, self.waves.abs(), self.wide, self.frozen]
        return sum(p.square().mean() for p in parts + [self.sometimes] * (step % 3 == 0)) + self.empty.sum()


@pytest.mark.parametrize("as_model", [True, False])
@pytest.mark.parametrize("rule", RULE_NAMES)
def test_every_kind_of_parameter(make_policy, rule, as_model):
    torch.manual_seed(0)
    model = Zoo()
    before = copy.deepcopy(model.state_dict())
    optimizer = LHOpt(model if as_model else model.parameters(), 40, policy=make_policy(rule=rule), accumulation=2)
    for step in range(40):
        if step == 20:
            assert torch.equal(model.frozen, before["frozen"])
            model.frozen.requires_grad_(True)
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [name for name, now in model.state_dict().items() if torch.equal(now, before[name])] == ["empty", "never"]
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_groups_start_at_their_own_rates_keep_their_decay_and_can_be_added(make_policy):
    slow, fast, decayed, late = (nn.Parameter(torch.ones(3)) for _ in range(4))
    groups = [
        {"params": [slow], "lr": 1e-3},
        {"params": [fast], "lr": 1e-2},
        {"params": [decayed], "weight_decay": 0.5},
    ]
    policy = make_policy(actions=["weight-decay"], tensor_actions=[])
    optimizer = LHOpt(groups, 66, policy=policy, shape="constant", lr=0.1)
    for step in range(10):
        if step == 6:
            optimizer.add_param_group({"params": [late], "lr": 0.05})
        slow.grad, fast.grad, decayed.grad, late.grad = torch.ones(3), torch.ones(3), torch.zeros(3), torch.zeros(3)
        if step >= 6:
            late.grad += 0.1
        optimizer.step()
    found = [parameter[0].item() for parameter in (slow, fast, decayed, late)]
    assert found == pytest.approx([1 - 0.01, 1 - 0.1, 0.95**10, 1 - 0.2], rel=1e-3)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([1e-3, 1e-2, 0.1, 0.05])


def test_an_invalid_step_leaves_no_trace_and_too_many_raise(make_task):
    job = Job(make_task(model=with_batch_norm), 0)
    optimizer = LHOpt(job.model, 600, max_consecutive_invalid=2, accumulation=4, policy=None)
    train(job, optimizer, 6)

    def everything():
        state = [t for tensors in optimizer.state.values() for t in tensors.values()]
        return torch.cat([t.flatten().double() for t in (*job.model.state_dict().values(), *state)])

    def poisoned():
        job.model(torch.full((4, 6), torch.nan)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    before = everything()
    for _ in range(2):
        optimizer.start_epoch()
        poisoned()
        poisoned()
    with pytest.raises(InvalidGradientError, match="3 steps in a row"):
        poisoned()
    assert optimizer.skipped_steps == 5
    assert torch.equal(everything(), before)


def test_a_loop_that_outlasts_its_budget_gets_one_warning_and_goes_on(make_task):
    job = Job(make_task(), 0)
    optimizer = LHOpt(job.model, 100)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        at_the_end = train(job, optimizer, 100)
    loss = job.validate()
    with pytest.warns(UserWarning, match="outlasted total_steps=100") as caught:
        assert not torch.equal(train(job, optimizer, 100), at_the_end)
    assert len(caught) == 1
    assert job.validate() < 1.1 * loss
    assert len(optimizer.plot().axes) == 1 + len(optimizer.settings.actions)


def test_a_loop_that_ignores_the_cost_of_updates_is_told_where_its_budget_went(make_task):
    job = Job(make_task(), 0)
    with pytest.warns(UserWarning, match="total_steps=40, of which each update used update_cost=4"):
        train(job, LHOpt(job.model, 40, update_cost=4), 40)


@pytest.mark.parametrize("rule", ["adamw", "muon", "shampoo"])
def test_the_state_is_at_most_one_and_a_half_times_adamws(rule):
    model = nn.Sequential(nn.Linear(32, 300), nn.Linear(300, 900), nn.Linear(900, 4))
    optimizer, weights = LHOpt(model, 50, rule=rule), sum(p.numel() for p in model.parameters())
    for _ in range(6):
        model(torch.randn(4, 32)).square().mean().backward()
        optimizer.step()
        kept = [t.nbytes for state in optimizer.state.values() for name, t in state.items() if name != "accumulated"]
        assert 0 < sum(kept) <= 1.5 * 8 * weights


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"total_steps": 0}, "total_steps must be a whole number"),
        ({"total_steps": 10**12}, "over the limit"),
        ({"lr": -1.0}, "'lr' cannot be -1.0"),
        ({"weight_decai": 0.1}, "Did you mean 'weight_decay'"),
        ({"total_step": 10}, "Did you mean 'total_steps'"),
        ({"validate": lambda model: 0.0}, "validate is called with no arguments.*'model'"),
        ({"rule": "adam"}, "Did you mean 'adamw'"),
        ({"rule": "sgd"}, "No policy is shipped for the rule 'sgd'"),
        ({"rule": "adamw", "policy": "muon"}, "trained with rule='muon'"),
        ({"params": nn.ReLU()}, "nothing to train"),
        ({"params": nn.Linear(2, 2).requires_grad_(False)}, "nothing to train"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        LHOpt(**{"params": nn.Linear(2, 2), "total_steps": 10} | arguments)


def test_a_state_from_elsewhere_is_refused():
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="not saved by LHOpt"):
        LHOpt(model, 10).load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())
    with pytest.raises(ValueError, match="total_steps=20"):
        LHOpt(model, 10).load_state_dict(LHOpt(model, 20).state_dict())
