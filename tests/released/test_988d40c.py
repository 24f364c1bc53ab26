"""The files that the release 988d40c wrote."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lhopt_env import Policy
from lhopt_env.benchmarks.loading import load_results
from lhopt_env.cli import main

FOLDER = Path(__file__).with_name("988d40c")
scenarios = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("scenarios.py"))))


@pytest.mark.parametrize("name", scenarios.LOOPS)
def test_a_state_from_mid_run_ends_where_it_would_have(name):
    saved = torch.load(FOLDER / f"{name}.pt", weights_only=True)
    model, optimizer = scenarios.begin(name, FOLDER)
    found = scenarios.resume(model, optimizer, saved)
    with np.load(FOLDER / "trajectories.npz") as released:
        expected = {key: released[f"loop/{name}/{key}"] for key in found}
    if name not in ("adamw", "sgd", "muon"):
        # The shipped policies of that release had heuristics that have since gone, and Shampoo has changed.
        decided = sum(step <= scenarios.STOP for step in found["counts"][1:])
        for key in ("observations", "hyperparameters"):
            found[key], expected[key] = found[key][:decided], expected[key][:decided]
        weights = found.pop("weights")
        if name == "shampoo":
            scenarios.assert_ends_near(weights, expected["weights"], saved)
    for key, values in found.items():
        np.testing.assert_allclose(values, expected[key], 1e-4, 1e-4, err_msg=key)


def test_training_resumes_from_the_checkpoint(tmp_path):
    out = shutil.copytree(FOLDER / "training", tmp_path / "training")
    before = json.loads((out / "summary.json").read_text())
    assert main(["train", "--resume", "--episodes", "4", "--workers", "1", "--out", str(out)]) == 0
    after = json.loads((out / "summary.json").read_text())
    assert (after["episodes"], after["updates"]) == (before["episodes"] + 4, before["updates"] + 1)
    old, new = (Policy.load(folder / "policy.safetensors") for folder in (FOLDER / "training", out))
    np.testing.assert_allclose(new.act(np.ones(2)), old.act(np.ones(2)), atol=0.02)


def test_the_results_open_whole():
    stored = json.loads((FOLDER / "results.json").read_text())
    opened = json.loads(load_results(FOLDER / "results.json").to_json())
    # Format 2 adds these. The one task overfits, so each method's worst loss is its loss on that task.
    for row in opened["summary"]:
        assert row.pop("worst_loss") is None
        assert row.pop("worst_overfit_loss") == {"task": "digits-conv", "ratio": row["loss_ratio"]["value"]}
    assert opened["tasks"][0].pop("overfits") is True
    assert opened.pop("over_training_seeds") == []
    assert opened | {"format": 1} == stored
