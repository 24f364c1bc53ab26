"""A user's own agent and family, from a file."""

import json
import sys

import pytest
import torch

from lhopt_env import references
from lhopt_env.benchmarks.identity import digest
from lhopt_env.cli import main

AGENTS = """
import threading
from pathlib import Path

import numpy as np
import torch

from lhopt_env import Agent, Family, Hyperparameter, Tracker
from mine import overfits
from my_constants import rise

WEIGHT = torch.load(Path(__file__).with_name("weight.pt"))


class Counting(Agent):
    settings = {"rule": "adamw", "decisions": 4, "observers": (Tracker("mine", lambda snapshot: np.array([0.25])),)}
    made = 0

    def act(self, observation):
        self.made += 1
        return np.array([rise() * WEIGHT.item() * observation[0] * self.made, 0, 0])


def plain(observation):
    return {"lr": 0.5, "lr-tensor-0": 0.25, "smoothing": -0.5}


plain.settings = {
    "rule": torch.optim.RMSprop,
    "actions": ("lr", Hyperparameter("smoothing", start=0.1, apply=lambda model, value: None)),
    "tensor_actions": ("lr",),
}


def locked(observation, lock=threading.Lock()):
    return {}


family = Family(lambda rng: type(overfits)(**vars(overfits) | {"steps": int(rng.integers(2, 8))}))
"""


@pytest.fixture
def agents(tmp_path, task_file, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    torch.save(torch.ones(1), tmp_path / "weight.pt")
    (tmp_path / "my_constants.py").write_text("def rise(): return 1")
    (tmp_path / "my_agents.py").write_text(AGENTS)
    yield tmp_path / "my_agents.py"
    forget()


def forget():
    """As a new command would."""
    references._run_file.cache_clear()
    for name in ("mine", "my_constants"):
        sys.modules.pop(name, None)


def rate_moves(entry):
    return [made["moves"][0] for made in entry["runs"][0]["outcome"]["decisions"]]


@pytest.mark.slow
def test_an_agent_with_memory_and_a_tracker_reaches_a_worker_with_its_controls(agents, tmp_path):
    flags = ["--policy", f"{agents}:Counting", "--task", f"{agents}:family", "--methods", "policy", "controls"]
    assert main(["bench", *flags, "--workers", "1", "--no-wall-clock", "--out", str(tmp_path / "out")]) == 0
    tasks = json.loads((tmp_path / "out/results.json").read_text())["tasks"]
    assert [task["name"] for task in tasks] == [f"{agents}:family@{seed}" for seed in range(3)]
    methods = max(tasks, key=lambda task: task["steps"])["methods"]
    assert rate_moves(methods["policy"])[:2] == [0.25, 0.5]
    assert sum(rate_moves(methods["blind"])) > 0
    assert not any(rate_moves(methods["rule-tuned"]))


def test_a_plain_function_with_a_rule_and_actions_of_its_own_is_judged_with_every_control(agents, judge):
    methods = ("policy", "controls", "accumulation")
    entries = judge("overfits", policy=f"{agents}:plain", methods=methods, seeds=1).tasks[0].methods
    for name in ("policy", "blind", "fixed-accumulation"):
        assert entries[name].runs[0].outcome.decisions[0]["moves"] == [0.5, -0.5, 0.25]
    assert entries["rule-tuned"].runs[0].outcome.decisions[0]["hyperparameters"]["smoothing"] == 0.1


def test_runs_are_kept_until_the_agent_its_tracker_its_weights_or_an_import_changes(agents, judge, executed):
    def made():
        forget()
        executed.clear()
        judge("overfits", policy=f"{agents}:Counting", methods=("policy",), seeds=1)
        return sum(run.kind == "lhopt" for run in executed)

    assert (made(), made()) == (1, 0)
    for old, new in (("self.made += 1", "self.made += 2"), ("[0.25]", "[0.5]")):
        agents.write_text(agents.read_text().replace(old, new))
        assert made() == 1
    torch.save(torch.zeros(1), agents.with_name("weight.pt"))
    assert made() == 1
    agents.with_name("my_constants.py").write_text("def rise(): return 2")
    assert (made(), made()) == (1, 0)


def test_a_digest_ignores_the_order_of_a_set():
    assert list({0, 8}) != list({8, 0})
    assert digest([{0, 8}]) == digest([{8, 0}]) != digest([{0, 9}])


def test_an_agent_that_cannot_be_copied_is_refused_before_any_run(agents, judge, executed):
    with pytest.raises(ValueError, match=r"locked cannot be sent to the workers.*lock"):
        judge("overfits", policy=f"{agents}:locked", methods=("policy",))
    assert executed == []
