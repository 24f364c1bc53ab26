import json
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest

from lhopt_env import Policy
from lhopt_env.benchmarks import baselines, controllers
from lhopt_env.cli import main

TASKS = ("mini-poisson-0.001", "mini-poisson-1")


@pytest.fixture
def command(tmp_path, monkeypatch):
    """In this process, on two tasks."""
    monkeypatch.setattr(baselines, "open_workers", lambda count: ThreadPoolExecutor(1))
    monkeypatch.setattr(baselines, "EPISODES", 1)
    for module in (baselines, controllers):
        monkeypatch.setattr(module, "SPLITS", {"train": ("mini-least-squares-0.001",), "test": TASKS})
    return lambda *more: main(["baselines", "--out", str(tmp_path), *map(str, more)])


def scores(folder):
    return {name: each["scores"] for name, each in json.loads((folder / "scores.json").read_text())["methods"].items()}


def test_it_scores_a_trained_agent_as_the_environment_does_and_keeps_its_results(command, tmp_path, capsys):
    assert command("--methods", "neutral", "best-fixed", "sac", "--seeds", 1, "--decisions", 2, "--members", 1) == 0
    found, policy = scores(tmp_path), Policy.load(tmp_path / "sac-0.safetensors")
    assert found["neutral"][0] + found["best-fixed"][0] == pytest.approx([0, 0, 1, 1], abs=0.15)
    env = gym.make("LHOptMini-v0", split="test", action_type="continuous")
    observation, info = env.reset(seed=0, options={"task": TASKS[0]})
    while "score" not in info:
        observation, *_, info = env.step(policy.predict(observation)[0])
    assert found["sac"][0][0] == pytest.approx(info["score"], abs=1e-6)
    assert "| Best fixed " in (tmp_path / "table.md").read_text() in capsys.readouterr().out + "\n"
    assert command("--methods", "neutral") == command("--methods", "pbo", "--overwrite") == 2
    assert "already exists" in (errors := capsys.readouterr().err) and "Choose from: neutral, random" in errors
    assert command("--methods", "neutral", "--seeds", 1, "--policy", tmp_path / "sac-0.safetensors", "--overwrite") == 0
    assert scores(tmp_path)["yours"] == found["sac"]
    assert "P(Yours is better)" in capsys.readouterr().out


def test_the_hypergradient_mends_a_low_rate():
    assert controllers.episode_score(controllers.Hypergradient(0.5), TASKS[0], 0) > 0.5


@pytest.mark.slow
def test_every_method_runs(command, tmp_path):
    assert command("--seeds", 1, "--decisions", 2, "--members", 1) == 0
    found = scores(tmp_path)
    assert [*found] == [*baselines.METHODS]
    assert min(*found["pbt"][0], *found["shipped"][0]) > 0.5
