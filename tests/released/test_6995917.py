"""Files of the release 6995917, whose states have format 4. This file wrote them, as a script there."""

import copy
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.policy.network import SHIPPED

FOLDER = Path(__file__).with_name("6995917")
STOP, STEPS = 40, 100
X = torch.from_numpy(np.random.RandomState(0).normal(size=(STEPS, 64, 4))).float()


def begin():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    return model, LHOpt(model, STEPS, policy=FOLDER / "shampoo.safetensors")


def run(model, optimizer, stop):
    for x in X[optimizer.steps : stop]:
        (model(x) - x.sin().sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def test_a_run_with_that_releases_policy_ends_where_it_would_have():
    saved, (model, optimizer) = torch.load(FOLDER / "state.pt", weights_only=True), begin()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert optimizer.history == saved["history"]
    torch.testing.assert_close(run(model, optimizer, STEPS), saved["final"], rtol=0, atol=1e-3)


if __name__ == "__main__":
    shutil.copy(SHIPPED, FOLDER)
    model, optimizer = begin()
    run(model, optimizer, STOP)
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "history": optimizer.history}
    torch.save(copy.deepcopy(saved) | {"final": run(model, optimizer, STEPS)}, FOLDER / "state.pt")
