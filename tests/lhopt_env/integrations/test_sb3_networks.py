import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from lhopt_env import Policy
from lhopt_env.env.spaces import Spaces
from lhopt_env.integrations.sb3 import PopulationVecEnv, TensorPolicy, as_policy, layout_of

ROWS = {"actions": ["lr"], "tensor_observers": ["log-update-size"], "tensor_actions": ["lr"], "decisions": 4}


def widths(layers):
    return [layer.out_features for layer in layers if isinstance(layer, nn.Linear)]


@pytest.mark.parametrize("action_type", ["discrete", "continuous"])
@pytest.mark.parametrize(
    ("net_arch", "actor", "critic"),
    [
        (None, [64, 64], [64, 64]),
        ((7, 5), [7, 5], [7, 5]),
        ({"pi": [6], "vf": [9, 4]}, [6], [9, 4]),
        ({"vf": [9]}, [], [9]),
        ([], [], []),
    ],
)
def test_a_tensor_policy_trains_saves_and_loads_with_sb3s_net_arch(
    make_task, tmp_path, action_type, net_arch, actor, critic
):
    envs = PopulationVecEnv(2, id="LHOpt-v2", task=make_task(steps=10), action_type=action_type, stack=False, **ROWS)
    keywords = {"layout": layout_of(envs), "net_arch": net_arch}
    model = PPO(TensorPolicy, envs, policy_kwargs=keywords, n_steps=4, batch_size=8, n_epochs=1, seed=0).learn(8)
    trunks = model.policy.mlp_extractor
    assert (widths(trunks.actor), widths(trunks.shared)[:-1], widths(trunks.critic)) == (actor, actor, critic)

    for weight in model.policy.parameters():
        nn.init.normal_(weight, std=0.1)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy.pt")
    as_policy(model).save(tmp_path / "agent.safetensors")
    seen = envs.reset()
    expected = model.policy(torch.from_numpy(seen), deterministic=True)
    for loaded in (TensorPolicy.load(tmp_path / "policy.pt"), PPO.load(tmp_path / "model").policy):
        torch.testing.assert_close(loaded(torch.from_numpy(seen), deterministic=True), expected, rtol=0, atol=0)
    moves = Spaces(envs.settings).moves(model.predict(seen[0], deterministic=True)[0])[0]
    np.testing.assert_allclose(Policy.load(tmp_path / "agent.safetensors").act(seen[0]), moves, atol=1e-5)


@pytest.mark.parametrize("net_arch", [{"pi": [8], "qf": [8]}, {"pi": 8}, [8, 0], [8.5], 8, "big"])
def test_a_net_arch_that_means_nothing_is_named(make_task, net_arch):
    env = gym.make("LHOpt-v2", task=make_task())
    with pytest.raises(ValueError, match="net_arch must be"):
        PPO(TensorPolicy, env, policy_kwargs={"layout": layout_of(env), "net_arch": net_arch})


def test_normalised_rows_are_refused(make_task):
    envs = PopulationVecEnv(2, id="LHOpt-v2", task=make_task(steps=10), stack=False)
    model = PPO(TensorPolicy, VecNormalize(envs), policy_kwargs={"layout": layout_of(envs)}, n_steps=4, batch_size=8)
    with pytest.raises(ValueError, match="norm_obs=False"):
        model.learn(8)
