"""Population-based training (Jaderberg et al. 2017): the worst members become copies of the best, and then explore."""

import gymnasium as gym
import numpy as np

MEMBERS, DECISIONS = 6, 16

# The starting rate is far too low, so the population has to find a better one. With `shared`, luck plays no part.
moves = {"actions": ["lr"], "tensor_actions": [], "action_type": "discrete", "decisions": DECISIONS}
envs = gym.make_vec("lhopt_env:LHOpt-v2", MEMBERS, task="diabetes-mlp", lr=1e-5, shared=True, **moves)
envs.reset(seed=0)
envs.action_space.seed(0)
returns = np.zeros(MEMBERS)
for decision in range(1, DECISIONS + 1):
    _, rewards, terminated, _, infos = envs.step(envs.action_space.sample())
    returns += rewards
    if decision < DECISIONS:
        ranking = np.argsort(returns)
        for worst, best in zip(ranking[:3], ranking[::-1], strict=False):
            envs.unwrapped.copy_member(best, worst)
            returns[worst] = returns[best]

winner = returns.argmax()
print(
    f"Validation loss {infos['validation_loss'][winner]:.3f}, at the rate {infos['hyperparameters']['lr'][winner]:.1e}"
)
