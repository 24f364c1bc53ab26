import copy
import math
import pickle
import random

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim import SGD, Adam, AdamW, Muon

from lhopt_env import Guard, Monitor
from lhopt_env.observers.digests import digest, summarise_digests
from lhopt_env.observers.trackers import TRACKERS

OPTIMIZERS = {
    "adam": lambda p: Adam(p, 0.01, amsgrad=True),
    "adamw": lambda p: AdamW(p, 0.01, weight_decay=0.1),
    "fused": lambda p: AdamW(p, 0.01, weight_decay=0.1, fused=True),
    "sgd": lambda p: SGD(p, 0.01),
    "damped": lambda p: SGD(p, 0.01, momentum=0.9, dampening=0.3),
    "nesterov": lambda p: SGD(p, 0.01, momentum=0.9, nesterov=True, weight_decay=0.1),
    "muon": lambda p: Muon([one for one in p if one.ndim == 2], 0.01, momentum=0.9, weight_decay=0.1),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(12, 2))


def backward(model, scaler=None, factor=1):
    model.zero_grad()
    x = torch.randn(64, 6).to(next(model.parameters()).dtype)
    loss = factor * (model(x) - x[:, :2]).square().mean()
    (scaler.scale(loss) if scaler else loss).backward()
    return x


def train(model, optimizer, steps, scaler=None, poisoned=()):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(steps):
        backward(model, scaler, math.nan if step in poisoned else 1)
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_values_equal_those_worked_out_from_the_weights_and_gradients(name):
    model = network().double()
    optimizer = OPTIMIZERS[name](model.parameters())
    monitor = Monitor(model, optimizer, every=4, scopes=["0", "0.weight"])
    weights, gradients = [], []
    for _ in range(6):
        x = backward(model)
        output = model[0].weight.detach() @ x.T + model[0].bias.detach()[:, None]
        weights.append(model[0].weight.detach().numpy().flatten())
        gradients.append(model[0].weight.grad.numpy().flatten())
        optimizer.step()
    g, p, w, norm = gradients[5], gradients[4], weights[5], np.linalg.norm
    shrink = 1 - 0.01 * 0.1 * (name in ("adamw", "fused", "muon"))
    u = (weights[4] * shrink - w) / 0.01
    shares = 0.9 ** np.arange(4, -1, -1) * ([1, 0.7, 0.7, 0.7, 0.7] if name == "damped" else 1)
    entering = np.array(gradients[:5]) + (0.1 * np.array(weights[:5]) if name == "nesterov" else 0)
    m = p if name == "sgd" else shares @ entering / shares.sum()
    expected = {
        "gradient-norm": norm(g),
        "trust-ratio": norm(w) / norm(u),
        "momentum-gradient-ratio": norm(g) / norm(m),
        "cosine-gradient-momentum": g @ m / norm(g) / norm(m),
        "cosine-gradient-update": g @ u / norm(g) / norm(u),
        "cosine-gradient-weights": g @ w / norm(g) / norm(w),
        "cosine-consecutive-gradients": g @ p / norm(g) / norm(p),
        "mean-update": np.abs(u).mean(),
        "log-update-size": np.log(0.01 * norm(u) / norm(w)),
        "log-weight-growth": np.log(norm(w) / norm(weights[0])),
        "gradient-variance-fraction": np.mean((g - p) ** 2 / 2 > 1e-6),
    }
    latest = monitor.latest()
    assert {key: latest[f"{key}/0.weight"] for key in expected} == pytest.approx(expected, rel=1e-6)
    summarised = {"weights/0.weight": w, "updates/0.weight": u, "gradients/0.weight": g, "activations/0": output}
    for key, values in summarised.items():
        values = np.asarray(values).flatten()
        median, p10, p90, p25, p75 = np.percentile(values, [50, 10, 90, 25, 75])
        found = [latest[f"{key}/{field}"] for field in ("norm", "mean", "variance", "median", "p10", "p90", "iqr")]
        assert found == pytest.approx(
            [norm(values), values.mean(), values.var(), median, p10, p90, p75 - p25], abs=1e-6
        )


def test_the_noise_scale_of_gradients_with_a_known_one():
    torch.manual_seed(0)
    model = nn.Linear(200, 100, bias=False)
    optimizer = SGD(model.parameters(), 0)
    monitor = Monitor(model, optimizer, every=2)
    for _ in range(10):
        model.weight.grad = 1 + 2 * torch.randn(100, 200)
        optimizer.step()
    assert monitor.latest()["log-noise-scale/all"] == pytest.approx(math.log(4), abs=0.05)


def test_summaries_of_large_tensors_have_exact_moments_and_near_quantiles():
    torch.manual_seed(0)
    # Columns differ, as a stride in step with the shape would fail to see.
    parts = [torch.randn(256, 256) + torch.arange(256) % 4, 1 + 1e-3 * torch.randn(9000), torch.randn(100) - 5]
    values = torch.cat([part.flatten() for part in parts]).double().numpy()
    norm, mean, variance, median, p10, p90, _ = summarise_digests([digest(part) for part in parts])
    assert [norm, mean, variance] == pytest.approx([np.linalg.norm(values), values.mean(), values.var()], rel=1e-4)
    assert [(values < found).mean() for found in (p10, median, p90)] == pytest.approx([0.1, 0.5, 0.9], abs=0.02)
    assert digest(parts[1]).variance == pytest.approx(parts[1].double().var().item(), rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_changes_no_bit_draws_no_random_number_and_can_be_removed(name, dtype, tmp_path):
    def run(monitored):
        model = network().to(dtype)
        optimizer = OPTIMIZERS[name](model.parameters())
        monitor = Monitor(model, optimizer, tmp_path, every=1) if monitored else None
        train(model, optimizer, 4)
        if monitor:
            assert all(map(math.isfinite, monitor.latest().values()))
            monitor.remove()
            assert b"observers" not in pickle.dumps(model)
            assert not optimizer._optimizer_step_pre_hooks
        state = [value for entries in optimizer.state.values() for value in entries.values()]
        tensors = [*model.parameters(), *(parameter.grad for parameter in model.parameters()), *state]
        generators = torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_bit_generator().state)
        return [tensor.tolist() for tensor in tensors], generators

    assert run(True) == run(False)


def test_every_tracker_of_every_module_reaches_tensorboard(tmp_path):
    model = network()
    optimizer = AdamW(model.parameters())
    with Monitor(model, optimizer, tmp_path, every=5) as monitor:
        assert monitor.latest() == {}
        train(model, optimizer, 13)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert set(events.Tags()["scalars"]) == set(monitor.latest())
    by_scope = [name for name, tracker in TRACKERS.items() if "scopes" in tracker.axes]
    by_scope = [name for name in by_scope if name not in ("role-share", "vector-share")]
    # These need the windows of an agent, or only rescale another.
    by_scope = [name for name in by_scope if TRACKERS[name].needs != "moves" and not name.startswith("root-")]
    found = {tuple(name.split("/")[:2]) for name in monitor.latest()}
    assert found >= {(name, module) for name in by_scope for module in ("0", "3")}
    curve = events.Scalars("gradient-norm/all")
    assert [point.step for point in curve] == [2, 7, 12]
    assert curve[-1].value == pytest.approx(monitor.latest()["gradient-norm/all"])


@pytest.mark.parametrize("name", ["adamw", "fused"])
def test_a_scaler_a_guard_and_a_closure_leave_the_values_as_they_are(name):
    def sample(how):
        model = network()
        optimizer = OPTIMIZERS[name](model.parameters())
        monitor = Monitor(model, optimizer, every=2)
        if how == "guarded":
            Guard(model, optimizer)
        for _ in range(4 * (how == "closure")):
            optimizer.step(lambda: backward(model))
        scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=how != "plain")
        train(model, optimizer, 4 * (how != "closure"), scaler)
        return monitor.latest()

    assert sample("plain") == sample("scaler") == sample("guarded") == sample("closure") != {}


@pytest.mark.parametrize("guard_first", [False, True])
def test_a_sample_that_meets_an_invalid_step_is_taken_again(guard_first):
    model = network()
    optimizer = AdamW(model.parameters())
    monitor = [make(model, optimizer) for make in ((Guard, Monitor) if guard_first else (Monitor, Guard))][guard_first]
    train(model, optimizer, 2, poisoned=[1])
    assert monitor.latest() == {}
    train(model, optimizer, 2)
    assert monitor.latest()["gradient-norm/all"] > 0


def test_a_compiled_model_is_monitored_without_its_activations():
    def run(monitored):
        model = torch.compile(network(), backend="aot_eager", fullgraph=True)
        optimizer = AdamW(model.parameters())
        monitor = Monitor(model, optimizer, every=2) if monitored else None
        train(model, optimizer, 4)
        return [parameter.tolist() for parameter in model.parameters()], monitor

    weights, monitor = run(True)
    assert weights == run(False)[0]
    assert monitor.latest()["gradient-norm/3"] > 0


def test_odd_parameters_groups_added_later_and_copies_of_the_model():
    model = nn.ModuleDict({"table": nn.Embedding(9, 4, sparse=True), "late": nn.Linear(4, 1), "idle": nn.Linear(1, 1)})
    model.waves = nn.Parameter(torch.ones(3, dtype=torch.cfloat))
    optimizer = SGD([model.table.weight, model.waves, *model.idle.parameters()], 0.1, momentum=0.5)
    monitor = Monitor(model, optimizer, every=1)
    for step in range(4):
        if step == 2:
            optimizer.add_param_group({"params": model.late.parameters()})
        model.zero_grad()
        (model.late(model.table(torch.arange(3))).square().sum() + model.waves.abs().sum()).backward()
        optimizer.step()
    assert {name.split("/")[1] for name in monitor.latest()} == {"all", "table", "late", "waves"}
    assert model.idle.weight not in optimizer.state
    assert torch.equal(copy.deepcopy(model).late(torch.ones(4)), model.late(torch.ones(4)))


def test_bad_arguments():
    model = network()
    with pytest.raises(TypeError, match="not RMSprop"):
        Monitor(model, torch.optim.RMSprop(model.parameters()))
    with pytest.raises(ValueError, match="every must be"):
        Monitor(model, SGD(model.parameters()), every=0)
    with pytest.raises(ValueError, match="Did you mean 'hidden'"):
        Monitor(model, SGD(model.parameters()), scopes=["hiden"])


def test_the_example(run_example):
    found = run_example("monitor_and_guard.py")
    assert found["loss"] < 0.5
    assert found["guard"].skips[0].step == 120
    assert EventAccumulator("runs/monitor").Reload().Scalars("log-noise-scale/all")[-1].step == 152
