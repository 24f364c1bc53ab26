"""A compiled population against the one that needs no compiler."""

import dataclasses
import logging

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env.backends.c import pointwise
from lhopt_env.backends.c.kernel import Kernel
from lhopt_env.backends.compiled import FEWEST_MEMBERS
from lhopt_env.compiler.toolchain import toolchain
from lhopt_env.optim.native.library import library
from lhopt_env.tasks import models
from lhopt_env.tasks.examples import Examples, held_out
from lhopt_env.tasks.task import Task

pytestmark = [
    pytest.mark.skipif(library() is None, reason="needs a C compiler"),
    pytest.mark.filterwarnings("error:.*cannot be stacked"),
]


def labelled(model, *shape):
    generator = torch.Generator().manual_seed(0)
    data = (torch.randn(60, *shape, generator=generator), torch.randint(3, (60,), generator=generator))
    return Task(model, models.classification_loss, Examples(data, 6), held_out(*data), steps=30)


def language(model):
    tokens = torch.randint(7, (60, 4), generator=torch.Generator().manual_seed(0))
    return Task(model, models.next_token_loss, Examples((tokens,), 5), steps=30)


def play(task, members=FEWEST_MEMBERS + 1, **settings):
    envs = gym.make_vec("LHOpt-v2", members, task=task, decisions=3, lr=0.01, **settings)
    envs.action_space.seed(0)
    results = [envs.reset(seed=0)[0]]
    for _ in range(2):
        observations, rewards, _, _, infos = envs.step(envs.action_space.sample())
        results += [observations, rewards, infos["updates"], infos["skipped_steps"]]
    return np.column_stack(results)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (labelled(lambda: models.convnet((2, 3, 4), 4, 3, batch_norm=True), 2, 4, 4), {"rule": "adamw"}),
        (language(lambda: models.TransformerLM(7, 3, 4, 1, expansion=2)), {"rule": "sgd"}),
        (language(lambda: models.RecurrentLM(7, 3, 4, nn.LSTM)), {"rule": "muon", "shared": True}),
        (labelled(lambda: models.mlp((5, 5, 5, 3), nn.SiLU), 5), {"rule": "shampoo", "update_cost": 0.5}),
    ],
    ids=lambda each: each["rule"] if isinstance(each, dict) else "",
)
def test_it_equals_the_plain_stack(task, settings, caplog, monkeypatch):
    expected = play(task, compile=False, fault_rate=0.1, **settings)
    calls, call = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    with caplog.at_level(logging.INFO, "lhopt_env"):
        np.testing.assert_allclose(play(task, fault_rate=0.1, **settings), expected, atol=2e-3)
    assert len(calls) > 10
    assert "not compiled" not in caplog.text


def test_a_pass_that_cannot_be_compiled_is_still_stacked(caplog):
    task = labelled(lambda: nn.Sequential(nn.Dropout(0.1), nn.Linear(5, 3)), 5)
    with caplog.at_level(logging.INFO, "lhopt_env"):
        assert np.isfinite(play(task)).all()
    assert "The pass is not compiled" in caplog.text


def test_a_pass_that_compiles_wrongly_is_left_to_torch(monkeypatch, caplog):
    monkeypatch.setitem(pointwise._TEMPLATES, "tanh", ("{0}", {"self": None}))
    task = labelled(lambda: models.mlp((5, 4, 3), nn.Tanh), 5)
    with caplog.at_level(logging.INFO, "lhopt_env"):
        np.testing.assert_allclose(play(task), play(task, compile=False), atol=2e-3)
    assert "differ from torch's" in caplog.text


def test_a_built_in_task_is_compiled_under_a_float64_default(caplog):
    torch.set_default_dtype(torch.float64)
    try:
        with caplog.at_level(logging.INFO, "lhopt_env"):
            found = play("diabetes-mlp", steps=12)
    finally:
        torch.set_default_dtype(torch.float32)
    assert "not compiled" not in caplog.text
    np.testing.assert_allclose(found, play("diabetes-mlp", steps=12), atol=1e-4)


def test_a_label_out_of_range_raises_torchs_own_error():
    good, bad = ([torch.ones(2, 5), torch.tensor([0, label])] for label in (1, 3))
    task = dataclasses.replace(labelled(lambda: nn.Linear(5, 3), 5), train=[good, good, bad], validation=None)
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        play(task)


def test_without_a_compiler_it_warns_and_runs(monkeypatch, tmp_path):
    task = dataclasses.replace(labelled(lambda: nn.Linear(5, 3), 5), validation=None)
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    monkeypatch.setattr("lhopt_env.backends.compiled.toolchain", toolchain.__wrapped__)
    with pytest.warns(UserWarning, match="without a C compiler.*missing cannot be run"):
        found = play(task)
    assert np.array_equal(found, play(task, compile=False))
