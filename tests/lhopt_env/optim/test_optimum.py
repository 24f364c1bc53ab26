"""Under default settings a run finds the optimum of its loss, survives bad gradients, and leaves idle weights alone."""

import copy
from contextlib import nullcontext
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.optim.core import InnerOptimizer

RULES = {
    "shampoo": {},
    "muon": {"rule": "muon"},
    "adamw": {"rule": "adamw"},
    "sgd": {"rule": "sgd", "policy": None},
    "torch": {"rule": torch.optim.Adam, "policy": None, "lr": 0.01},
}
KINDS = ("budget", "open-ended", "validated", "resumed")
# Each rule and each kind of run, with the default rule in all of them.
CASES = [("shampoo", kind) for kind in KINDS] + list(zip(list(RULES)[1:], KINDS[::-1], strict=True))


def network(inputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


def run(model, loss, steps, rule="shampoo", kind="budget", validate=None, **settings):
    """Leaves the weights that the run's user would take in the model."""

    def make():
        keywords = {"validate": validate, "validation_share": 1} if kind == "validated" else {}
        return LHOpt(model, None if kind == "open-ended" else steps, **RULES[rule] | keywords | settings)

    optimizer = make()
    for step in range(steps):
        if kind == "resumed" and step == steps // 3:
            state, optimizer = copy.deepcopy(optimizer.state_dict()), make()
            optimizer.load_state_dict(state)
        loss(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    with optimizer.averaged() if kind == "open-ended" else nullcontext():
        weights = copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    return optimizer


def share_of_positives(rule, kind, **settings):
    """One batch in ten is a positive, and has nine times the gradient of the others at the optimum."""
    model, x = network(), torch.ones(1, 3)

    def loss(label):
        return nn.functional.binary_cross_entropy_with_logits(model(x), torch.tensor([[label]]))

    run(model, lambda step: loss(float(step % 10 == 4)), 300, rule, kind, lambda: loss(0.1), **settings)
    return model(x).sigmoid().item()


@pytest.mark.parametrize(("rule", "kind"), CASES)
def test_rare_large_gradients_keep_their_weight(rule, kind):
    assert share_of_positives(rule, kind) == pytest.approx(0.1, rel=0.35)


@pytest.mark.parametrize("asked", [{"clipping": "relative"}, {"clipping": "normalise"}, {"grad_norm_clip": 1.5}])
def test_clipping_that_is_asked_for_still_takes_it(asked):
    assert share_of_positives("adamw", "budget", policy=None, **asked) < 0.03
    # The policy lowers its rate on this one repeated example, and so gets less far towards zero.
    assert share_of_positives("adamw", "budget", **asked) < 0.05


FAULTS = {
    "a corrupt batch": lambda step: 1e8 if step == 30 else 1,
    "corrupt batches that recur": lambda step: 1e8 if step % 15 == 7 else 1,
    "a burst, and one more later": lambda step: 1e8 if step in (20, 21, 22, 23, 24, 50) else 1,
    "a huge first gradient": lambda step: 1e12 if step == 0 else 1,
    "a scale that falls": lambda step: 1e-6 if step >= 20 else 1,
    "a scale that rises": lambda step: 1e6 if step >= 20 else 1,
}


@pytest.mark.parametrize("rule", ["shampoo", "adamw", "sgd"])
def test_bad_gradients_cost_little(rule):
    x = torch.randn(100, 32, 3, generator=torch.Generator().manual_seed(0))

    def final(factor, **settings):
        model = network()

        def loss(batch):
            return (model(batch) - batch.sin().sum(-1, keepdim=True)).square().mean()

        run(model, lambda step: factor(step) * loss(x[step]), len(x), rule, **settings)
        return loss(x).item()

    # Between a clean run, and one in which the huge first gradient stalls the rule.
    limit = (final(lambda _: 1) * final(FAULTS["a huge first gradient"], clipping="none")) ** 0.5
    assert {name: loss for name, factor in FAULTS.items() if (loss := final(factor)) > limit} == {}


@pytest.mark.parametrize("clipping", [None, "none"])
def test_a_gradient_that_returns_after_vanishing_leaves_the_weights_finite(clipping):
    model = network()
    optimizer = LHOpt(model, 100, rule="shampoo", policy=None, clipping=clipping)
    for scale in [1e17] * 12 + [1e-17] * 12 + [1e17] * 12:
        (scale * model(torch.randn(4, 3)).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert nn.utils.parameters_to_vector(model.parameters()).isfinite().all()


@pytest.mark.parametrize(("rule", "kind"), CASES)
def test_a_weight_that_has_had_no_gradient_does_not_move(rule, kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 8), *network(8))
    table, matrix, learning = model[0].weight, model[3].weight, torch.rand(8, 8) < 0.5
    matrix.register_hook(lambda gradient: gradient * learning)
    before = copy.deepcopy(model)

    def loss(step=0):
        return (model(torch.arange(9)) - 1).square().mean()

    run(model, loss, 30, rule, kind, loss)
    assert torch.equal(table[9:], before[0].weight[9:])
    assert torch.equal(matrix != before[3].weight, learning)
    assert (table[:9] != before[0].weight[:9]).all()


def test_a_decay_that_the_user_sets_reaches_idle_weights_too():
    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 1))
    before = model[0].weight.detach().clone()
    settings = {"policy": None, "rule": "shampoo", "lr": 0.1, "weight_decay": 0.5, "shape": "constant"}
    run(model, lambda _: model(torch.arange(2)).sum(), 5, **settings)
    torch.testing.assert_close(model[0].weight[2:], before[2:] * 0.95**5)


def test_a_population_leaves_idle_weights_alone(make_task):
    def model():
        return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 2))

    def loss(model, batch):
        return (model(batch[0] * (torch.arange(6) < 4)) - batch[1]).square().mean()

    envs = gym.make_vec("LHOpt-v2", 2, task=make_task(model=model, loss=loss, steps=30), compile=False)
    with mock.patch.object(InnerOptimizer, "step", autospec=True, side_effect=InnerOptimizer.step) as stepped:
        envs.reset(seed=0)
    weights = stepped.call_args.args[0].params[0].weight.view(2, 12, 6)
    before = weights.clone()
    envs.action_space.seed(0)
    for _ in range(8):
        envs.step(envs.action_space.sample())
    assert (weights != before).any(1).tolist() == [[True] * 4 + [False] * 2] * 2


@pytest.mark.parametrize(
    ("start", "settings", "slow"),
    [
        (lambda: 0.4 * torch.randn(300, 16), {}, True),
        (lambda: 0.1 * torch.randn(300, 2) @ torch.randn(2, 16), {}, True),
        (lambda: 0.4 * torch.randn(300, 16), {"protect_pretrained": False}, False),
        (lambda: 0.4 * torch.randn(300, 16), {"lr": 0.02}, False),
        (lambda: torch.randn(300, 16), {}, False),
        (lambda: 0.02 * torch.randn(300, 16), {}, False),
    ],
)
def test_pretrained_vectors_under_new_layers_stay_near_the_rows_that_are_never_met(start, settings, slow):
    torch.manual_seed(0)
    vectors, labels = start(), torch.randint(3, (300,))
    table = nn.Embedding.from_pretrained(vectors.clone(), freeze=False)
    model = nn.Sequential(table, nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 3))
    run(model, lambda _: nn.functional.cross_entropy(model(torch.arange(300)), labels), 30, **settings)
    moved = ((table.weight - vectors).norm() / vectors.norm()).item()
    # Adam moves a weight by about its rate at most, and the ceiling is 0.02 RMS / sqrt(width).
    assert (moved < 30 * 0.02 / np.sqrt(16)) == slow
