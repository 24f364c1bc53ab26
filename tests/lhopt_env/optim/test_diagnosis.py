import logging
import math

import gymnasium as gym
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lhopt_env import Guard, InvalidGradientError, LHOpt


class Faulty(nn.Module):
    fault = None

    def forward(self, x):
        if self.fault == "backward":
            return x + (0 * x).sqrt()
        return x.log() if self.fault == "forward" else x


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(6, 8), Faulty(), nn.ReLU(inplace=True))
        self.head, self.fault = nn.Linear(8, 2), None

    def forward(self, x, mask=None):
        x = checkpoint(self.block, x, use_reentrant=False)
        return self.head(x / 0 if self.fault == "between" else x)


def take_step(model, optimizer, fault=None, pass_loss=True):
    model.fault = model.block[1].fault = fault
    x = torch.randn(4, 6) * (math.nan if fault == "batch" else 1)
    out = model(x, mask=torch.tensor([0, -math.inf]))
    loss = (out - 9).log().sum() / (out - 9).log().sum() if fault == "loss" else out.square().mean()
    loss = loss + (0 * out).sqrt().sum() if fault == "loss backward" else loss
    loss.backward()
    try:
        optimizer.step((lambda: loss) if pass_loss else None)
    finally:
        optimizer.zero_grad()


@pytest.fixture(params=["lhopt", "guard"])
def make(request):
    """The model, the optimiser, and whichever records the skips."""

    def build(**keywords):
        torch.manual_seed(0)
        model = Network()
        if request.param == "lhopt":
            optimizer = LHOpt(model, 1000, policy=None, **keywords)
            return model, optimizer, optimizer
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, Guard(model, optimizer, **keywords)

    return build


def test_a_skip_is_recorded_logged_and_raised_with_its_modules_and_the_skips_left(make, caplog):
    model, optimizer, record = make(max_consecutive_invalid=2)
    take_step(model, optimizer)
    take_step(model, optimizer, "backward")
    take_step(model, optimizer, "batch")
    found = [(skip.step, skip.modules, skip.left) for skip in record.skips]
    assert found == [(2, ("block.0",), 1), (3, ("block.0", "head"), 0)]
    assert "step 2 was not finite in block.0. It was skipped, with 1 more skips left" in caplog.messages[0]
    with pytest.raises(InvalidGradientError, match=r"step 4 was not finite in block\.0\. There are 0 skips left"):
        take_step(model, optimizer, "backward")


def test_the_log_is_not_flooded_yet_warns_before_the_end(make, caplog):
    model, optimizer, record = make()
    for _ in range(110):
        take_step(model, optimizer, "batch")
        take_step(model, optimizer)
    assert [entry.levelno for entry in caplog.records] == [logging.WARNING] * 7
    for _ in range(10):
        take_step(model, optimizer, "batch")
    assert len(caplog.records) <= 10
    assert "0 more skips left" in caplog.messages[-1]
    assert (record.skipped_steps, len(record.skips)) == (120, 100)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("batch", "NaN in the batch"),
        ("forward", r"NaN in the forward pass of 'block\.1' \(Faulty\)"),
        ("between", r"in the forward pass of the model itself \(Network\)"),
        ("loss", "NaN in the loss"),
        ("loss backward", "in the backward pass of the loss"),
        ("backward", r"in the backward pass of 'block\.1' \(Faulty\)"),
    ],
)
def test_debug_mode_stops_at_once_and_says_where(make, fault, message):
    model, optimizer, _ = make(debug=True)
    take_step(model, optimizer)
    with torch.no_grad():
        model.eval()(torch.full((1, 6), math.nan))
    with pytest.raises(InvalidGradientError, match=message):
        take_step(model.train(), optimizer, fault)


def test_debug_mode_without_the_loss_or_with_bad_weights(make):
    model, optimizer, _ = make(debug=True)
    with pytest.raises(InvalidGradientError, match="in the loss or its backward pass"):
        take_step(model, optimizer, "loss", pass_loss=False)
    model.head.bias.data[0] = math.inf
    with pytest.raises(InvalidGradientError, match=r"'head' \(Linear\), whose own weights"):
        take_step(model, optimizer)


def test_debug_mode_goes_on_through_overflow_but_not_through_a_bad_batch(make):
    model, optimizer, record = make(debug=True)
    scaler = torch.amp.GradScaler("cpu", 2.0**30)

    def scaled_step(x):
        with torch.autocast("cpu", torch.float16):
            scaler.scale(model(x).float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    for _ in range(3):
        scaled_step(torch.randn(4, 6))
    assert record.skipped_steps == 3
    with pytest.raises(InvalidGradientError, match="NaN in the batch"):
        scaled_step(torch.full((4, 6), math.nan))


def test_without_a_model_parameters_are_counted_and_debug_mode_is_refused():
    model = Network()
    optimizer = LHOpt(model.parameters(), 10, policy=None)
    take_step(model, optimizer, "backward")
    assert optimizer.skips[0].modules == ("parameter 0", "parameter 1")
    with pytest.raises(ValueError, match="debug=True needs the model"):
        LHOpt([nn.Parameter(torch.ones(2))], 10, policy=None, debug=True)


def test_the_environment_puts_the_diagnosis_into_info(make_task, play):
    assert {info["diagnosis"] for info in play(gym.make("LHOpt-v2", task=make_task(), decisions=3))[2]} == {""}
    settings = {"task": make_task(), "decisions": 3, "fault_rate": 0.1}
    last = play(gym.make("LHOpt-v2", **settings))[2][-1]
    assert not last["diverged"]
    assert "not finite in 0, 2, 4. It was skipped" in last["diagnosis"]
    last = play(gym.make("LHOpt-v2", **settings, debug=True))[2][-1]
    assert (last["diverged"], last["skipped_steps"]) == (True, 1)
    assert "NaN in the batch" in last["diagnosis"]
    for debug, message in ((False, "A stack does not record where"), (True, "NaN in the batch")):
        infos = gym.make_vec("LHOpt-v2", 2, **settings | {"fault_rate": 1.0}, debug=debug).reset(seed=0)[1]
        assert all(message in diagnosis for diagnosis in infos["diagnosis"])


def test_the_example(run_example, capsys):
    run_example("debug_mode.py")
    assert "NaN in the forward pass of '1' (SquareRoot)" in capsys.readouterr().out
