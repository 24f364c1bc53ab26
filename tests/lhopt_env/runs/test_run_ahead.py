"""A stack whose books stay on its device. The CPU takes the same code as CUDA."""

from contextlib import contextmanager

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lhopt_env.runs.run import Run
from observers.trackers import DEFAULT_TRACKERS, REPEATS

aten = torch.ops.aten
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def normalised():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


@pytest.fixture
def task(make_task):
    """Its batches have one shape, which keeps capturing short."""
    train = DataLoader(make_task().train.dataset, 8, shuffle=True, drop_last=True)
    return make_task(model=normalised, train=train, validation=None, steps=90)


def play_beside(ours, theirs, decisions=6, members=4, atol=1e-4, restarts=False):
    ours, theirs = (gym.make_vec("LHOpt-v0", members, decisions=decisions, **each) for each in (ours, theirs))
    np.testing.assert_allclose(ours.reset(seed=3)[0], theirs.reset(seed=3)[0], atol=atol)
    ours.action_space.seed(0)
    ended = []
    for _ in range(decisions):
        actions = ours.action_space.sample()
        found, expected = ours.step(actions), theirs.step(actions)
        np.testing.assert_allclose(found[0], expected[0], atol=atol)
        np.testing.assert_allclose(found[1], expected[1], atol=atol)
        assert np.array_equal(found[2:4], expected[2:4])
        for key in ("steps", "updates", "skipped_steps"):
            assert np.array_equal(found[4][key], expected[4][key])
            if "final_info" in expected[4]:
                assert np.array_equal(found[4]["final_info"][key], expected[4]["final_info"][key])
        ended.append(expected[2].any())
    assert any(ended[:-1]) == restarts


@pytest.mark.parametrize(
    "settings",
    [
        {"rule": "adamw", "update_cost": 1.5, "accumulation": 2, "observers": [*DEFAULT_TRACKERS, *REPEATS]},
        {"rule": "shampoo", "update_cost": 1.5, "shared": True},
        {
            "rule": "muon",
            "accumulation": 2,
            "observers": ["mean-update", "cosine-gradient-update", "clipped-share", "skipped-share"],
        },
        {"rule": "sgd", "clipping": "value", "grad_norm_clip": 0.1, "actions": ["lr"]},
    ],
    ids=lambda settings: settings["rule"],
)
def test_it_equals_the_plain_path_under_faults(task, settings):
    settings = settings | {"task": task, "fault_rate": 0.15, "lr": 0.01}
    play_beside(settings | {"run_ahead": True}, settings)


def test_a_member_stops_at_the_step_where_its_patience_ends(task):
    settings = {"task": task, "fault_rate": 0.15, "max_consecutive_invalid": 1}
    play_beside(settings | {"run_ahead": True}, settings, restarts=True)


class Transfers(TorchFunctionMode):
    """Counts the calls that hand a tensor's values to Python."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in ("numpy", "tolist", "__array__")
        return function(*args, **(kwargs or {}))


class Waits(TorchDispatchMode):
    """Counts the operators whose result, or whose result's size, the host has to wait for."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (aten.index.Tensor, aten.index_put_.default):
            self.count += any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            self.count += bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags})
        return function(*args, **(kwargs or {}))


def long_window(monkeypatch, around, task, **settings):
    """Runs the 75 steps of an episode's second window inside `around`."""
    envs = gym.make_vec("LHOpt-v0", 3, task=task, steps=100, decisions=1, **settings)
    envs.reset(seed=0)
    train = Run._train

    def watched(run, rows):
        monkeypatch.undo()
        with around():
            train(run, rows)

    monkeypatch.setattr(Run, "_train", watched)
    envs.step([[3, 1, 0], [3, 1, 1], [3, 1, 2]])


@pytest.mark.parametrize(
    ("settings", "fewest", "most"),
    [
        ({"run_ahead": True, "fault_rate": 0.1, "accumulation": 2}, 1, 1),
        ({"run_ahead": True, "rule": "muon", "update_cost": 0.5}, 1, 1),
        # The fingerprints are read after the window too.
        ({"run_ahead": True, "observers": REPEATS}, 2, 2),
        # One more in each ten steps for the members that update at once, and one for the one that accumulates.
        ({"run_ahead": True, "rule": "shampoo"}, 8, 17),
        ({"run_ahead": False}, 150, 300),
    ],
)
def test_the_host_reads_once_in_a_window(task, monkeypatch, settings, fewest, most):
    transfers, waits = Transfers(), Waits()

    @contextmanager
    def counted():
        with transfers, waits:
            yield

    long_window(monkeypatch, counted, task, **settings)
    assert fewest <= transfers.count + waits.count <= most


@cuda
@pytest.mark.parametrize("rule", ["adamw", "shampoo"])
@pytest.mark.parametrize("options", [{}, {"compile": False}, {"run_ahead": False}])
def test_cuda_equals_the_cpu(task, rule, options):
    settings = {"task": task, "rule": rule, "fault_rate": 0.1, "update_cost": 1.5, "lr": 0.01}
    play_beside(settings | options | {"device": "cuda"}, settings, atol=1e-2)


@cuda
def test_cuda_itself_sees_one_wait_in_a_window(task, monkeypatch):
    @contextmanager
    def warned():
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert len([each for each in caught if "synchronizing" in str(each.message)]) == 1

    long_window(monkeypatch, warned, task, device="cuda", fault_rate=0.1)
