"""Stable-Baselines3's PPO, fed with whole cohorts of episodes that workers played."""

from collections.abc import Generator, Sequence

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import RolloutBufferSamples

from lhopt_env.agents.episodes import STANDING_ENTRIES, Episodes
from lhopt_env.agents.network import CohortPolicy, inputs
from lhopt_env.agents.recipe import Recipe
from lhopt_env.agents.teacher import Teacher, bell
from lhopt_env.policy.layout import Layout
from lhopt_env.policy.network import TENSOR

MINIBATCHES = 6
IMITATION_STEPS, IMITATION_COPIES = 12_000, 6
# An entry that hardly varied in the first episodes, such as the share of skipped steps, must not be blown up.
SMALLEST_SPREAD = 0.05
# The spread of the first moves, as a share of each action's largest. More explores further and wrecks more runs.
FIRST_SPREAD = 0.6


class EpisodeBuffer(RolloutBuffer):
    """Deals whole episodes into minibatches, for a policy with a memory."""

    def get(self, batch_size: int | None = None) -> Generator[RolloutBufferSamples, None, None]:
        episodes = np.split(np.arange(self.buffer_size), np.flatnonzero(self.episode_starts[1:, 0]) + 1)
        columns = (self.observations, self.actions, self.values, self.log_probs, self.advantages, self.returns)
        for hand in np.array_split(np.random.permutation(len(episodes)), min(MINIBATCHES, len(episodes))):  # noqa: NPY002
            rows = np.concatenate([episodes[index] for index in hand])
            yield RolloutBufferSamples(*(self.to_torch(column[rows, 0]) for column in columns))


def _vary(observations: np.ndarray, names: Sequence[str], rng: np.random.Generator) -> None:
    """Swaps some scopes and trackers between runs, and adds noise. An empty scope stays empty.

    The actor then learns the teacher's own reasons, and not what happens to go with them in these families.
    """
    parts = np.array([name if "hyperparameters/" in name else name.rpartition("/")[2] for name in names])
    for part in np.unique(parts):
        swapped = np.flatnonzero(rng.random(len(observations)) < 0.3)
        observations[np.ix_(swapped, parts == part)] = observations[np.ix_(rng.permutation(swapped), parts == part)]
    spreads = np.outer(0.5 * rng.random(len(observations)), observations.std(0))
    observations += (observations != 0) * rng.normal(size=observations.shape) * spreads


class Learner(PPO):
    policy: CohortPolicy

    def __init__(self, recipe: Recipe, logger: Logger) -> None:
        self.layout = layout = Layout(recipe)
        super().__init__(
            CohortPolicy,
            None,  # type: ignore[arg-type]
            learning_rate=lambda remaining: recipe.ppo_lr * (0.1 + 0.9 * remaining),
            n_epochs=recipe.ppo_epochs,
            gamma=1.0,
            gae_lambda=recipe.gae_lambda,
            ent_coef=recipe.entropy,
            max_grad_norm=1.0,
            policy_kwargs={"net_arch": recipe.layers, "layout": layout, "memory": recipe.memory},
            seed=recipe.seed,
            device="cpu",
            _init_setup_model=False,
        )
        self.factors = layout.log_factors(layout.tensors)
        entries = 2 * len(layout.observation_names(layout.tensors)) + STANDING_ENTRIES + 1
        self.observation_space = spaces.Box(-np.inf, np.inf, (entries,))
        self.action_space = spaces.MultiDiscrete([len(factors) for factors in self.factors])
        self.n_envs = 1
        self._setup_model()
        self.set_logger(logger)
        for prefix, factors in (("", layout.factors), (TENSOR, layout.tensor_factors)):
            if factors:
                first = np.log(np.concatenate(bell(np.zeros((1, len(factors))), factors, FIRST_SPREAD), axis=1)[0])
                self.policy.adopt({f"{prefix}{len(recipe.layers)}.bias": first})

    def calibrate(self, batch: Sequence[Episodes]) -> None:
        """Fixes how observations are standardised. It is stored with the policy, and never changes again."""
        seen, tensors, present = self.layout.split(np.concatenate([episodes.observations for episodes in batch]))
        seen = tensors[present[..., 0] > 0] if self.layout.row_width else seen
        self.policy.adopt({"centre": seen.mean(0), "spread": np.maximum(seen.std(0), SMALLEST_SPREAD)})

    def imitate(self, batch: Sequence[Episodes], teacher: Teacher) -> None:
        """Fits the actor to the teacher, on its episodes and on variations of them."""
        seen = np.tile(np.concatenate([inputs(episodes) for episodes in batch]), (IMITATION_COPIES, 1))
        names, rng = self.layout.observation_names(self.layout.tensors), np.random.default_rng(0)
        observations = seen[:, : len(names)]
        _vary(observations[len(seen) // IMITATION_COPIES :], names, rng)
        x, policy = torch.from_numpy(seen), self.policy
        wanted = torch.from_numpy(np.concatenate(teacher.probabilities(observations), axis=1))
        optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=0.05, fused=True)
        steps = min(IMITATION_STEPS, len(x) // IMITATION_COPIES)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / steps)
            rows = torch.randint(len(x), (256,))
            logits = policy.action_net(policy.mlp_extractor.forward_actor(x[rows], remember=False))
            parts = logits.split([len(factors) for factors in self.factors], dim=1)
            loss = -(wanted[rows] * torch.cat([part.log_softmax(1) for part in parts], dim=1)).sum(1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def update(self, batch: Sequence[Episodes], remaining: float) -> None:
        """One PPO update. The buffer holds the episodes end to end, so it has no step of a member that had ended."""
        x = np.concatenate([inputs(episodes) for episodes in batch])
        ends = np.cumsum(np.concatenate([episodes.lengths for episodes in batch]))
        kind = EpisodeBuffer if self.policy.memory else RolloutBuffer
        buffer = kind(len(x), self.observation_space, self.action_space, "cpu", self.gae_lambda, self.gamma)
        buffer.observations[:, 0] = x
        buffer.actions[:, 0] = np.concatenate([episodes.actions for episodes in batch])
        buffer.log_probs[:, 0] = np.concatenate([episodes.log_probabilities for episodes in batch])
        buffer.rewards[ends - 1, 0] = np.concatenate([episodes.rewards for episodes in batch])
        buffer.episode_starts[ends[:-1], 0] = 1
        with torch.no_grad():
            buffer.values[:] = self.policy.predict_values(torch.from_numpy(x)).numpy()
        buffer.full = True
        buffer.compute_returns_and_advantage(torch.zeros(1), np.ones(1))
        self.rollout_buffer, self.batch_size = buffer, max(2, -(-len(x) // MINIBATCHES))
        self.num_timesteps += len(x)
        self._current_progress_remaining = remaining
        self.train()
