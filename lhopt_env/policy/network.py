"""A trained policy and its file. The file is safetensors, so loading it runs no code."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import safetensors
import safetensors.numpy

from lhopt_env.files import write_atomically
from lhopt_env.names import unknown
from lhopt_env.policy.actions import parse_action
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.settings import PolicySettings, observation_layout

FORMAT = 1
SHIPPED = Path(__file__).parent / "shipped"
DEFAULT = "shampoo"
# Observations are clipped to this many standard deviations, so that a run unlike any in training stays near them.
REACH = 4.0
LARGEST_FILE = 100_000_000


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.safetensors"))


class Policy(Agent):
    """A tanh network from the standardised observation to the probabilities of each action's discrete moves.

    `weights` holds "centre" and "spread", then "0.weight", "0.bias", "1.weight" and so on.
    """

    def __init__(self, settings: PolicySettings, weights: Mapping[str, np.ndarray]) -> None:
        self._settings, self.settings = settings, settings.model_dump()
        self.weights = {name: np.array(array, dtype=np.float32, order="C") for name, array in weights.items()}
        self.rule, self.action_names = settings.rule, list(settings.actions)
        self.observation_names = list(observation_layout(settings).names)
        self._factors = [np.array(parse_action(name).log_factors) for name in settings.actions]
        self._edges = np.cumsum([len(factors) for factors in self._factors])
        self._layers = (len(weights) - 2) // 2
        self._check()

    def _check(self) -> None:
        width = len(self.observation_names)
        expected: dict[str, tuple[int, ...]] = {"centre": (width,), "spread": (width,)}
        for layer in range(max(1, self._layers)):
            hidden = np.size(self.weights.get(f"{layer}.bias", ()))
            outputs = hidden if layer < self._layers - 1 else int(self._edges[-1])
            expected |= {f"{layer}.weight": (outputs, width), f"{layer}.bias": (outputs,)}
            width = outputs
        found = {name: array.shape for name, array in self.weights.items()}
        if found != expected:
            raise ValueError(f"Its tensors are {found}, but its observations and actions need {expected}.")
        if not all(np.isfinite(array).all() for array in self.weights.values()) or self.weights["spread"].min() <= 0:
            raise ValueError("Its weights are not all finite, or a spread is not positive.")

    def fork(self) -> Self:
        return self

    @property
    def digest(self) -> str:
        """A hash of the settings and the weights."""
        return hashlib.sha256(self._settings.model_dump_json().encode() + self._weight_bytes()).hexdigest()

    def _weight_bytes(self) -> bytes:
        return b"".join(self.weights[name].tobytes() for name in sorted(self.weights))

    def probabilities(self, observation: np.ndarray) -> list[np.ndarray]:
        """For each action, `[..., moves]`."""
        x = np.asarray(observation, dtype=float)
        if x.shape[-1:] != (len(self.observation_names),):
            raise ValueError(
                f"This policy reads {len(self.observation_names)} observations, and was given shape {x.shape}. "
                "Make its environment with policy.make_env(...)."
            )
        x = ((x - self.weights["centre"]) / self.weights["spread"]).clip(-REACH, REACH)
        for layer in range(self._layers):
            x = (np.tanh(x) if layer else x) @ self.weights[f"{layer}.weight"].T + self.weights[f"{layer}.bias"]
        odds = [np.exp(logits - logits.max(-1, keepdims=True)) for logits in np.split(x, self._edges[:-1], axis=-1)]
        return [odd / odd.sum(-1, keepdims=True) for odd in odds]

    def act(self, observation: np.ndarray) -> np.ndarray:
        """`[..., actions]`: the mean log-factor of each action, which is steadier than its likeliest move."""
        return np.stack([p @ f for p, f in zip(self.probabilities(observation), self._factors, strict=True)], axis=-1)

    def predict(
        self, observation: np.ndarray, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, None]:
        """`act` as an action for the environment of `make_env`, in the form that SB3's `evaluate_policy` expects."""
        return (self.act(observation) / [factors[-1] for factors in self._factors]).astype(np.float32), None

    def make_env(self, **settings: Any) -> gym.Env[np.ndarray, np.ndarray]:
        """`LHOpt-v0` with this policy's settings and continuous actions."""
        return gym.make("LHOpt-v0", **merge_settings(self.settings, settings), action_type="continuous")

    def _description(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "settings": self._settings.model_dump(mode="json"),
            "observation_names": self.observation_names,
            "log_factors": [factors.round(9).tolist() for factors in self._factors],
            "weights_sha256": hashlib.sha256(self._weight_bytes()).hexdigest(),
        }

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), safetensors.numpy.save(self.weights, {"lhopt": json.dumps(self._description())}))

    @classmethod
    def load(cls, source: str | Path = "default") -> Self:
        """Reads a file, or a shipped policy: "default", or the name of its rule."""
        name = DEFAULT if source == "default" else source
        path = SHIPPED / f"{name}.safetensors" if name in shipped_names() else Path(source)
        if not path.is_file():
            if path.suffix or len(path.parts) > 1 or path.is_dir():
                raise FileNotFoundError(f"There is no policy file at {str(path)!r}.")
            raise unknown("policy", str(source), ["default", *shipped_names()])
        try:
            if path.stat().st_size > LARGEST_FILE:
                raise ValueError(f"It is larger than the limit of {LARGEST_FILE:,} bytes.")
            with safetensors.safe_open(path, "numpy") as file:
                if "lhopt" not in (file.metadata() or {}):
                    raise ValueError("It is a safetensors file, but holds no lhopt policy.")
                stored = json.loads(file.metadata()["lhopt"])
                weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            if stored["format"] != FORMAT:
                raise ValueError(f"Its format is version {stored['format']}, and this release reads version {FORMAT}.")
            # A file from before this setting would read a model with no hidden matrix as one that is blowing up.
            policy = cls(PolicySettings.parse(**{"stand_ins": True} | stored["settings"]), weights)
            described = policy._description()
            if stored["weights_sha256"] != described["weights_sha256"]:
                raise ValueError("It is damaged: its weights do not match their checksum.")
            for part in ("observation_names", "log_factors"):
                if stored[part] != described[part]:
                    raise ValueError(f"Its {part} do not match those that its settings give.")
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged, or is not a policy file from `lhopt train` ({error!r}).") from None
        except ValueError as error:
            raise ValueError(f"The policy file {path} cannot be used. {error}") from None
        return policy


def merge_settings(policy: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A policy's settings under those that the user gave, which may not change what it sees or does."""
    for key in ("rule", "actions", "observers", "scopes", "layers"):
        if key in given and key in policy and np.ravel(given[key]).tolist() != np.ravel(policy[key]).tolist():
            raise ValueError(f"The policy was trained with {key}={policy[key]!r}, and cannot work with {given[key]!r}.")
    return {**policy, **given}
