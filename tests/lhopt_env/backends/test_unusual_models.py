"""A population gives each member what a single environment would, whether it stacks or falls back."""

import dataclasses
import itertools
import random
import types
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader, default_collate

from lhopt_env import Family, Task
from lhopt_env.backends import stacked, tracing, vmap
from lhopt_env.backends.description import describe

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
ROWS = list(zip(X, X.sin().sum(1, keepdim=True), strict=True))


class Net(nn.Module):
    """`prepare(net)` ends the constructor, and `middle(net, hidden)` stands between the two layers."""

    def __init__(self, prepare, middle):
        super().__init__()
        self.a, self.b, self.middle = nn.Linear(4, 4), nn.Linear(4, 1), middle
        self.mean = nn.Buffer(torch.zeros(4))
        prepare(self)

    def forward(self, x):
        return self.b(self.middle(self, self.a(x).tanh()))


def error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def task_of(prepare=lambda net: None, middle=lambda net, h: h, loss=error, collate=None, held=None):
    train = DataLoader(ROWS, 6, shuffle=True, collate_fn=collate)
    return Task(partial(Net, prepare, middle), loss, train, held, steps=9)


def keeping(make):
    return lambda net: setattr(net, "kept", make(net))


def adding(extra):
    return lambda rows: [*default_collate(rows), extra(rows)]


def assign_buffer(net, h):
    if net.training:
        net.mean = 0.5 * net.mean + h.detach().mean(0)
    return h - net.mean


def change_buffer_in_validation_too(net, h):
    return h - net.mean.lerp_(h.detach().mean(0), 0.5).clone()


def assign_buffer_data(net, h):
    net.mean.data = 0.5 * net.mean + h.detach().mean(0)
    return h - net.mean


def carry_state(net, h):
    h = h + net.kept.mean(0)
    net.kept = h.detach()
    return h


def auxiliary(net, h):
    net.penalty = h.square().mean()
    return h


def clamp_late(net, h):
    net.b.weight.data.clamp_(-0.51, 0.51)
    return h


def clamp_without_grad(net, h):
    with torch.no_grad():
        net.b.weight.clamp_(-0.51, 0.51)
    return h


def count_deep(net, h):
    net.kept["a"][0].calls += 1
    return h * (2 if net.kept["a"][0].calls > 7 else 1)


def hook_activation(net, h):
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient * torch.arange(4))
    return h


def share_memory(net):
    net.b.weight.data = net.a.weight.data[:1]


def halve(parameter):
    parameter.grad[:2] = 0


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@dataclasses.dataclass
class Box:
    x: torch.Tensor
    y: torch.Tensor


STACKS = {
    "assigned buffer": task_of(middle=assign_buffer),
    "constant tensor": task_of(keeping(lambda n: torch.arange(4.0)), lambda n, h: h * n.kept),
    "auxiliary loss": task_of(middle=auxiliary, loss=lambda m, b: error(m, b) + m.penalty, held=[ROWS[0]]),
    "activation hook": task_of(middle=hook_activation),
    "forward hook": task_of(lambda n: n.a.register_forward_hook(lambda module, x, y: 2 * y)),
    "own backward": task_of(middle=lambda n, h: Reverse.apply(h)),
    "pruned": task_of(lambda n: prune.random_unstructured(n.a, "weight", 0.5)),
    "one_hot": task_of(middle=lambda n, h: h * F.one_hot(h.argmax(1), 4)),
    "constant in the batch": task_of(collate=adding(lambda rows: 2.0), loss=lambda m, b: error(m, b) * b[2]),
    "shuffled validation": task_of(held=DataLoader(ROWS, 9, shuffle=True, drop_last=True)),
}
FALLS_BACK = {
    "gradient hook": task_of(lambda n: n.a.weight.register_hook(lambda g: g.clamp(-9, 9))),
    "accumulation hook": task_of(lambda n: n.a.bias.register_post_accumulate_grad_hook(halve)),
    "permutation": task_of(keeping(lambda n: torch.randperm(4)), lambda n, h: h[:, n.kept]),
    "nested tensor": task_of(keeping(lambda n: {"a": [torch.randn(4)]}), lambda n, h: h * n.kept["a"][0]),
    "array": task_of(keeping(lambda n: torch.randn(4).numpy()), lambda n, h: h * torch.from_numpy(n.kept)),
    "closure": task_of(keeping(lambda n: (lambda k: lambda h: h * k)(random.random())), lambda n, h: n.kept(h)),
    "drawn activation": task_of(keeping(lambda n: random.choice([torch.sin, F.relu, F.elu])), lambda n, h: n.kept(h)),
    "listed parameter": task_of(keeping(lambda n: [n.a.weight]), loss=lambda m, b: error(m, b) + m.kept[0].sum() / 1e5),
    "view of a buffer": task_of(keeping(lambda n: n.mean[:1]), lambda n, h: h + n.kept + n.mean.add_(1).sum() * 0),
    "buffer in validation": task_of(middle=change_buffer_in_validation_too, held=[default_collate(ROWS)]),
    "buffer's data": task_of(middle=assign_buffer_data),
    "carried state": task_of(keeping(lambda n: torch.zeros(1, 4)), carry_state),
    "clamped data": task_of(middle=clamp_late),
    "clamped weight": task_of(middle=clamp_without_grad),
    "shared memory": task_of(share_memory),
    "deep counter": task_of(keeping(lambda n: {"a": [types.SimpleNamespace(calls=0)]}), count_deep),
    "iterator": task_of(keeping(lambda n: itertools.count()), lambda n, h: h * (1 + (next(n.kept) > 7))),
    "own generator": task_of(keeping(lambda n: np.random.default_rng(0)), lambda n, h: h * n.kept.random()),
    "mask": task_of(loss=lambda m, b: (m(b[0]) - b[1])[b[1] > 0].square().sum()),
    "index": task_of(middle=lambda n, h: h * range(1, 5)[h[0].argmax()]),
    "batch in place": task_of(loss=lambda m, b: error(m, [b[0].clamp_(-1, 1), b[1]])),
    "number": task_of(collate=adding(lambda rows: abs(float(rows[0][1]))), loss=lambda m, b: error(m, b) * b[2]),
    "array batch": task_of(collate=adding(lambda rows: rows[0][0].numpy()), loss=lambda m, b: error(m, b) * b[2][0]),
    "object": task_of(collate=lambda rows: Box(*default_collate(rows)), loss=lambda m, b: error(m, [b.x, b.y])),
    "spectral norm": task_of(lambda n: parametrizations.spectral_norm(n.a)),
    "float64": task_of(lambda n: n.double(), loss=lambda m, b: error(m, [t.double() for t in b])),
}


def final_losses(envs, seed):
    envs.reset(seed=seed)
    return envs.step([envs.neutral_action] * envs.num_envs)[4]["validation_loss"]


def single_losses(task, seeds):
    env = gym.make("LHOpt-v2", task=task, decisions=1, lr=0.1)
    return [(env.reset(seed=seed), env.step(env.unwrapped.neutral_action))[1][4]["validation_loss"] for seed in seeds]


@pytest.mark.parametrize("name", STACKS | FALLS_BACK)
def test_each_member_equals_a_single_environment(name):
    task = (STACKS | FALLS_BACK)[name]
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = final_losses(gym.make_vec("LHOpt-v2", 3, task=task, decisions=1, lr=0.1), seed=0)
    reasons = [str(warning.message) for warning in caught if "cannot be stacked" in str(warning.message)]
    assert bool(reasons) == (name in FALLS_BACK), reasons
    np.testing.assert_allclose(found[[0, 2]], single_losses(task, [0, 2]), rtol=1e-4)


class Weighted:
    """Its batches hold a number that changes only late."""

    def __iter__(self):
        return ([*default_collate(ROWS[step:][:6]), 1.0 + (step > 6)] for step in range(9))


@pytest.mark.filterwarnings("error:.*cannot be stacked")
def test_a_number_that_changes_late_is_read():
    task = dataclasses.replace(task_of(loss=lambda m, b: error(m, b) * b[2]), train=Weighted())
    found = final_losses(gym.make_vec("LHOpt-v2", 2, task=task, decisions=1, lr=0.1, shared=True), seed=0)
    np.testing.assert_allclose(found, single_losses(task, [0, 0]), rtol=1e-4)


def test_a_late_batch_that_leaves_a_parameter_out_is_reported():
    task = task_of(loss=lambda m, b: error(m, b) if b[2] == 1 else m.a(b[0]).square().mean())
    task = dataclasses.replace(task, train=Weighted())
    envs = gym.make_vec("LHOpt-v2", 2, task=task, decisions=1, lr=0.1)
    with pytest.warns(UserWarning, match="any longer: some parameters get no gradient"):
        final_losses(envs, seed=0)
    np.testing.assert_array_equal(final_losses(envs, seed=0), single_losses(task, [0, 1]))


def test_a_global_that_shares_its_name_with_an_attribute_is_not_read():
    script = {"mean": 0}
    exec("def loss(model, x): return model(x).mean() * scale", script)
    before = describe(script["loss"])
    script["mean"] = 1
    assert describe(script["loss"]) == before
    script["scale"] = 2
    assert describe(script["loss"]) != before


def test_a_value_that_the_user_changes_is_read():
    config = {"scale": 1.0}
    task = task_of(loss=lambda m, b: error(m, b) * config["scale"])
    envs = gym.make_vec("LHOpt-v2", 2, task=task, decisions=1, lr=0.1)
    before = final_losses(envs, seed=0)
    envs.reset(seed=0)
    config["scale"] = 100.0
    with pytest.warns(UserWarning, match="has changed"):
        during = envs.step([envs.neutral_action] * 2)[4]["validation_loss"]
    assert (during > 20 * before).all()
    np.testing.assert_allclose(final_losses(envs, seed=0), single_losses(task, [0, 1]), rtol=1e-4)


def test_a_users_family_is_traced_once_for_each_architecture(monkeypatch):
    def draw(rng):
        width, x = int(rng.integers(1, 3)), torch.randn(6, 4)
        return Task(lambda: nn.Linear(4, width), lambda model, x: model(x).square().mean(), [x], steps=3)

    traced = []
    monkeypatch.setattr(stacked, "trace", lambda *arguments: traced.append(1) or tracing.trace(*arguments))
    envs = gym.make_vec("LHOpt-v2", 2, task=Family(draw))
    for seed in range(8):
        envs.reset(seed=seed)
    assert len(traced) == 2


def test_a_stacked_pass_that_mixes_members_up_is_refused(monkeypatch):
    def reversed_members(*arguments):
        right = vmap.vectorise(*arguments)
        return lambda *tensors: [output.flip(0) for output in right(*tensors)]

    monkeypatch.setattr(stacked, "vectorise", reversed_members)
    with pytest.warns(UserWarning, match="differs from one member's"):
        gym.make_vec("LHOpt-v2", 2, task=task_of(), shared=True).reset(seed=0)


class NothingFused(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.gru, torch.lstm, torch.gru_cell, torch.lstm_cell)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.GRUCell, nn.LSTMCell])
def test_the_recurrent_layers_for_a_gpu_equal_torchs(kind):
    layer = kind(4, 3) if "Cell" in kind.__name__ else kind(4, 3, num_layers=2, bidirectional=True)
    state = layer(X[:3]) if "Cell" in kind.__name__ else layer(X[:3])[1]
    with tracing.unfused(), NothingFused(), tracing._Traceable(torch.device("cuda")):
        found = layer(X[3:6], state)
    torch.testing.assert_close(found, layer(X[3:6], state))
