import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch

from lhopt_env import Policy
from lhopt_env.policy.settings import PolicySettings


def test_a_policy_survives_its_file(make_policy, tmp_path):
    policy = make_policy(rule="muon", actions=["lr", "momentum-head"], decisions=9)
    policy.save(tmp_path / "p.safetensors")
    loaded = Policy.load(tmp_path / "p.safetensors")
    observations = np.random.default_rng(0).normal(size=(5, len(policy.observation_names)))
    assert loaded.settings == policy.settings
    assert np.array_equal(loaded.act(observations), policy.act(observations))


def test_a_discrete_move_is_the_mean_log_factor():
    settings = PolicySettings(actions=["momentum"], observers=["progress"], tensor_actions=[], tensor_observers=[])
    weights = {"centre": [0], "spread": [1], "0.weight": np.zeros((3, 1)), "0.bias": np.log([0.1, 0.2, 0.7])}
    policy = Policy(settings, weights)
    assert policy.act(np.zeros(1)) == pytest.approx([0.6 * np.log(4 / 3)])
    with pytest.raises(ValueError, match="make_env"):
        policy.act(np.zeros(3))


@pytest.mark.parametrize(
    ("gated", "reading", "share"),
    [(False, 0, 1), (True, 0, 0), (True, 0.25, 1), ("softly", 0, 0), ("softly", 0.25, 0.25), ("softly", 3, 1)],
)
def test_a_stored_gate_lets_through_its_share_of_a_move(tmp_path, gated, reading, share):
    settings = PolicySettings(
        actions=["lr", "weight-decay"],
        observers=["log-planned-passes", "log-weights-per-example"],
        tensor_actions=[],
        tensor_observers=[],
    )
    weights = {"centre": np.zeros(2), "spread": np.ones(2), "0.weight": np.zeros((2, 2)), "0.bias": np.full(2, 0.5)}
    Policy(settings, weights, output="clipped", gated=gated).save(tmp_path / "p.safetensors")
    moves = Policy.load(tmp_path / "p.safetensors").act(np.full(2, reading))
    assert moves == pytest.approx(Policy(settings, weights, output="clipped").act(np.zeros(2)) * [1, share])
    assert moves[0] == pytest.approx(np.log(4) / 2)


def described(policy, **changes):
    return safetensors.numpy.save(policy.weights, {"lhopt": json.dumps(policy._description() | changes)})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda policy: b"", "damaged"),
        (lambda policy: described(policy)[:-40], "damaged"),
        (lambda policy: described(policy)[:-4] + b"\0\0\0\1", "do not match their checksum"),
        (lambda policy: pickle.dumps(policy.weights), "not a policy file"),
        (lambda policy: safetensors.numpy.save(policy.weights), "holds no lhopt policy"),
        (lambda policy: described(policy, format=9), "format is version 9"),
        (lambda policy: described(policy, settings={"actions": ["lr"]}), "its observations and actions need"),
        (lambda policy: described(policy, settings={"rule": "lion"}), "Unknown rule 'lion'"),
        (lambda policy: described(policy, observation_names=["loss"]), "observation_names do not match"),
    ],
)
def test_a_bad_file_gets_one_clear_error(make_policy, tmp_path, content, message):
    (tmp_path / "p.safetensors").write_bytes(content(make_policy()))
    with pytest.raises(ValueError, match=message) as caught:
        Policy.load(tmp_path / "p.safetensors")
    assert "p.safetensors" in str(caught.value)


def test_a_file_cannot_have_a_python_file_run(make_policy, tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (tmp_path / "p.safetensors").write_bytes(described(make_policy(), settings={"rule": f"{tmp_path}/mine.py:rule"}))
    with pytest.raises(ValueError, match="never runs one"):
        Policy.load(tmp_path / "p.safetensors")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("cell", [torch.nn.GRU, torch.nn.LSTM])
def test_a_recurrent_policy_computes_what_torch_does(cell):
    torch.manual_seed(0)
    memory, head, seen = cell(2, 3, num_layers=2), torch.nn.Linear(2 + 3, 1), torch.randn(5, 2)
    weights = {f"{cell.__name__.lower()}.{name}": tensor for name, tensor in memory.state_dict().items()}
    weights |= {f"0.{name}": tensor for name, tensor in head.state_dict().items()}
    weights = {name: tensor.numpy() for name, tensor in weights.items()} | {"centre": [0, 0], "spread": [1, 1]}
    settings = PolicySettings(
        observers=["progress", "log-steps"], actions=["lr"], tensor_observers=(), tensor_actions=()
    )
    policy = Policy(settings, weights, output="squashed")
    expected = np.log(4) * head(torch.cat([seen, memory(seen)[0]], 1)).tanh().detach().numpy()
    first, second = policy.fork(), policy.fork()
    np.testing.assert_allclose([(first.act(x), second.act(-x))[0] for x in seen.numpy()], expected, atol=1e-6)


def test_a_runs_folder_or_checkpoint_points_to_its_policy_file(make_policy, tmp_path):
    make_policy().save(tmp_path / "policy.safetensors")
    (tmp_path / "checkpoint.pt").write_bytes(b"not a policy")
    for source in (tmp_path, tmp_path / "checkpoint.pt"):
        with pytest.raises((FileNotFoundError, ValueError), match=r"Did you mean .*policy\.safetensors"):
            Policy.load(source)
