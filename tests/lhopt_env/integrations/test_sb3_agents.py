import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize
from torch import nn

from lhopt_env import LHOpt, Policy
from lhopt_env.env.spaces import Spaces
from lhopt_env.integrations.sb3 import PopulationVecEnv, TensorPolicy, as_policy, layout_of
from lhopt_env.policy.loading import load_agent

SETTINGS = {"rule": "sgd", "actions": ["lr", "momentum"], "decisions": 4, "scopes": ["hidden"]}
ON_POLICY = {"n_steps": 4, "batch_size": 8, "n_epochs": 1}
LSTM = {"lstm_hidden_size": 5, "n_lstm_layers": 2}
# The algorithm, its policy, the type of action, the keywords of its network, and whether our file holds it.
MODELS = {
    "ppo": (PPO, "MlpPolicy", "discrete", {}, True),
    "ppo-continuous": (PPO, "MlpPolicy", "continuous", {"activation_fn": nn.SiLU}, True),
    "sac": (SAC, "MlpPolicy", "continuous", {}, True),
    "recurrent": (RecurrentPPO, "MlpLstmPolicy", "continuous", LSTM, True),
    "unusual": (PPO, "MlpPolicy", "discrete", {"activation_fn": nn.Softsign}, False),
    "unusual-recurrent": (RecurrentPPO, "MlpLstmPolicy", "continuous", LSTM | {"activation_fn": nn.ELU}, False),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("id", ["LHOpt-v2", "LHOpt-v0"])
def test_an_agent_makes_its_models_moves_in_a_users_loop(make_task, tmp_path, id, name):
    algorithm, network, action_type, keywords, saveable = MODELS[name]
    settings = {"task": make_task(steps=10), "action_type": action_type, "compile": False, **SETTINGS}
    population = PopulationVecEnv(2, id=id, **settings)
    envs = VecNormalize(population, clip_obs=2.0)
    options = {"buffer_size": 16, "learning_starts": 4, "batch_size": 4} if algorithm is SAC else ON_POLICY
    model = algorithm(network, envs, policy_kwargs={"net_arch": [6]} | keywords, seed=0, **options).learn(8)
    for weight in model.policy.parameters():
        nn.init.normal_(weight, std=0.5)
    agent = as_policy(model)
    saveable &= not population.settings.per_tensor
    assert isinstance(agent, Policy) == saveable
    if saveable:
        agent.save(tmp_path / "p.safetensors")
        agent = Policy.load(tmp_path / "p.safetensors")
    else:
        with pytest.raises(ValueError, match="cannot hold"):
            agent.save(tmp_path / "p.safetensors")

    optimizer = LHOpt(layer := nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)), 20, policy=agent)
    for x in torch.randn(20, 4, 3):
        layer(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (optimizer.settings.rule, len(optimizer.history)) == ("sgd", 4)
    memory, resumed = None, load_agent(agent)
    for decision in optimizer.history:
        seen = np.array(list(decision["observation"].values()), dtype=np.float32)
        action, memory = model.predict(envs.normalize_obs(seen), memory, deterministic=True)
        np.testing.assert_allclose(decision["moves"], Spaces(population.settings).moves(action)[0], atol=1e-4)
        state, resumed = json.dumps(resumed.state_dict()), load_agent(agent)
        resumed.load_state_dict(json.loads(state))
        np.testing.assert_allclose(resumed.act(seen), decision["moves"], atol=1e-6)


def test_a_recurrent_agent_earns_what_its_model_does_in_evaluate_policy(make_task):
    no_rows = {"tensor_actions": [], "tensor_observers": []}
    envs = VecMonitor(PopulationVecEnv(2, id="LHOpt-v2", task=make_task(steps=10), decisions=4, **no_rows))
    model = RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=LSTM, seed=0, **ON_POLICY)
    for weight in model.policy.parameters():
        nn.init.normal_(weight, std=0.3)
    returns = []
    for player in (model, as_policy(model)):
        envs.seed(0)
        returns.append(evaluate_policy(player, envs, 4, return_episode_rewards=True)[0])
    assert len(set(returns[0])) == 4
    np.testing.assert_allclose(*returns, atol=1e-4)


def test_what_would_make_another_agent_than_the_trained_one_is_refused(make_task, tmp_path):
    keywords = {"task": make_task(steps=10), **SETTINGS}
    env, envs = gym.make("LHOpt-v2", **keywords), make_vec_env("LHOpt-v2", 2, env_kwargs=keywords)
    PPO("MlpPolicy", VecNormalize(envs), **ON_POLICY).learn(8).save(tmp_path / "model")
    loaded = PPO.load(tmp_path / "model")
    with pytest.warns(UserWarning, match="VecNormalize"):
        assert as_policy(loaded, env=env).settings["rule"] == "sgd"
    for model, other, words in [
        (loaded, None, "has no environment"),
        (loaded, gym.make("CartPole-v1"), "not one of lhopt_env's"),
        (loaded, gym.make("LHOpt-v2", task=make_task()), "settings of training"),
        (loaded, gym.wrappers.NormalizeObservation(env), "ObservationWrapper"),
        (PPO("MlpPolicy", VecFrameStack(envs, 2)), None, "changes the spaces"),
    ]:
        with pytest.raises(ValueError, match=words):
            as_policy(model, other)


@pytest.mark.parametrize(("network", "action_type"), [(TensorPolicy, "continuous"), ("MlpPolicy", "discrete")])
def test_agents_for_each_tensor_ignore_empty_rows(make_task, network, action_type):
    rows = {
        "id": "LHOpt-v2",
        "tensor_observers": ["log-update-size"],
        "tensor_actions": ["lr", "momentum"],
        "tensors": 8,
    }
    envs = PopulationVecEnv(2, task=make_task(steps=10), action_type=action_type, compile=False, **SETTINGS | rows)
    keywords = {"layout": layout_of(envs)} if network is TensorPolicy else {}
    model = PPO(network, envs, policy_kwargs=keywords, seed=0, **ON_POLICY).learn(8)
    for weight in model.policy.parameters():
        nn.init.normal_(weight, std=0.1)
    agent, seen = as_policy(model), envs.reset()[0]
    expected = Spaces(envs.settings).moves(model.predict(seen, deterministic=True)[0])[0]
    # The task's model has six tensors. A row has two entries, in the observation as in the action.
    np.testing.assert_allclose(agent.act(seen[:-4]), expected[:-4], atol=1e-5)
    larger = nn.Sequential(*(nn.Linear(2, 2) for _ in range(5)))
    if network is TensorPolicy:
        assert "momentum-tensor-9" in LHOpt(larger, 10, policy=agent).hyperparameters
    else:
        with pytest.raises(ValueError, match="10 trainable tensors"):
            LHOpt(larger, 10, policy=agent)
