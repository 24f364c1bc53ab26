"""The actor and the critic of `lhopt train`, and the way to and from a `Policy`'s weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lhopt_env.agents.episodes import STANDING_ENTRIES, Episodes
from lhopt_env.integrations.sb3_networks import TensorPolicy, Trunks, tanh_layers
from lhopt_env.policy.layers import REACH
from lhopt_env.policy.layout import Layout

CRITIC_LAYERS = (128, 128)


def inputs(episodes: Episodes) -> np.ndarray:
    """For each decision: the observation, the cohort's median, the standing, and 1 where an episode starts."""
    starts = np.zeros((len(episodes.observations), 1), dtype=np.float32)
    starts[np.cumsum(episodes.lengths) - episodes.lengths] = 1
    return np.concatenate([episodes.observations, episodes.cohort_medians, episodes.standings, starts], axis=1)


class CohortTrunks(Trunks):
    """The actor reads the observation alone. The critic also sees how the member stands in its cohort."""

    reach = REACH

    def __init__(self, layout: Layout, layers: Sequence[int], tensor_outputs: int, memory: int) -> None:
        super().__init__(layout, layers, tensor_outputs)
        self.entries = len(layout.observation_names(layout.tensors))
        self.actor = tanh_layers([self.inputs + memory, *layers])
        self.critic = tanh_layers([2 * self.inputs + STANDING_ENTRIES, *CRITIC_LAYERS])
        self.latent_dim_vf = CRITIC_LAYERS[-1]
        self.gru = nn.GRU(self.inputs, memory, batch_first=True) if memory else None

    def forward_actor(self, x: Tensor, remember: bool = True) -> Tensor:
        """To `remember`, `x` must hold whole episodes. Otherwise the memory reads as zero."""
        pooled, each, present = self.split(x[:, : self.entries])
        if self.gru is not None:
            memory = pooled.new_zeros(len(x), self.gru.hidden_size)
            if remember:
                lengths = x[:, -1].cumsum(0).unique_consecutive(return_counts=True)[1]
                padded = self.gru(pad_sequence(list(pooled.split(lengths.tolist())), batch_first=True))[0]
                memory = padded[torch.arange(padded.shape[1]) < lengths[:, None]]
            pooled = torch.cat([pooled, memory], 1)
        return self.with_tensors(self.actor(pooled), each, present)

    def forward_critic(self, x: Tensor) -> Tensor:
        own, median, standing, _ = x.split([self.entries, self.entries, STANDING_ENTRIES, 1], dim=1)
        own = self.split(own)[0]
        return self.critic(torch.cat([own, 3 * (own - self.split(median)[0]), standing], dim=1))


class CohortPolicy(TensorPolicy):
    mlp_extractor: CohortTrunks

    def __init__(self, *arguments: Any, memory: int, **keywords: Any) -> None:
        self.memory = memory
        super().__init__(*arguments, **keywords)
        # The memory has no say at first, so that it does not disturb a policy that was trained without one.
        self.actor_weights()["0.weight"].data[:, self.mlp_extractor.inputs :] = 0

    def _build_mlp_extractor(self) -> None:
        outputs = self.outputs(self.layout.tensor_factors)
        self.mlp_extractor = CohortTrunks(self.layout, self.widths, outputs, self.memory)

    def actor_weights(self) -> dict[str, Tensor]:
        gru = self.mlp_extractor.gru
        return super().actor_weights() | ({} if gru is None else dict(gru.named_parameters("gru")))

    def export(self) -> dict[str, np.ndarray]:
        return {name: tensor.detach().numpy().copy() for name, tensor in self.actor_weights().items()}

    def adopt(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes some of a policy's weights. A first layer without the memory's columns leaves those as they are."""
        own = self.actor_weights()
        for name, array in weights.items():
            own[name].data[..., : array.shape[-1]] = torch.from_numpy(array)
