"""A run that is going badly gets one warning, and a sound one gets none."""

import warnings

import pytest
import torch
from torch import nn

from lhopt_env import LHOpt


def warnings_of(loss, steps=90, meddle=lambda model: None, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = LHOpt(model, steps, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step, x in enumerate(torch.randn(steps, 16, 4)):
            (value := loss((model(x) - x[:, :1]).square().mean(), step)).backward()
            optimizer.step(loss=value)
            optimizer.zero_grad()
            meddle(model)
    return [str(each.message) for each in caught]


def blow_up(model):
    for weight in model.parameters():
        weight.data.mul_(1.45)


def test_a_sound_run_is_not_warned():
    assert warnings_of(lambda loss, step: loss) == []


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({"loss": lambda loss, step: loss, "policy": lambda seen: {"lr": -2}}, "stuck at the bound of 1e-10"),
        ({"loss": lambda loss, step: 0 * loss}, "every gradient so far was zero"),
        ({"loss": lambda loss, step: loss + step}, "the loss has not fallen"),
        ({"loss": lambda loss, step: loss.log() - 100, "meddle": blow_up, "lr": 1e-9}, "far outside"),
    ],
)
def test_a_bad_run_is_warned_once(run, message):
    (found,) = warnings_of(**run)
    assert message in found
