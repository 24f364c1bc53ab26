"""Where a benchmark's runs are made: on a device, or on Ray."""

import json
from dataclasses import replace

import pytest
import torch

from lhopt_env.benchmarks import worker
from lhopt_env.benchmarks.runs import Run
from lhopt_env.cli import main
from lhopt_env.tasks.job import Job


def test_only_another_kind_of_device_changes_a_key():
    run = Run("task", "adamw", {"lr": 0.5}, seed=2)
    assert run.key == replace(run, device="cpu:0").key == "adamw lr=0.5 budget=1 seed=2"
    assert replace(run, device="cuda:1").key == replace(run, device="cuda").key != run.key


@pytest.mark.parametrize(
    "device",
    ["cpu:0", pytest.param("cuda:0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))],
)
def test_every_run_and_timing_is_on_the_device(judge, policy_file, monkeypatch, device):
    devices, draw = [], Job.next_batch
    monkeypatch.setattr(worker, "TIMING_SECONDS", 0.0)
    monkeypatch.setattr(Job, "next_batch", lambda job: devices.append(str(job.device)) or draw(job))
    methods = ("policy", "sgd", "cosine")
    results = judge("overfits", policy=str(policy_file), methods=methods, seeds=1, wall_clock=True, device=device)
    # The task's fingerprint comes first, and is always taken on the CPU.
    assert devices[:3] == ["cpu"] * 3
    assert set(devices[3:]) == {device}
    assert all(entry.step_seconds > 0 and not entry.diverged for entry in results.tasks[0].methods.values())


def test_a_missing_device_is_refused_before_any_work(tmp_path, capsys):
    assert main(["bench", "--suite", "smoke", "--device", "cuda:99", "--out", str(tmp_path / "out")]) == 2
    assert "'cuda:99' cannot be used here" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_ray_gives_the_losses_that_this_process_does(judge, task_file, policy_file, tmp_path, monkeypatch):
    flags = ["--task", f"{task_file}:overfits", "--policy", str(policy_file), "--methods", "policy", "--seeds", "1"]
    assert main(["bench", *flags, "--ray", "local", "--workers", "1", "--out", str(tmp_path / "ray")]) == 0
    (found,) = json.loads((tmp_path / "ray/results.json").read_text())["tasks"]
    monkeypatch.setenv("LHOPT_CACHE", str(tmp_path / "another"))
    (expected,) = judge("overfits", policy=str(policy_file), methods=("policy",), seeds=1).tasks
    assert found["ladder"]["losses"] == pytest.approx(expected.sweep.losses)
    assert found["methods"]["policy"]["runs"][0]["outcome"]["loss"] == pytest.approx(
        expected.methods["policy"].runs[0].outcome.loss
    )
