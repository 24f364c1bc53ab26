"""Loading a state is all or nothing, and our hooks go with their owner."""

import copy
import gc
import json
from pathlib import Path

import pytest
import torch
from torch import nn

from lhopt_env import Agent, Guard, LHOpt


def begin(width=6, steps=40, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 2))
    return model, LHOpt(model, steps, **{"policy": None, "rule": "shampoo"} | settings)


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        (model(x) - x[:, :2]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def saved(**settings):
    model, optimizer = begin(**settings)
    train(model, optimizer, range(9))
    return copy.deepcopy(optimizer.state_dict())


def edited(change):
    state = saved()
    ours = state["param_groups"][0]["lhopt"]
    run = json.loads(ours["run"][0])
    change(run, state)
    ours["run"] = json.dumps(run), *ours["run"][1:]
    return state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: saved(width=5), r"0\.weight has shape \(5, 4\)"),
        (lambda: saved(rule="muon"), "rule='muon'"),
        (lambda: saved(actions=["lr"]), "actions="),
        (lambda: edited(lambda run, _: run["core"]["clipper"].pop("log_norm")), "lacks the entry 'log_norm'"),
        (lambda: edited(lambda run, _: run["core"].pop("clock")), "lacks the entry 'clock'"),
        (lambda: edited(lambda run, _: run["core"]["clock"].update(laps=[0])), "unknown entry 'laps'"),
        (lambda: edited(lambda run, _: run.pop("history")), "incomplete.*history"),
        (lambda: edited(lambda _, state: state["state"][0].pop("left_root")), "lacks the entry 'left_root'"),
        (lambda: edited(lambda _, state: state["param_groups"][0]["lhopt"].update(format=9)), "format 9"),
        (lambda: edited(lambda _, state: state["param_groups"][0]["params"].pop()), "groups of sizes"),
    ],
)
def test_a_refused_state_changes_nothing(state, message):
    state, (model, optimizer) = state(), begin()
    train(model, optimizer, range(5))
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert torch.equal(train(model, optimizer, range(5, 20)), train(*begin(), range(20)))


@pytest.mark.parametrize(
    "settings", [{"decisions": 3}, {"update_cost": 0.5}, {"decay": 0.1}, {"weight_decay": 0.3}, {"clipping": "value"}]
)
def test_a_state_brings_its_clock_and_settings_along(settings):
    (model, optimizer), (other, resumed) = begin(**settings), begin()
    train(model, optimizer, range(9))
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    assert torch.equal(train(other, resumed, range(9, 25)), train(model, optimizer, range(9, 25)))


def test_a_state_of_format_1_from_another_clock_is_refused():
    state = torch.load(Path(__file__).parents[2] / "released/first/state-1.pt", weights_only=True)["optimizer"]
    policy = Path(__file__).parents[2] / "released/first/policy-1.safetensors"
    with pytest.raises(ValueError, match="decisions=3"):
        LHOpt(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)), 60, policy=policy, decisions=3).load_state_dict(state)


class Counting(Agent):
    def reset(self):
        self.count = 0

    def act(self, observation):
        self.count += 1
        return [0.02 * self.count, 0, 0]

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_an_agents_memory_is_saved_and_the_users_hooks_see_the_whole_state():
    agent, seen = Counting(), []
    (model, optimizer), (other, resumed) = begin(policy=agent), begin(policy=agent)
    optimizer.register_state_dict_post_hook(lambda _, state: seen.append(state["param_groups"][0]["lhopt"]["format"]))
    resumed.register_load_state_dict_pre_hook(lambda _, state: seen.append(state["state"][0]["momentum"].shape))
    resumed.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.history)))
    train(model, optimizer, range(9))
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    assert seen == [7, (6, 4), len(optimizer.history)]
    assert torch.equal(train(other, resumed, range(9, 25)), train(model, optimizer, range(9, 25)))


def hooks_on(model):
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_load_state_dict_post_hooks")
    on_modules = sum(len(getattr(module, kind)) for module in model.modules() for kind in kinds)
    return on_modules + sum(len(each._post_accumulate_grad_hooks or ()) for each in model.parameters())


def test_hooks_do_not_pile_up_and_go_with_the_optimiser():
    model, optimizer = begin(observers=["activations", "log-passes"], debug=True)
    before = hooks_on(model)
    for _ in range(3):
        optimizer.load_state_dict(optimizer.state_dict())
    gc.collect()
    assert hooks_on(model) == before > 0
    del optimizer
    gc.collect()
    assert hooks_on(model) == 0


def test_a_guards_hooks_go_with_the_optimiser_that_it_guards():
    model = begin()[0]
    optimizer = torch.optim.SGD(model.parameters())
    Guard(model, optimizer, debug=True)
    gc.collect()
    assert hooks_on(model) > 0
    del optimizer
    gc.collect()
    assert hooks_on(model) == 0
