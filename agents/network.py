"""The actor and the critic as an SB3 policy, and the way to and from a `Policy`'s weights."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn

from lhopt_env.agents.episodes import STANDING_ENTRIES, Episodes
from lhopt_env.policy.layers import REACH


def _tanh_layers(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(*(layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.Tanh())))


def inputs(episodes: Episodes) -> np.ndarray:
    return np.concatenate([episodes.observations, episodes.cohort_medians, episodes.standings], axis=1)


class Trunks(nn.Module):
    """The actor reads the observation alone. The critic also sees how the member stands in its cohort."""

    def __init__(self, entries: int, layers: Sequence[int]) -> None:
        super().__init__()
        self.entries = entries
        self.centre, self.spread = nn.Buffer(torch.zeros(entries)), nn.Buffer(torch.ones(entries))
        self.actor = _tanh_layers([entries, *layers])
        self.critic = _tanh_layers([2 * entries + STANDING_ENTRIES, 128, 128])
        self.latent_dim_pi, self.latent_dim_vf = layers[-1], 128

    def _standardised(self, observations: Tensor) -> Tensor:
        return ((observations - self.centre) / self.spread).clamp(-REACH, REACH)

    def forward_actor(self, x: Tensor) -> Tensor:
        return self.actor(self._standardised(x[:, : self.entries]))

    def forward_critic(self, x: Tensor) -> Tensor:
        own, median, standing = x.split([self.entries, self.entries, STANDING_ENTRIES], dim=1)
        own = self._standardised(own)
        return self.critic(torch.cat([own, 3 * (own - self._standardised(median)), standing], dim=1))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward_actor(x), self.forward_critic(x)


class CohortPolicy(ActorCriticPolicy):
    mlp_extractor: Trunks  # type: ignore[assignment]

    def _build_mlp_extractor(self) -> None:
        assert isinstance(self.net_arch, list)
        self.mlp_extractor = Trunks((self.features_dim - STANDING_ENTRIES) // 2, self.net_arch)

    def _actor_tensors(self) -> dict[str, Tensor]:
        trunks = self.mlp_extractor
        layers = [*list(trunks.actor)[::2], self.action_net]
        tensors: dict[str, Tensor] = {
            f"{i}.{name}": p for i, layer in enumerate(layers) for name, p in layer.named_parameters()
        }
        return {"centre": trunks.centre, "spread": trunks.spread, **tensors}

    def export(self) -> dict[str, np.ndarray]:
        return {name: tensor.detach().numpy().copy() for name, tensor in self._actor_tensors().items()}

    def adopt(self, weights: Mapping[str, np.ndarray]) -> None:
        with torch.no_grad():
            for name, array in weights.items():
                self._actor_tensors()[name].copy_(torch.from_numpy(array))
