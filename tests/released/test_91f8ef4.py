"""Files of the release 91f8ef4, the last before the agent for every tensor. This file wrote them, as a script there."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt, Policy
from lhopt_env.agents.train import train

FOLDER = Path(__file__).with_name("91f8ef4")
STOP, STEPS = 40, 100
X = torch.from_numpy(np.random.RandomState(0).normal(size=(STEPS, 64, 4))).float()
RUNS = {
    "default": {},
    "muon": {"rule": "muon"},
    "no-policy": {"policy": None, "lr": 0.01},
    "per-tensor": {"policy": FOLDER / "training/policy.safetensors"},
}


def begin(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1))
    model[0].bias.requires_grad_(False)
    return model, LHOpt(model, STEPS, **RUNS[name])


def run(model, optimizer, stop):
    for x in X[optimizer.steps : stop]:
        # Unscaled inputs bring out the heuristic that damped a first layer.
        (model(30 * x) - x.sin().sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def resume(name):
    saved, (model, optimizer) = torch.load(FOLDER / f"{name}.pt", weights_only=True), begin(name)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert optimizer.history == saved["history"]
    return saved, model, optimizer


@pytest.mark.parametrize("name", RUNS)
def test_a_run_takes_the_step_that_it_would_have_and_finishes(name):
    saved, model, optimizer = resume(name)
    start = run(model, optimizer, STOP)
    assert (run(model, optimizer, STOP + 1) - saved["next"]).norm() < 0.05 * (saved["next"] - start).norm()
    run(model, optimizer, STEPS)
    assert optimizer.finished
    assert len(optimizer.history) > len(saved["history"]) + 5


def test_a_run_with_its_own_policy_ends_where_it_would_have():
    saved, model, optimizer = resume("per-tensor")
    torch.testing.assert_close(run(model, optimizer, STEPS), saved["final"], rtol=0, atol=1e-4)


def test_training_with_a_memory_and_per_tensor_actions_resumes(tmp_path):
    out = shutil.copytree(FOLDER / "training", tmp_path / "training")
    before = json.loads((out / "summary.json").read_text())
    tally = train(out=out, resume=True, episodes=4, ppo_lr=1e-9, workers=1)
    assert (tally.episodes, tally.updates) == (before["episodes"] + 4, before["updates"] + 1)
    old, new = (Policy.load(folder / "policy.safetensors") for folder in (FOLDER / "training", out))
    np.testing.assert_allclose(np.concatenate([*map(np.ravel, new.weights.values())]), _flat(old, new), atol=1e-6)


def _flat(policy, order):
    return np.concatenate([policy.weights[name].ravel() for name in order.weights])


if __name__ == "__main__":
    shape = {"layers": [4], "memory": 3, "observers": ["progress"], "tensor_observers": ["log-update-size"]}
    size = {"steps": 20, "cohort_size": 4, "cohorts": 1, "episodes": 24, "workers": 1, "ppo_lr": 0.03}
    train(out=FOLDER / "training", task=["diabetes-mlp"], tensor_actions=["lr", "momentum"], **shape, **size)
    shutil.rmtree(FOLDER / "training/tensorboard")
    for name in RUNS:
        model, optimizer = begin(name)
        run(model, optimizer, STOP)
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "history": optimizer.history}
        saved = copy.deepcopy(saved) | {"next": run(model, optimizer, STOP + 1), "final": run(model, optimizer, STEPS)}
        torch.save(saved, FOLDER / f"{name}.pt")
