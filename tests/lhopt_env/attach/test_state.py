import io
import math
import multiprocessing
import os
import signal
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from lhopt_env import LHOpt
from lhopt_env.files import write_atomically

STEPS = 40


def begin(policy, width=12):
    torch.manual_seed(0)
    hidden = [nn.Linear(6, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    model = nn.Sequential(*hidden, nn.Linear(width, 1))
    return model, LHOpt(model, STEPS, policy=policy, accumulation=2)


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(8, 6, generator=torch.Generator().manual_seed(step)) * (math.nan if step % 9 == 6 else 1)
        loss = (model(x) - x[:, :1]).square().mean()
        loss.backward()
        optimizer.step(loss=loss)
        optimizer.zero_grad()
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_run_killed_at_a_random_step_ends_with_the_same_weights(make_policy, tmp_path):
    policy = make_policy(decisions=6)
    expected = train(*begin(policy), range(STEPS))

    def doomed(path, last):
        model, optimizer = begin(policy)
        for step in range(last):
            if step % 3 == 0:
                file = io.BytesIO()
                torch.save((step, model.state_dict(), optimizer.state_dict()), file)
                write_atomically(path, file.getvalue())
            train(model, optimizer, [step])
        os.kill(os.getpid(), signal.SIGKILL)

    for last in np.random.default_rng(0).choice(np.arange(1, STEPS), 20, replace=False).tolist():
        process = multiprocessing.get_context("fork").Process(target=doomed, args=(tmp_path / f"{last}.pt", last))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        step, weights, state = torch.load(tmp_path / f"{last}.pt", weights_only=True)
        model, optimizer = begin(policy)
        optimizer.load_state_dict(state)
        model.load_state_dict(weights)
        assert torch.equal(train(model, optimizer, range(step, STEPS)), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("stop", [1, 6])
def test_distributed_checkpoints_in_one_process_with_state_in_bfloat16(make_policy, monkeypatch, tmp_path, stop):
    monkeypatch.setattr("lhopt_env.optim.rules.COMPACT_FROM", 0)
    policy = make_policy(decisions=6)
    model, optimizer = begin(policy)
    train(model, optimizer, range(stop))
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    other, second = begin(policy)
    state = dict(zip("mo", get_state_dict(other, second), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(other, second, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert torch.equal(train(other, second, range(stop, STEPS)), train(model, optimizer, range(stop, STEPS)))
    assert (second.history, second.skips) == (optimizer.history, optimizer.skips)


def test_asking_for_the_state_before_the_first_step_moves_no_clock(make_policy):
    policy = make_policy(decisions=6)
    model, optimizer = begin(policy)
    optimizer.load_state_dict(optimizer.state_dict())
    get_state_dict(model, optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(train(model, optimizer, range(STEPS)), train(*begin(policy), range(STEPS)))


def test_a_flattened_state_and_one_of_another_model_are_refused():
    model, optimizer = begin(None)
    train(model, optimizer, range(2))
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, state = get_state_dict(model, optimizer, options=options)
    with pytest.raises(ValueError, match="flatten_optimizer_state_dict"):
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
    with pytest.raises(ValueError, match=r"0\.weight has shape \(12, 6\), but the parameter has shape \(8, 6\)"):
        begin(None, width=8)[1].load_state_dict(optimizer.state_dict())


def test_buffers_loaded_after_the_optimiser_was_made_survive_an_invalid_first_step():
    trained = begin(None)
    expected = train(*trained, range(4))
    model, optimizer = begin(None)
    model.load_state_dict(trained[0].state_dict())
    assert torch.equal(train(model, optimizer, [6]), expected)
