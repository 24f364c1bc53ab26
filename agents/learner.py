"""Stable-Baselines3's PPO, fed with whole cohorts of episodes that workers played."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from stable_baselines3.common.utils import FloatSchedule
from torch.nn import functional as F

from lhopt_env.agents.episodes import MEASURING, Episodes
from lhopt_env.agents.exploring import ExploringActor, Weights, as_tensors
from lhopt_env.agents.recipe import Recipe
from lhopt_env.policy.actor import TENSOR
from lhopt_env.policy.layers import Design
from lhopt_env.policy.network import Policy

EPOCHS, MINIBATCHES, CLIP_RANGE = 2, 4, 0.3
# PPO's rate falls over this last share of the budget, and ends at that share of its start.
COOL_DOWN, LAST_RATE = 0.6, 0.05
# The policy that is delivered is the mean over about this last share of the updates, which cancels their noise.
AVERAGED = 0.35
# The weight of each batch in the moments of the inputs. A batch has few tasks, and the policy changes what it meets.
MOMENT_MIX = 0.05
# An entry that hardly varied in the first episodes, such as the share of skipped steps, must not be blown up.
SMALLEST_SPREAD = 0.05
# In a cohort's median lead. Further ones count for little more, so that one run does not drown the others. The worst
# reaches further: a wrecked run must cost more than a lucky one earns, so that the policy keeps away from the edge.
BEST_LEAD, WORST_LEAD = 2, 8
# A usual median lead, in log loss. A cohort counts by this power of its own: more where more is at stake.
USUAL_LEAD, STAKE_POWER, STAKES = 0.02, 0.45, (1 / 30, 30)
# The most advantage that the member with no moves gets for beating the policy, and the lead at which that levels off.
MOST_HARM, GRAVE_HARM = 3, 0.3


def advantages(returns: np.ndarray) -> np.ndarray:
    """`[episodes]`: each explorer's lead over their mean, in units of the cohort's median lead.

    The gap between twins says which way to move. Their mean says how well the policy undid the noise, and so teaches
    the feedback that keeps a run from drifting. Leads differ a thousandfold between tasks, so the plain ones would
    teach only the few most sensitive. Where the policy wrecks a run, all explorers do, and only the member with no
    moves shows the way back.
    """
    (neutral, policy), explored = returns[:MEASURING], returns[MEASURING:].reshape(-1, 2)
    leads = explored - np.median(explored.mean(1))
    usual = np.median(np.abs(leads)) + 1e-6
    bound = np.where(leads > 0, BEST_LEAD, WORST_LEAD)
    bounded = bound * np.tanh(leads / usual / bound) * np.clip(usual / USUAL_LEAD, *STAKES) ** STAKE_POWER
    harm = MOST_HARM * np.tanh(max(0, neutral - policy) / GRAVE_HARM)
    return np.concatenate([[harm, 0], (bounded - bounded.mean()).ravel()])


class PairBuffer(RolloutBuffer):
    """Deals whole pairs of episodes into minibatches."""

    rng: np.random.Generator

    def get(self, batch_size: int | None = None) -> Generator[RolloutBufferSamples, None, None]:
        pairs = np.split(np.arange(self.buffer_size), np.flatnonzero(self.observations[:, 0, -1])[2::2])
        columns = (self.observations, self.actions, self.values, self.log_probs, self.advantages, self.returns)
        for hand in np.array_split(self.rng.permutation(len(pairs)), min(MINIBATCHES, len(pairs))):
            rows = np.concatenate([pairs[index] for index in hand])
            yield RolloutBufferSamples(*(self.to_torch(column[rows, 0], copy=False) for column in columns))


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Models with fewer tensors get empty rows."""
    width = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts])


class Learner(PPO):
    policy: ExploringActor  # type: ignore[assignment]

    def __init__(self, recipe: Recipe, start: Policy, logger: Logger) -> None:
        super().__init__(
            "MlpPolicy",
            None,  # type: ignore[arg-type]
            learning_rate=lambda remaining: recipe.ppo_lr * min(1, max(LAST_RATE, remaining / COOL_DOWN)),
            n_epochs=EPOCHS,
            normalize_advantage=False,
            max_grad_norm=np.inf,
            device="cpu",
            _init_setup_model=False,
        )
        self._recipe, self.policy, self.action_space = recipe, ExploringActor(start), spaces.Box(-1, 1)
        self._kept: dict[str, Weights] = {"earlier": as_tensors(start), "average": as_tensors(start), "moments": {}}
        self.clip_range = FloatSchedule(CLIP_RANGE)
        self._setup_lr_schedule()
        self.set_logger(logger)

    def export(self, which: str = "average") -> Policy:
        """The "latest" policy, the one from before the last update ("earlier"), or the running "average"."""
        weights = self.policy.weights if which == "latest" else self._kept[which]
        return as_policy(self._recipe, weights, self.policy.design)

    def state_dict(self) -> dict[str, Any]:
        policy = self.policy
        own = {"design": policy.design.model_dump(), "weights": policy.weights, "kept": self._kept}
        return own | {"optimizer": policy.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Into a learner that starts from the state's weights."""
        self._kept |= state["kept"]
        if state["optimizer"]:
            self.policy.optimizer.load_state_dict(state["optimizer"])

    def _inputs(self, observations: np.ndarray) -> dict[str, np.ndarray]:
        """`[samples, inputs]` of each network."""
        pooled, tensors, present = self.policy.layout.split(observations)
        return {"": pooled, TENSOR: tensors[present[..., 0] > 0] if present.any() else pooled}

    def calibrate(self, batch: Sequence[Episodes]) -> None:
        """Fixes how a neutral policy's observations are standardised. That is stored with it, and never changes.

        An entry that did not vary gets no say. PPO could not correct its random weights, which would wreck other jobs.
        """
        seen = self._inputs(_joined([episodes.observations for episodes in batch]))[TENSOR]
        found = {"centre": seen.mean(0), "spread": np.maximum(seen.std(0), SMALLEST_SPREAD)}
        varied = torch.tensor(seen.std(0) / found["spread"])
        for weights in (self.policy.weights, self._kept["average"]):
            for name, weight in weights.items():
                if (kind := name.removeprefix(TENSOR)) in found:
                    weights[name] = torch.tensor(found[kind])
                elif kind in ("0.weight", "gru.weight_ih_l0"):
                    weights[name] = weight * F.pad(varied, (0, weight.shape[1] - len(varied)), value=1)

    def _follow_inputs(self, observations: np.ndarray, number: int) -> None:
        weights, moments, reach = self.policy.weights, self._kept["moments"], self.policy.design.reach or np.inf
        for prefix, seen in self._inputs(observations).items():
            if f"{prefix}centre" in weights:
                x = (torch.from_numpy(seen) - weights[f"{prefix}centre"]) / weights[f"{prefix}spread"]
                x = F.pad(x.clamp(-reach, reach), (0, 1), value=1)
                moment = x.T @ x / len(x)
                moments[prefix] = moments.get(prefix, moment).lerp(moment, max(MOMENT_MIX, 1 / (number + 5)))
        self.policy.whiten(moments)

    def update(self, batch: Sequence[Episodes], remaining: float, number: int) -> None:
        """PPO's update after `number` others. A decision has its episode's advantage, times the share still to come.

        A late move changes little of the result, so in full it would add mostly noise.
        """
        observations, means, moves = map(_joined, zip(*(episodes[:3] for episodes in batch), strict=True))
        lengths, policy = np.concatenate([episodes.lengths for episodes in batch]), self.policy
        seen, made = (spaces.Box(-np.inf, np.inf, (width,)) for width in (observations.shape[1] + 1, moves.shape[1]))
        self.rollout_buffer = buffer = PairBuffer(len(moves), seen, made, "cpu")
        buffer.rng = np.random.default_rng([self._recipe.seed, number, 2])
        buffer.observations[:, 0, :-1], buffer.actions[:, 0] = observations, moves
        buffer.observations[np.cumsum(lengths) - lengths, 0, -1] = 1
        buffer.log_probs[:, 0] = policy.log_probabilities(*map(torch.from_numpy, (observations, means, moves)))
        credits = [advantages(each.returns).repeat(each.lengths) * each.ahead for each in batch]
        buffer.advantages[:, 0] = np.concatenate(credits)
        self._follow_inputs(observations, number)
        self._kept["earlier"], self._current_progress_remaining = policy.weights, remaining
        self.train()
        policy.settle(self.lr_schedule(remaining) * EPOCHS * MINIBATCHES)
        mix = min(1, 1 / (AVERAGED * (number + 1)))
        self._kept["average"] = {
            name: mean.lerp(policy.weights[name], mix) for name, mean in self._kept["average"].items()
        }


def as_policy(recipe: Recipe, weights: Weights, design: Design) -> Policy:
    arrays = {name: tensor.numpy() for name, tensor in weights.items()}
    return Policy(recipe.policy_settings(), arrays, **design.model_dump())
