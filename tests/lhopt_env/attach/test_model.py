"""What a loop does to its model is followed, and nothing of ours stays on it."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from lhopt_env import LHOpt

X = torch.randn(300, 8, 6, generator=torch.Generator().manual_seed(0))
RULES = [{}, {"rule": "adamw"}, {"rule": torch.optim.Adam, "policy": None, "lr": 0.01}]


def begin(steps=None, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 1)).to(dtype)
    return model, LHOpt(model, steps, **settings)


def train(model, optimizer, steps, after=lambda: None):
    for x in X[optimizer.steps : optimizer.steps + steps].to(model[-1].weight.dtype):
        (model(x) - x.sin().sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after()


def averaged(model, optimizer):
    with optimizer.averaged():
        return copy.deepcopy(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("start", [0, 20])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_the_average_obeys_masks_and_clamps(rule, start, dtype):
    model, optimizer = begin(dtype=dtype, **rule)
    kept = torch.rand(12, 6) < 0.9

    def constrain():
        model[0].weight.data.mul_(kept)
        model[3].weight.data.clamp_(-0.0625, 0.0625)

    train(model, optimizer, start)
    train(model, optimizer, 10, constrain)
    average = averaged(model, optimizer)
    assert not average[0].weight[~kept].any()
    assert average[3].weight.abs().max() <= 0.0625
    assert not torch.equal(average[0].weight, model[0].weight)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("later", [0, 3])
def test_the_average_begins_again_from_weights_that_were_loaded(later, resumed):
    model, optimizer = begin(policy=None)
    first = copy.deepcopy(model.state_dict())
    train(model, optimizer, 80)
    if resumed:
        state, optimizer = optimizer.state_dict(), LHOpt(model, policy=None)
        optimizer.load_state_dict(state)
    model.load_state_dict(first)
    seen = [copy.deepcopy(model.state_dict())]
    train(model, optimizer, later, lambda: seen.append(copy.deepcopy(model.state_dict())))
    shares = torch.tensor([0, 1, 2**7 - 1, 3**7 - 2**7]) / 3**7 if later else torch.ones(1)
    for name, found in averaged(model, optimizer).state_dict().items():
        own = sum(share * each[name] for share, each in zip(shares, seen, strict=True))
        expected = own if name.endswith(("weight", "bias")) else seen[-1][name]
        # A tensor that the load moves by less than a thousandth of its size keeps its average.
        torch.testing.assert_close(found, expected, atol=1e-3 * expected.abs().max().item(), rtol=0)


def test_a_layer_that_was_frozen_keeps_its_weights_in_the_average():
    model, optimizer = begin()
    train(model, optimizer, 20)
    model[0].requires_grad_(False)
    train(model, optimizer, 1)
    average = averaged(model, optimizer)
    assert torch.equal(average[0].weight, model[0].weight)
    assert not torch.equal(average[3].weight, model[3].weight)


def test_pruning_comes_and_goes_in_mid_run():
    model, optimizer = begin()
    train(model, optimizer, 3)
    prune.l1_unstructured(model[0], "weight", 0.5)
    train(model, optimizer, 3)
    optimizer.report(1.0)
    prune.remove(model[0], "weight")
    train(model, optimizer, 3)
    optimizer.report(2.0)
    last = copy.deepcopy(model.state_dict())
    optimizer.total_steps = 9
    torch.testing.assert_close(model.state_dict(), last, rtol=0, atol=0)


@pytest.mark.parametrize("given", [lambda model: model, lambda model: model.parameters()], ids=["model", "parameters"])
def test_an_invalid_step_poisons_no_buffer_whatever_its_size_or_age(given):
    def add(module, name, size):
        module.register_buffer(name, torch.zeros(size))
        module.register_forward_pre_hook(lambda _, inputs: (getattr(module, name).data.add_(inputs[0].mean()), None)[1])

    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    add(model[0], "book", 2**17)
    optimizer = LHOpt(given(model), 10)
    train(model, optimizer, 2)
    add(model[2], "late", 3)
    train(model, optimizer, 2)
    before = copy.deepcopy(model.state_dict())
    model(X[0] * math.nan).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def hooks_on(model):
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_load_state_dict_post_hooks")
    on_modules = sum(len(getattr(module, kind)) for module in model.modules() for kind in kinds)
    return on_modules + sum(len(each._post_accumulate_grad_hooks or ()) for each in model.parameters())


@pytest.mark.parametrize("steps", [1, 6])
def test_a_finished_run_leaves_no_hook_and_takes_them_up_again_if_it_goes_on(steps):
    model, optimizer = begin(steps, policy=None, observers=["activations", "log-passes"], debug=True)
    train(model, optimizer, steps - 1)
    assert hooks_on(model) > 0
    train(model, optimizer, 1)
    assert hooks_on(model) == 0
    optimizer.load_state_dict(optimizer.state_dict())
    assert hooks_on(model) == 0
    optimizer.total_steps = 100
    assert hooks_on(model) > 0


def test_an_open_ended_model_is_free_of_hooks_inside_the_average_and_once_its_data_proves_fresh():
    model, optimizer = begin(rule="adamw")
    train(model, optimizer, 5)
    with optimizer.averaged():
        assert hooks_on(model) == 0
    assert hooks_on(model) > 0
    train(model, optimizer, 245)
    assert hooks_on(model) == 0
