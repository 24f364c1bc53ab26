import gc
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lhopt_env import Task
from lhopt_env.env.run import Run

pytestmark = pytest.mark.filterwarnings("error:.*cannot be stacked")


def compare(settings, members=3, decisions=6, atol=2e-3, seed=10):
    """Plays random actions in a population and in single environments, over two episodes."""
    settings = {"decisions": decisions, "lr": 0.01} | settings
    stacked = gym.make_vec("LHOpt-v2", members, autoreset_mode="SameStep", **settings)
    singles = gym.vector.SyncVectorEnv([lambda: gym.make("LHOpt-v2", **settings)] * members, autoreset_mode="SameStep")
    np.testing.assert_allclose(stacked.reset(seed=seed)[0], singles.reset(seed=seed)[0], atol=atol)
    stacked.action_space.seed(0)
    for _ in range(decisions + 1):
        actions = stacked.action_space.sample()
        ours, theirs = stacked.step(actions), singles.step(actions)
        np.testing.assert_allclose(ours[0], theirs[0], atol=atol)
        np.testing.assert_allclose(ours[1], theirs[1], atol=atol / 10)
        assert np.array_equal(ours[2:4], theirs[2:4])
        assert ours[4].keys() == theirs[4].keys()
        for key in ("steps", "updates", "skipped_steps"):
            assert np.array_equal(ours[4][key], theirs[4][key])


@pytest.mark.parametrize("rule", ["adamw", "sgd", "muon", "shampoo"])
def test_members_match_single_environments_under_faults_and_update_costs(make_task, rule):
    actions = ["lr", "lr-2", "momentum-hidden", "gradient-accumulation", "adam-eps", "weight-decay", "grad-norm-clip"]
    compare({"task": make_task(steps=120), "rule": rule, "fault_rate": 0.1, "update_cost": 1.5, "actions": actions})


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.head = cell(2, 5, batch_first=True), nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.cell(x.view(-1, 3, 2))[0][:, -1])


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(1, 4, 2, padding=1, bias=False), nn.BatchNorm2d(4)
        self.second, self.head = nn.Conv2d(4, 3, (3, 2), stride=(1, 2), padding=(1, 0)), nn.Linear(9, 2)

    def forward(self, x):
        x = self.second(self.norm(self.first(x.view(-1, 1, 2, 3))).tanh_())
        return self.head(nn.functional.max_pool2d(x, (1, 2)).view(len(x), -1))


def attention():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 2)), nn.Linear(2, 8), layer, nn.Flatten(), nn.Linear(24, 2))


def partly_frozen():
    return nn.Sequential(nn.Linear(6, 8).requires_grad_(False), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


@pytest.mark.parametrize(
    "model", [lambda: Recurrent(nn.GRU), lambda: Recurrent(nn.LSTM), Convolutional, attention, partly_frozen]
)
def test_stock_layers_stack(make_task, model):
    data = make_task().train.dataset
    task = make_task(model=model, train=DataLoader(data, 10, shuffle=True), validation=[data[:20]], steps=24)
    compare({"task": task, "fault_rate": 0.1}, members=2, decisions=3, atol=5e-3)


def test_any_loader_stacks_even_with_batches_of_different_shapes(make_task):
    rows = [{"x": x, "y": y} for x, y in make_task().train.dataset]

    def collate(batch):
        return torch.utils.data.default_collate(batch[: random.randint(3, 4)])

    def loss(model, batch):
        return (model(batch["x"]) - batch["y"]).square().mean()

    compare(
        {"task": make_task(train=DataLoader(rows, 4, True, collate_fn=collate), validation=None, loss=loss, steps=30)}
    )


def test_a_named_language_model_matches():
    stacked, single = (
        gym.make_vec("LHOpt-v2", 2, task="docs-transformer"),
        gym.make("LHOpt-v2", task="docs-transformer"),
    )
    stacked.reset(seed=0), single.reset(seed=1)
    for _ in range(3):
        ours, theirs = stacked.step([stacked.neutral_action] * 2), single.step(stacked.neutral_action)
        np.testing.assert_allclose(ours[0][1], theirs[0], atol=2e-3)


def branching(model, batch):
    error = model(batch[0]) - batch[1]
    return error.abs().mean() if error.mean() > 0 else error.square().mean()


def noisy(model, batch):
    return (model(batch[0]) - batch[1] * random.random()).square().mean()


@pytest.mark.parametrize(("loss", "reason"), [(branching, "reads a tensor's value"), (noisy, "random numbers")])
def test_a_model_that_cannot_be_stacked_runs_one_by_one_and_says_so_once(make_task, loss, reason):
    with pytest.warns(UserWarning, match=f"one by one.*{reason}") as caught:
        compare({"task": make_task(loss=loss, steps=20)}, decisions=3, atol=0)
    assert sum("one by one" in str(warning.message) for warning in caught) == 1


class RandomFeatures(nn.Linear):
    def __init__(self):
        super().__init__(6, 2)
        self.mixing = torch.randn(6, 6)

    def forward(self, x):
        return super().forward(x @ self.mixing)


def test_a_random_tensor_that_is_no_buffer_is_not_shared_by_mistake(make_task):
    with pytest.warns(UserWarning, match="outside its parameters and buffers"):
        compare({"task": make_task(model=RandomFeatures, steps=10)}, members=2, decisions=2, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_agent_may_step_with_gradients_off(make_task, mode):
    task = make_task(steps=10)
    with mode():
        compare({"task": task}, members=2, decisions=2)


@pytest.mark.parametrize("stack", [True, False])
def test_a_diverged_member_starts_again_and_disturbs_nobody(make_task, stack):
    settings = {"task": make_task(steps=100), "decisions": 16, "lr": 0.1, "stack": stack, "autoreset_mode": "SameStep"}
    calm, reckless = (gym.make_vec("LHOpt-v2", 2, **settings) for _ in range(2))
    calm.reset(seed=0), reckless.reset(seed=0)
    neutral, paid, ended = calm.neutral_action, 0, None
    for decision in range(16):
        expected = calm.step([neutral, neutral])
        found = reckless.step([neutral, neutral if ended else np.eye(len(neutral))[0]])
        assert found[1][0] == pytest.approx(expected[1][0], abs=1e-4)
        paid += found[1][1] * (not ended)
        if found[2][1]:
            ended = decision
            assert found[4]["final_info"]["diverged"][1]
            assert not found[4]["diverged"][1]
            assert found[4]["hyperparameters"]["lr"][1] == 0.1
            assert found[4]["steps"][1] == 2
    assert 0 < ended < 15
    assert paid == pytest.approx(-np.log(100))
    assert (found[2].tolist(), found[3].tolist()) == ([True, False], [False, True])


def test_each_member_has_its_own_dropout_rate():
    def model():
        return nn.Sequential(nn.Dropout(0.3), nn.Linear(1, 1))

    # The share of zeros among the ones is the dropout rate.
    def loss(model, batch):
        return (model[0](batch) == 0).float().mean() + 0 * model[1](batch).sum()

    task = Task(model, loss, [torch.ones(5000, 1)], steps=8)
    envs = gym.make_vec("LHOpt-v2", 3, task=task, actions=["dropout"], tensor_actions=[], decisions=2)
    envs.reset(seed=0)
    np.testing.assert_allclose(envs.step([[-1], [0], [1]])[4]["loss"], [0.225, 0.3, 0.4], atol=0.02)


def test_the_episode_that_captures_a_graph_equals_a_later_one(make_task):
    task = make_task(model=lambda: nn.Sequential(nn.Dropout(0.3), nn.Linear(6, 2)), validation=None, steps=20)
    envs = gym.make_vec("LHOpt-v2", 2, task=task, decisions=1)
    first, second = ((envs.reset(seed=0), envs.step([envs.neutral_action] * 2))[1][1] for _ in range(2))
    assert np.array_equal(first, second)


def test_old_episodes_are_freed(make_task):
    envs = gym.make_vec("LHOpt-v2", 2, task=make_task(steps=4), decisions=1, autoreset_mode="SameStep")

    def alive_after(episodes):
        for _ in range(episodes):
            envs.step([envs.neutral_action] * 2)
        gc.collect()
        return sum(type(thing) in (Run, torch.Tensor) for thing in gc.get_objects())

    envs.reset(seed=0)
    assert alive_after(3) == alive_after(10)


def test_a_population_that_cannot_fit_is_refused_with_the_size_that_would(make_task):
    with pytest.raises(MemoryError, match=r"At most [\d,]+ members would fit"):
        gym.make_vec("LHOpt-v2", 1_000_000, task=make_task(model=lambda: nn.Linear(1000, 1000)))
    with pytest.raises(ValueError, match=r"shape \(10,\), not \(2, 10\)"):
        envs = gym.make_vec("LHOpt-v2", 2, task=make_task(), stack=False)
        envs.reset()
        envs.step(envs.neutral_action)
