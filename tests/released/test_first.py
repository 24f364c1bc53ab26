"""Files that the first release wrote. They must open in every later one, so they are never made again."""

from pathlib import Path

import pytest
import torch
from torch import nn

from lhopt_env import LHOpt, Policy

RELEASED = Path(__file__).with_name("first")


def begin(policy):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    return model, LHOpt(model, 60, policy=policy, accumulation=2)


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        (model(x) - x[:, :2]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def resume(policy):
    saved = torch.load(RELEASED / "state-1.pt", weights_only=True)
    model, optimizer = begin(policy)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    kept = {name: value for name, value in saved["hyperparameters"].items() if policy != "default" or "-" not in name}
    assert {name: optimizer.hyperparameters[name] for name in kept} == pytest.approx(kept)
    train(model, optimizer, range(31, 60))
    return model, optimizer, saved


def test_a_run_with_its_own_policy_ends_near_where_it_would_have():
    model, _, saved = resume(Policy.load(RELEASED / "policy-1.safetensors"))
    # Shampoo has since come to discount chance correlations.
    found, start, end = (
        torch.cat([*map(torch.flatten, each.values())]) for each in (model.state_dict(), saved["model"], saved["final"])
    )
    assert (found - end).norm() < 0.25 * (end - start).norm()


def test_a_run_with_the_default_policy_goes_on_under_todays():
    _, optimizer, saved = resume("default")
    assert optimizer.finished
    steps = [entry["step"] for entry in optimizer.history]
    assert [step for step in steps if step <= 31] == [step for step in saved["decisions"] if step <= 31]
    assert steps == sorted(set(steps))
    assert steps[-1] > 50
