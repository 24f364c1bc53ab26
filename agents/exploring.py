"""A policy as Stable-Baselines3's PPO needs it: with Gaussian noise on its moves, and with something to optimise."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lhopt_env.agents.episodes import deviations
from lhopt_env.policy.actor import Actor
from lhopt_env.policy.network import Policy

# Added to the variances of the standardised inputs. Less follows rare directions sooner, and their noise too.
RIDGE = 0.15
# An output's gain moves this many times as fast as a weight. Its gradient sums theirs, and so is less noisy.
GAIN_SPEED = 2
# The decay of the weights into an output, so that one with no steady gradient returns to zero. More holds back the
# actions that few tasks teach.
DECAY = 0.2

Weights = dict[str, Tensor]


def as_tensors(policy: Policy) -> Weights:
    return {name: torch.tensor(array) for name, array in sorted(policy.weights.items())}


def _rate_outputs(policy: Policy, prefix: str) -> Tensor:
    """`[outputs]` of one of its networks."""
    layout = policy.layout
    names, factors = (layout.tensor_actions, layout.tensor_factors) if prefix else (layout.actions, layout.factors)
    widths = [len(each) if policy.design.discrete else 1 for each in factors]
    return torch.from_numpy(np.repeat([name == "lr" for name in names], widths))


class ExploringActor(nn.Module):
    """There is no critic: the other members of a cohort are the baseline.

    PPO optimises a *change* of the weights, in coordinates that suit a controller. The readings are strongly
    correlated, so the change of a layer that reads them is whitened. And a controller that is right but too gentle
    has to grow all its weights together, so each output that moves a rate has a gain of its own.
    """

    def __init__(self, start: Policy) -> None:
        super().__init__()
        self.layout, self.design = start.layout, start.design
        self.weights, self._whitening = as_tensors(start), Weights()
        self._networks = Actor(self.layout, self.weights, self.design).networks
        shapes = {name: each.shape for name, each in self.weights.items() if not name.endswith(("centre", "spread"))}
        shapes |= {f"{p}gain": self.weights[f"{p}{len(n.widths)}.bias"].shape for p, n in self._networks.items()}
        self._is_rate = {prefix: _rate_outputs(start, prefix) for prefix in self._networks}
        self._changes = {name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}
        self.trained = nn.ParameterList(self._changes.values())
        self.optimizer = torch.optim.Adam(self.parameters(), betas=(0.8, 0.995), eps=1e-4)

    def set_training_mode(self, mode: bool) -> None:
        """It has no layer that minds."""

    def whiten(self, moments: Mapping[str, Tensor]) -> None:
        """Takes each network's second moments of its standardised inputs, followed by a constant 1."""
        for prefix, moment in moments.items():
            values, vectors = torch.linalg.eigh(moment)
            self._whitening[prefix] = vectors / (values.clamp(min=0) + RIDGE).sqrt() @ vectors.T

    def changed(self) -> Weights:
        changes: Weights = dict(self._changes)
        weights = dict(self.weights)
        for prefix, network in self._networks.items():
            last, inputs = f"{prefix}{len(network.widths)}", len(weights[f"{prefix}centre"])
            readers = {f"{prefix}0": f"{prefix}0"} if network.skips or not network.cell else {}
            readers |= {f"{prefix}direct": last} if f"{prefix}direct.weight" in weights else {}
            for layer, with_bias in readers.items():
                weight, bias = changes[f"{layer}.weight"], changes[f"{with_bias}.bias"]
                white = torch.cat([weight[:, :inputs], bias[:, None]], 1) @ self._whitening[prefix]
                changes[f"{layer}.weight"] = torch.cat([white[:, :-1], weight[:, inputs:]], 1)
                changes[f"{with_bias}.bias"] = white[:, -1]
            gain = (GAIN_SPEED * changes.pop(f"{prefix}gain") * self._is_rate[prefix]).exp()
            for name in weights.keys() & {f"{last}.weight", f"{last}.bias", f"{prefix}direct.weight"}:
                weights[name] = weights[name] * (gain if name.endswith("bias") else gain[:, None])
        return {name: weight + changes.get(name, 0) for name, weight in weights.items()}

    @torch.no_grad()
    def settle(self, rate: float) -> None:
        """Makes the change a part of the weights, so that the next one can have other coordinates, and decays them."""
        self.weights = self.changed()
        for prefix, network in self._networks.items():
            for name in self.weights.keys() & {f"{prefix}{len(network.widths)}.weight", f"{prefix}direct.weight"}:
                self.weights[name] = self.weights[name] * (1 - rate * DECAY)
        for change in self._changes.values():
            change.zero_()

    def means(self, observations: Tensor, starts: Tensor) -> Tensor:
        """`[decisions, actions]`, for whole episodes. `starts` is 1 at the first decision of each."""
        actor, memory = Actor(self.layout, self.changed(), self.design), observations.new_zeros(0)
        if not actor.remembers:
            return actor(observations, memory)[0]
        lengths, moves = starts.cumsum(0).unique_consecutive(return_counts=True)[1], []
        for observation in pad_sequence(list(observations.split(lengths.tolist()))):
            move, memory = actor(observation, memory)
            moves.append(move)
        return torch.stack(moves, 1)[torch.arange(len(moves)) < lengths[:, None]]

    def log_probabilities(self, observations: Tensor, means: Tensor, moves: Tensor) -> Tensor:
        """Up to a constant, and over the root of the number of moves.

        PPO's limit on the ratio then holds for one move, however many tensors a model has.
        """
        layout, present = self.layout, self.layout.split(observations)[2]
        deviation = torch.from_numpy(deviations(layout, present.shape[1]).astype(np.float32))
        count = len(layout.actions) + len(layout.tensor_actions) * present.sum((1, 2))
        return -((moves - means) / deviation).square().sum(1) / 2 / count.sqrt()

    def evaluate_actions(self, inputs: Tensor, moves: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The values, log probabilities and entropies that PPO asks for. The last input marks an episode's start."""
        observations, nothing = inputs[:, :-1], inputs.new_zeros(len(inputs))
        return nothing, self.log_probabilities(observations, self.means(observations, inputs[:, -1]), moves), nothing
