"""A Stable-Baselines3 policy whose network all tensors share."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from lhopt_env.policy.actor import TENSOR
from lhopt_env.policy.layout import Layout


def tanh_layers(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(*(layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.Tanh())))


def linear_weights(modules: Sequence[nn.Module]) -> dict[str, Tensor]:
    """The linear layers among `modules`, under their names in a policy file."""
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    return {
        f"{index}.{name}": getattr(layer, name) for index, layer in enumerate(layers) for name in ("weight", "bias")
    }


def hidden_widths(net_arch: Any) -> tuple[list[int], list[int]]:
    """The actor's and the critic's, as SB3 reads `net_arch`: a list serves both, and a missing key means no layer."""
    parts = net_arch if isinstance(net_arch, Mapping) else {"pi": net_arch, "vf": net_arch}
    for name, widths in parts.items():
        valid = isinstance(widths, list | tuple) and all(isinstance(n, Integral) and int(n) > 0 for n in widths)
        if name not in ("pi", "vf") or not valid:
            raise ValueError(
                f"net_arch must be a list of positive widths, or a dict of such lists under 'pi' and 'vf', not "
                f"{net_arch!r}. For example: {{'pi': [64, 64], 'vf': [128]}}."
            )
    return list(parts.get("pi", ())), list(parts.get("vf", ()))


class Trunks(nn.Module):
    """The hidden layers. This is the twin in torch of `Policy`, and of `Layout.split`."""

    reach = math.inf

    def __init__(
        self, layout: Layout, layers: Sequence[int], tensor_outputs: int, critic_layers: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        self.layout, self.inputs = layout, len(layout.observers) + len(layout.tensor_observers)
        self.centre, self.spread = nn.Buffer(torch.zeros(self.inputs)), nn.Buffer(torch.ones(self.inputs))
        actor, critic = [self.inputs, *layers], [self.inputs, *(layers if critic_layers is None else critic_layers)]
        self.actor, self.critic = tanh_layers(actor), tanh_layers(critic)
        self.latent_dim_pi, self.latent_dim_vf = actor[-1], critic[-1]
        self.shared = None
        if tensor_outputs:
            self.shared = tanh_layers(actor).append(nn.Linear(actor[-1], tensor_outputs))

    def split(self, observations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `Layout.split`, and standardised."""
        layout = self.layout
        run, rest = observations.tensor_split([len(layout.observers)], 1)
        present, values = rest.reshape(len(run), layout.tensors, layout.row_width or 1).tensor_split([1], 2)
        if (present * (1 - present)).any():
            raise ValueError("A shared network needs observations as they are. Give VecNormalize norm_obs=False.")
        pooled = torch.cat([run, (present * values).sum(1) / present.sum(1).clamp(min=1)], 1)
        each = torch.cat([run[:, None].expand(-1, layout.tensors, -1), values], 2)
        pooled, each = (((x - self.centre) / self.spread).clamp(-self.reach, self.reach) for x in (pooled, each))
        return pooled, each, present

    def with_tensors(self, latent: Tensor, each: Tensor, present: Tensor) -> Tensor:
        """The run's latent, followed by the outputs of the tensors. An empty row's are constant, and teach nothing."""
        return latent if self.shared is None else torch.cat([latent, (self.shared(each) * present).flatten(1)], 1)

    def forward_actor(self, x: Tensor) -> Tensor:
        pooled, each, present = self.split(x)
        return self.with_tensors(self.actor(pooled), each, present)

    def forward_critic(self, x: Tensor) -> Tensor:
        return self.critic(self.split(x)[0])

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward_actor(x), self.forward_critic(x)


class _Head(nn.Linear):
    """Makes the run's outputs, and passes those of the tensors on."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([super().forward(x[:, : self.in_features]), x[:, self.in_features :]], 1)


class TensorPolicy(ActorCriticPolicy):
    """A policy for PPO or A2C in which one network serves every tensor, so that the trained agent fits any model.

    Pass it the environment's layout: `PPO(TensorPolicy, env, policy_kwargs={"layout": layout_of(env)})`.
    `net_arch` is as in SB3. The network that the tensors share has the widths of the actor, `pi`.
    """

    mlp_extractor: Trunks  # type: ignore[assignment]

    def __init__(self, *arguments: Any, layout: Layout, **keywords: Any) -> None:
        self.layout = layout
        super().__init__(*arguments, **keywords)
        if self.use_sde or self.activation_fn is not nn.Tanh:
            raise ValueError("TensorPolicy takes neither use_sde nor another activation_fn than Tanh.")

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"layout": self.layout}

    def outputs(self, factors: Sequence[Any]) -> int:
        return len(factors) if isinstance(self.action_space, spaces.Box) else sum(map(len, factors))

    def _build_mlp_extractor(self) -> None:
        self.mlp_extractor = Trunks(
            self.layout, self.widths, self.outputs(self.layout.tensor_factors), self.critic_widths
        )

    def _build(self, lr_schedule: Schedule) -> None:
        self.widths, self.critic_widths = hidden_widths(self.net_arch)
        super()._build(lr_schedule)
        self.action_net = _Head(self.mlp_extractor.latent_dim_pi, self.outputs(self.layout.factors))
        # As in SB3, the last layers start small, so that the first moves do not depend on the observation.
        for layer in (self.action_net, *list(self.mlp_extractor.shared or ())[-1:]):
            self.init_weights(layer, gain=0.01)
        keywords: dict[str, Any] = self.optimizer_kwargs | {"lr": lr_schedule(1)}
        self.optimizer = self.optimizer_class(self.parameters(), **keywords)

    def actor_weights(self) -> dict[str, Tensor]:
        """The actor's own tensors, under their names in a policy file."""
        trunks = self.mlp_extractor
        scales = {"centre": trunks.centre, "spread": trunks.spread}
        shared = {} if trunks.shared is None else scales | linear_weights(list(trunks.shared))
        return scales | linear_weights([*trunks.actor, self.action_net]) | {TENSOR + k: v for k, v in shared.items()}
