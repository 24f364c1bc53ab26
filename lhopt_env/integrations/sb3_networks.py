"""A Stable-Baselines3 policy whose network all tensors share."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from lhopt_env.policy.actor import TENSOR, Actor
from lhopt_env.policy.layers import Design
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
    """The critic's hidden layers. Of the actor's it only holds the weights, which `Actor` runs."""

    def __init__(self, layout: Layout, layers: Sequence[int], tensor_outputs: int, critic_layers: Sequence[int]):
        super().__init__()
        self.layout, inputs = layout, len(layout.observers) + len(layout.tensor_observers)
        self.centre, self.spread = nn.Buffer(torch.zeros(inputs)), nn.Buffer(torch.ones(inputs))
        actor, critic = [inputs, *layers], [inputs, *critic_layers]
        self.actor, self.critic = tanh_layers(actor), tanh_layers(critic)
        self.latent_dim_pi, self.latent_dim_vf = actor[-1], critic[-1]
        self.shared = tanh_layers(actor).append(nn.Linear(actor[-1], tensor_outputs)) if tensor_outputs else None

    def forward_actor(self, observations: Tensor) -> Tensor:
        present = self.layout.split(observations)[2]
        if (present * (1 - present)).any():
            raise ValueError("A shared network needs observations as they are. Give VecNormalize norm_obs=False.")
        return observations

    def forward_critic(self, observations: Tensor) -> Tensor:
        return self.critic(self.layout.split(observations)[0])

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward_actor(observations), self.forward_critic(observations)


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
        actor, critic = hidden_widths(self.net_arch)
        self.mlp_extractor = Trunks(self.layout, actor, self.outputs(self.layout.tensor_factors), critic)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        self.action_net = nn.Linear(self.mlp_extractor.latent_dim_pi, self.outputs(self.layout.factors))
        # As in SB3, the last layers start small, so that the first moves do not depend on the observation.
        for layer in (self.action_net, *list(self.mlp_extractor.shared or ())[-1:]):
            self.init_weights(layer, gain=0.01)
        keywords: dict[str, Any] = self.optimizer_kwargs | {"lr": lr_schedule(1)}
        self.optimizer = self.optimizer_class(self.parameters(), **keywords)

    def _get_action_dist_from_latent(self, observations: Tensor) -> Distribution:
        continuous = isinstance(self.action_space, spaces.Box)
        design = Design(output="clipped" if continuous else "likeliest", reach=None)
        outputs, _ = Actor(self.layout, self.actor_weights(), design).outputs(observations, torch.zeros(0))
        return self.action_dist.proba_distribution(outputs, *([self.log_std] if continuous else []))

    def actor_weights(self) -> dict[str, Tensor]:
        """The actor's own tensors, under their names in a policy file."""
        trunks = self.mlp_extractor
        scales = {"centre": trunks.centre, "spread": trunks.spread}
        shared = {} if trunks.shared is None else scales | linear_weights(list(trunks.shared))
        return scales | linear_weights([*trunks.actor, self.action_net]) | {TENSOR + k: v for k, v in shared.items()}
