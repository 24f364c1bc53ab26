"""A policy and a state from mid-run, in version 2 of their formats. They are never made again."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch

FOLDER = Path(__file__).with_name("formats-2")
scenarios = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("scenarios.py"))))


def test_the_state_ends_where_it_would_have():
    saved = torch.load(FOLDER / "state.pt", weights_only=True)
    assert saved["optimizer"]["param_groups"][0]["lhopt"]["format"] == 2
    model, optimizer = scenarios.begin("shipped-shampoo-new", FOLDER)
    found = scenarios.resume(model, optimizer, saved)
    scenarios.assert_ends_near(found["weights"], saved["final"].numpy(), saved)
