"""A shipped policy is stale once the rules or the statistics are no longer those that it was trained on.

`shipped.json` holds what each saw on one small job. After training a policy again, run this file to rewrite it.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt, Policy
from lhopt_env.policy.network import SHIPPED, SHIPPED_RULES

RECORD = Path(__file__).with_name("shipped.json")


def trace(name):
    """The observation at the eighth decision, which every earlier move and update has shaped."""
    rng = np.random.default_rng(0)
    model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 20), nn.Tanh(), nn.Linear(20, 9)).double()
    for parameter in model.parameters():
        parameter.data = torch.from_numpy(rng.normal(0, 0.3, parameter.shape))
    optimizer = LHOpt(model, 300, policy=name)
    while len(optimizer.history) < 8:
        tokens = torch.from_numpy(rng.integers(9, size=32))
        nn.functional.cross_entropy(model(tokens), tokens * torch.from_numpy(rng.integers(2, 4, 32)) % 9).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {entry: round(value, 5) for entry, value in optimizer.history[-1]["observation"].items()}


@pytest.mark.parametrize("name", ["adamw", "muon", "shampoo"])
def test_a_shipped_policy_is_not_stale(name):
    assert Policy.load(name).rule == name
    assert SHIPPED.stat().st_size < 1_000_000
    assert trace(name) == pytest.approx(json.loads(RECORD.read_text())[name], abs=1e-3)


if __name__ == "__main__":
    RECORD.write_text(json.dumps({name: trace(name) for name in SHIPPED_RULES}, indent=1) + "\n")
