"""Files of the release 23fb9bf, whose states have format 5. This file wrote them, as a script there."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.policy.network import SHIPPED

FOLDER = Path(__file__).with_name("23fb9bf")
STOP, LATER = 40, 50
TOKENS = torch.from_numpy(np.random.RandomState(0).randint(260, size=(LATER, 512)))
# Each has its keywords, those that have gone since, and how far it may stray, as a share of its move.
RUNS = {
    "default": ({"total_steps": 100, "policy": FOLDER / "shampoo.safetensors"}, {}, 0.01),
    "whitened-table": (
        {"total_steps": 100, "policy": None, "lr": 0.003},
        {"largest_vocabulary": 300, "fade_below": 0},
        0.01,
    ),
    "long": ({"total_steps": 9000, "policy": None, "clock": "quadratic"}, {"heuristics": {"marked_examples": 9}}, 0.1),
}


def begin(name, **gone):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(260, 2), nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1))
    return model, LHOpt(model, **RUNS[name][0], **gone)


def run(model, optimizer, stop):
    for x in TOKENS[optimizer.steps : stop]:
        (model(x)[:, 0] - x.sin()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_as_it_would_have(name):
    saved, (model, optimizer) = torch.load(FOLDER / f"{name}.pt", weights_only=True), begin(name)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert optimizer.history == saved["history"]
    for parameter, state in zip(model.parameters(), saved["optimizer"]["state"].values(), strict=True):
        assert torch.equal(optimizer.state[parameter]["momentum"], state["momentum"])
    move = saved["later"] - run(model, optimizer, STOP)
    assert (run(model, optimizer, LATER) - saved["later"]).norm() < RUNS[name][2] * move.norm()


if __name__ == "__main__":
    shutil.copy(SHIPPED, FOLDER)
    for name, (_, gone, _) in RUNS.items():
        model, optimizer = begin(name, **gone)
        run(model, optimizer, STOP)
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "history": optimizer.history}
        torch.save(copy.deepcopy(saved) | {"later": run(model, optimizer, LATER)}, FOLDER / f"{name}.pt")
