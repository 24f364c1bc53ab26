import copy
import io
import math
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lhopt_env import InvalidGradientError, LHOpt
from lhopt_env.policy.settings import RULE_NAMES


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)).to(dtype)


def loss_of(model, step, size=16):
    """Noise of variance 0.09 is added to the target, whose own is 1.4."""
    x = torch.randn(size, 7, generator=torch.Generator().manual_seed(step))
    y = x[:, :1].sin() + x[:, 1:2] + 0.3 * x[:, 6:]
    return (model(x[:, :6].to(next(model.parameters()).dtype)).float() - y).square().mean()


def train(model, optimizer, steps, scaler=None, autocast=None, unscale=False, poisoned=()):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in steps:
        with torch.autocast("cpu", autocast) if autocast else nullcontext():
            loss = loss_of(model, step) * (math.nan if step in poisoned else 1)
        scaler.scale(loss).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer, loss=loss)
        scaler.update()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def final_loss(dtype=torch.float32, steps=range(200), **loop):
    model = network(dtype)
    train(model, LHOpt(model, len(steps), policy=None, rule="muon", lr=0.02), steps, **loop)
    return loss_of(model.float(), -1, 4096).item()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("where", ["autocast", "dtype"])
def test_half_precision_ends_where_float32_does_with_and_without_poison(half, where):
    def run(**loop):
        scaler = torch.amp.GradScaler("cpu", 2.0**14, enabled=half == torch.float16)
        return final_loss(**{where: half}, scaler=scaler, **loop)

    poisoned = set(np.random.default_rng(0).choice(200, 10, replace=False).tolist())
    valid = [step for step in range(200) if step not in poisoned]
    clean = run(steps=valid)
    assert clean < 0.15
    assert clean == pytest.approx(final_loss(steps=valid), rel=0.03)
    assert run(poisoned=poisoned) == pytest.approx(clean, rel=0.03)


@pytest.mark.parametrize("unscale", [False, True])
def test_the_scale_leaves_no_trace(make_policy, unscale):
    runs = []
    for scaler in (None, torch.amp.GradScaler("cpu", growth_interval=3)):
        model = network()
        optimizer = LHOpt(model, 40, policy=make_policy(decisions=5), accumulation=2)
        runs.append((train(model, optimizer, range(40), scaler, unscale=unscale).tolist(), optimizer.history))
    assert runs[0] == runs[1]


@pytest.mark.parametrize("unscale", [False, True])
def test_overflow_uses_the_budget_but_no_patience_and_stays_out_of_the_statistics(make_policy, unscale):
    model = network()
    optimizer = LHOpt(model, 100, policy=make_policy(), max_consecutive_invalid=0)
    train(model, optimizer, range(100), torch.amp.GradScaler("cpu", 2.0**40), torch.float16, unscale)
    assert optimizer.finished
    assert optimizer.skipped_steps > 20
    assert all(skip.overflow for skip in optimizer.skips)
    assert not np.any([decision["moves"] for decision in optimizer.history if decision["step"] <= 20])
    assert np.any(optimizer.history[-1]["moves"])
    assert not any(decision["observation"]["skipped-share"] for decision in optimizer.history)


@pytest.mark.parametrize(("unscale", "last"), [(False, 16 + 3), (True, 64 + 3)])
def test_gradients_that_no_scale_mends_end_the_run(unscale, last):
    model = network()
    optimizer = LHOpt(model, 100, policy=None, max_consecutive_invalid=2)
    warning = nullcontext() if unscale else pytest.warns(UserWarning, match="scale has fallen to 1")
    with warning, pytest.raises(InvalidGradientError, match=f"step {last} "):
        train(model, optimizer, range(100), torch.amp.GradScaler("cpu"), unscale=unscale, poisoned=range(100))


def test_a_short_growth_interval_keeps_poisoned_batches_from_wearing_the_scale_down():
    loop = {"autocast": torch.float16, "poisoned": range(0, 200, 20)}
    with pytest.warns(UserWarning, match="lower its growth_interval"):
        final_loss(steps=range(100), scaler=torch.amp.GradScaler("cpu", 16.0), **loop)
    scaler = torch.amp.GradScaler("cpu", 16.0, growth_interval=10)
    assert final_loss(scaler=scaler, **loop) < 0.15
    assert scaler.get_scale() >= 16


def test_an_overflow_that_clipping_by_value_has_hidden_is_still_skipped():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer, before = LHOpt(model, 10, policy=None), model[0].weight.clone()
    scaler.scale(loss_of(model, 0)).backward()
    model[0].weight.grad[0, 0] = math.inf
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_value_(model.parameters(), 1.0)
    scaler.step(optimizer)
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_updates_far_below_the_rounding_of_a_weight_add_up(half):
    weight = nn.Parameter(torch.ones(4, dtype=half))
    optimizer = LHOpt([weight], 200, policy=None, shape="constant", lr=1e-4)
    for _ in range(200):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert torch.equal(weight, torch.full((4,), 1 - 200 * 1e-4).to(half))


def test_half_weights_that_the_user_sets_are_kept_and_frozen_ones_are_not_copied():
    model = network(torch.bfloat16)
    model[0].requires_grad_(False)
    optimizer = LHOpt(model, 100, policy=None, lr=1e-4)
    train(model, optimizer, range(3))
    model[2].weight.data.fill_(0.5)
    train(model, optimizer, range(3))
    assert (model[2].weight - 0.5).abs().max() < 0.01
    assert not optimizer.state[model[0].weight]


@pytest.mark.parametrize("rule", RULE_NAMES)
def test_half_weights_resume_and_copy_bit_for_bit(make_policy, rule):
    model, other = network(torch.bfloat16), network(torch.bfloat16)
    first, second = (LHOpt(m, 30, policy=make_policy(rule=rule, decisions=4), accumulation=2) for m in (model, other))
    train(model, first, range(13))
    file = io.BytesIO()
    torch.save((model.state_dict(), first.state_dict()), file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.load_state_dict(state)
    other.load_state_dict(weights)
    copied = train(*copy.deepcopy((model, first)), range(13, 30))
    assert torch.equal(train(other, second, range(13, 30)), copied)
    assert torch.equal(train(model, first, range(13, 30)), copied)


def test_compiling_and_activation_checkpointing_change_nothing(make_policy):
    def run(wrap):
        model = wrap(network())
        optimizer = LHOpt(model, 30, policy=make_policy(rule="muon", decisions=4))
        weights = train(model, optimizer, range(30), poisoned=(5,))
        return weights.tolist(), optimizer.history, optimizer.skips

    def checkpointed(model):
        model[2] = checkpoint_wrapper(model[2])
        return model

    expected = run(lambda model: model)
    assert run(checkpointed) == expected
    assert run(lambda model: torch.compile(model, backend="aot_eager")) == expected


def test_a_step_inside_a_compiled_function(make_policy):
    def run(wrap):
        model = network()
        optimizer = LHOpt(model, 12, policy=make_policy(decisions=3))

        @wrap
        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step(loss=loss)
            optimizer.zero_grad()

        for x in torch.randn(12, 4, 6):
            step(x)
        return optimizer.history

    assert run(torch.compile(backend="eager")) == run(lambda step: step)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_tasks_in_half_precision_end_where_float32_does(make_task, play, half):
    plain = make_task(steps=150)

    def final(**changes):
        return play(gym.make("LHOpt-v2", task=make_task(steps=150, **changes), lr=0.01, decisions=4))[2][-1]

    expected = final()["validation_loss"]
    assert final(autocast=half)["validation_loss"] == pytest.approx(expected, rel=0.05)
    stored = final(model=lambda: plain.model().to(half), loss=lambda m, b: plain.loss(m, [t.to(half) for t in b]))
    assert stored["validation_loss"] == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("unit", [1e-7, 1e4])
def test_a_float16_task_finds_its_loss_scale(make_task, play, unit):
    plain = make_task()
    task = make_task(steps=150, autocast=torch.float16, loss=lambda model, batch: unit * plain.loss(model, batch))
    _, rewards, infos = play(
        gym.make("LHOpt-v2", task=task, rule="adamw", lr=0.01, decisions=4, max_consecutive_invalid=0)
    )
    assert not infos[-1]["diverged"]
    assert (infos[-1]["skipped_steps"] > 10) == (unit > 1)
    assert rewards.sum() > 1


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_a_population_under_autocast_matches_the_environment(make_task, half):
    settings = {"task": make_task(autocast=half), "lr": 0.01, "decisions": 2}
    with pytest.warns(UserWarning, match="loss scale of its own") if half == torch.float16 else nullcontext():
        infos = gym.make_vec("LHOpt-v2", 2, **settings).reset(seed=0)[1]
    assert infos["loss"][1] == pytest.approx(gym.make("LHOpt-v2", **settings).reset(seed=1)[1]["loss"], rel=0.02)


def test_the_example(run_example):
    assert run_example("mixed_precision.py")["loss"] < 0.2
