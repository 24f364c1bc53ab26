"""Tests on a GPU, or on the stand-in device.

The stand-in changes torch for good, so test_devices.py runs them in a process of their own.
"""

import copy
import io
import math
import os
import runpy
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lhopt_env import Guard, LHOpt, Monitor, Task
from lhopt_env.observers.trackers import CARD_TRACKERS
from lhopt_env.policy.settings import RULE_NAMES


@contextmanager
def counting_synchronisations():
    reads = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield reads
        finally:
            torch.cuda.set_sync_debug_mode("default")
    reads += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


if os.environ.get("TEST_DEVICE") == "cuda":
    DEVICE, counting_reads = torch.device("cuda", 0), counting_synchronisations
else:
    stand_in = runpy.run_path(str(Path(__file__).with_name("stand_in.py")))
    DEVICE, counting_reads = stand_in["DEVICE"], stand_in["counting_reads"]


def network(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2)
    return nn.Sequential(*layers).to(device, dtype)


def loss_of(model, step, poisoned=()):
    x = torch.randn(32, 6, generator=torch.Generator().manual_seed(step)) * (math.nan if step in poisoned else 1)
    found = model(x.to(model[0].weight))
    return (found - x[:, :2].sin().to(found)).square().mean()


def train(model, optimizer, steps, poisoned=()):
    for step in steps:
        loss_of(model, step, poisoned).backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([tensor.flatten().cpu().float() for tensor in model.state_dict().values()])


@pytest.mark.skipif(DEVICE.type == "cuda", reason="is about the stand-in")
def test_the_stand_in_is_strict():
    x = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="mixes"):
        x.dot(torch.ones(3))
    with pytest.raises(TypeError, match="float64"):
        x.double()
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with counting_reads() as reads:
        assert [(x * 2).sum().item(), x.tolist(), bool(x[0]), len(x.nonzero())] == [6, [1, 1, 1], True, 3]
    assert len(reads) == 4


@pytest.mark.parametrize(
    "settings",
    [
        # A GPU would orthogonalise in bfloat16.
        *({"rule": rule, "muon_dtype": "float32"} for rule in RULE_NAMES),
        {"rule": torch.optim.RMSprop},
        {"clipping": "value", "observers": (*CARD_TRACKERS, "log-second-over-sixth-moment", "activations")},
    ],
    ids=str,
)
def test_lhopt_accumulates_skips_and_resumes_from_a_file_as_on_the_cpu(settings):
    def run(device):
        model, other, file = network(device), network(device), io.BytesIO()
        first, second = (
            LHOpt(each, 8, policy=None, lr=0.01, accumulation=2, decisions=2, **settings) for each in (model, other)
        )
        train(model, first, range(4), poisoned=(2,))
        torch.save((model.state_dict(), first.state_dict()), file)
        weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
        other.load_state_dict(weights)
        second.load_state_dict(state)
        return train(other, second, range(4, 8)), second

    (found, ours), (expected, theirs) = run(DEVICE), run("cpu")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert ours.skips == theirs.skips != []
    assert ours.history[-1]["observation"] == pytest.approx(theirs.history[-1]["observation"], abs=1e-3)


def test_an_open_ended_run_is_averaged_and_validated_as_on_the_cpu():
    def run(device):
        model = network(device)
        optimizer = LHOpt(model, rule="adamw")
        train(model, optimizer, range(3))
        with optimizer.averaged():
            optimizer.report(loss := loss_of(model.eval(), 9).detach())
        optimizer.load_state_dict(optimizer.state_dict())
        return loss.item(), train(model.train(), optimizer, [3])

    torch.testing.assert_close(run(DEVICE), run("cpu"), atol=1e-4, rtol=0)


def test_a_model_may_lie_on_two_devices():
    def run(where):
        model = network()
        model[5].to(where).register_forward_pre_hook(lambda _, inputs: inputs[0].to(where))
        return train(model, LHOpt(model, 8, decisions=2), range(8), poisoned=(2,))

    torch.testing.assert_close(run(DEVICE), run("cpu"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "dtype", "with_loss", "scaled"),
    [
        ({}, torch.float32, False, False),
        ({"rule": "adamw"}, torch.float32, True, True),
        ({"rule": "muon"}, torch.bfloat16, True, False),
    ],
    ids=str,
)
def test_a_step_waits_for_the_device_once_and_a_sample_and_a_decision_once_more(settings, dtype, with_loss, scaled):
    model, scaler = network(DEVICE, dtype), torch.amp.GradScaler(DEVICE.type, enabled=scaled)
    optimizer, counts = LHOpt(model, 10_000, **settings), []
    statistics = optimizer._core.statistics
    for step in range(6):
        loss, decisions = loss_of(model, step), len(optimizer.history)
        scaler.scale(loss).backward()
        with counting_reads() as reads, mock.patch.object(statistics, "sample", wraps=statistics.sample) as sample:
            scaler.step(optimizer, loss=loss if with_loss else None)
            scaler.update()
        optimizer.zero_grad()
        counts.append((len(reads), sample.call_count, len(optimizer.history) - decisions))
    assert optimizer.skipped_steps == 0
    # The first step also looks at the starting weights.
    assert set(counts[1:]) == {(1, 0, 0), (3, 1, 1)}


def test_the_guard_waits_once_a_step_and_the_monitor_only_for_a_sample():
    def run(device):
        model = network(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        with Guard(model, optimizer) as guard, Monitor(model, optimizer) as monitor:
            weights = train(model, optimizer, range(4), poisoned=(2,))
            loss_of(model, 4).backward()
            with counting_reads() as reads:
                optimizer.step()
        return weights, monitor.latest(), guard.skips, len(reads)

    found, expected = run(DEVICE), run("cpu")
    torch.testing.assert_close(found[0], expected[0], atol=1e-4, rtol=0)
    assert found[1] == pytest.approx(expected[1], rel=1e-3, abs=1e-5)
    assert found[2] == expected[2] != []
    assert found[3] == 1


def test_a_copy_of_a_run_goes_on_as_the_run_does():
    model = network(DEVICE, torch.bfloat16)
    optimizer = LHOpt(model, 100)
    train(model, optimizer, range(2))
    assert torch.equal(train(*copy.deepcopy((model, optimizer)), range(2, 4)), train(model, optimizer, range(2, 4)))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("members", [0, 3], ids=["single", "population"])
def test_an_episode_goes_as_on_the_cpu(members):
    x = torch.randn(48, 6, generator=torch.Generator().manual_seed(0))
    data = DataLoader(TensorDataset(x, x[:, :2].sin()), batch_size=16, shuffle=True)
    task = Task(
        model=lambda: nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)),
        loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        train=data,
        validation=data,
        steps=8,
    )

    def play(device):
        settings = {"task": task, "device": str(device), "decisions": 2, "lr": 0.01}
        env = gym.make_vec("LHOpt-v2", members, **settings) if members else gym.make("LHOpt-v2", **settings)
        first, _ = env.reset(seed=0)
        env.action_space.seed(0)
        second, reward, *_ = env.step(env.action_space.sample())
        return np.concatenate([np.ravel(each) for each in (first, second, reward)])

    np.testing.assert_allclose(play(DEVICE), play("cpu"), atol=1e-3)
