"""A trained policy and its file. The file is safetensors, so loading it runs no code."""

import copy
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
from lhopt_env.policy.actor import Actor
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.layers import Design
from lhopt_env.policy.layout import Layout
from lhopt_env.policy.migration import in_todays_terms, with_card_values
from lhopt_env.policy.own import OWN, dump, hand_in, merge_settings
from lhopt_env.policy.settings import PolicySettings
from lhopt_env.references import is_reference

FORMAT = 4
SHIPPED = Path(__file__).parent / "shipped" / "shampoo.safetensors"
# The one shipped policy serves these. Each is also a name under which it loads, with that rule.
SHIPPED_RULES = ("adamw", "muon", "shampoo")
LARGEST_FILE = 100_000_000


def _as_array(observation: Any) -> np.ndarray:
    return np.atleast_1d(np.asarray(observation, dtype=float))


class Policy(Agent):
    """A small network from the standardised observation to the moves, with all that it needs to be used.

    `weights` are those of an `Actor`, and `design` takes the fields of `Design`.
    """

    def __init__(self, settings: PolicySettings, weights: Mapping[str, np.ndarray], **design: Any) -> None:
        self._settings, self.settings, self.design = settings, dict(settings), Design.parse(**design)
        self.weights = {name: np.array(array, dtype=np.float32, order="C") for name, array in weights.items()}
        self.layout = layout = Layout(settings)
        self.rule, self.action_names = settings.rule, layout.action_names(layout.tensors)
        self.observation_names = layout.observation_names(layout.tensors)
        self._actor = Actor(layout, self.weights, self.design)
        self.network, expected = self._actor.network, self._actor.shapes
        found = {name: array.shape for name, array in self.weights.items()}
        if found != expected:
            raise ValueError(f"Its tensors are {found}, but its observations and actions need {expected}.")
        for name, array in self.weights.items():
            if not np.isfinite(array).all() or (name.endswith("spread") and array.min() <= 0):
                raise ValueError("Its weights are not all finite, or a spread is not positive.")
        self.reset()

    def reset(self) -> None:
        self._memory = np.zeros(0)

    def state_dict(self) -> dict[str, Any]:
        return {"memory": self._memory.tolist()} if self._memory.size else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._memory = np.array(state.get("memory", ()), dtype=float)

    def fork(self) -> Self:
        if not self._actor.remembers:
            return self
        forked = copy.copy(self)
        forked.reset()
        return forked

    @property
    def digest(self) -> str:
        """A hash of the settings and the weights."""
        return hashlib.sha256(json.dumps(self._description()).encode()).hexdigest()

    def act(self, observation: np.ndarray) -> np.ndarray:
        """`[..., actions]` log-factors. By default the mean move, which is steadier than the likeliest."""
        moves, self._memory = self._actor(_as_array(observation), self._memory)
        return moves

    def predict(
        self, observation: np.ndarray, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, tuple[np.ndarray] | None]:
        """An action for the environment of `make_env`, as SB3's models give it. The caller carries the `state`."""
        memory = np.zeros(0) if state is None else state[0]
        if state is not None and episode_start is not None:
            memory = memory * np.logical_not(episode_start).reshape(*memory.shape[:-1], 1)
        moves, memory = self._actor(_as_array(observation), memory)
        largest = self.layout.largest(self.layout.rows(np.shape(observation)[-1]))
        return (moves / largest).astype(np.float32), (memory,) if memory.size else None

    def make_env(self, **settings: Any) -> gym.Env[np.ndarray, np.ndarray]:
        """`LHOpt-v2` with this policy's settings."""
        return gym.make("LHOpt-v2", **merge_settings(self.settings, settings))

    def _description(self) -> dict[str, Any]:
        weights = b"".join(self.weights[name].tobytes() for name in sorted(self.weights))
        return {
            "format": FORMAT,
            "settings": dump(self._settings),
            "design": self.design.model_dump(),
            "observation_names": self.layout.observers + self.layout.tensor_observers,
            "log_factors": [factors.round(9).tolist() for factors in self.layout.log_factors(1)],
            "weights_sha256": hashlib.sha256(weights).hexdigest(),
        }

    def save(self, path: str | Path) -> None:
        content = safetensors.numpy.save(self.weights, {"lhopt": json.dumps(self._description())})
        write_atomically(Path(path).expanduser(), content)

    @classmethod
    def load(cls, source: str | Path = "default", **own: Any) -> Self:
        """Reads a file, or the shipped policy: "default", or the name of a rule for it to steer.

        A file holds only the names of a user's own objects. Pass them again as `rule=`, `actions=` or `observers=`.
        """
        path = SHIPPED if source in ("default", *SHIPPED_RULES) else Path(source).expanduser()
        beside = (path if path.is_dir() else path.parent) / "policy.safetensors"
        hint = f" Did you mean {str(beside)!r}?" if beside != path and beside.is_file() else ""
        if not path.is_file():
            if path.suffix or len(path.parts) > 1 or path.is_dir():
                raise FileNotFoundError(f"There is no policy file at {str(path)!r}.{hint}")
            raise unknown("policy", str(source), ["default", *SHIPPED_RULES])
        try:
            stored, weights = _read(path)
            stored["settings"] |= {"rule": source} if source in SHIPPED_RULES else {}
            policy = cls(PolicySettings.parse(**hand_in(stored["settings"], own)), weights, **stored["design"])
            described = policy._description()
            if stored["weights_sha256"] != described["weights_sha256"]:
                raise ValueError("It is damaged: its weights do not match their checksum.")
            for part in ("observation_names", "log_factors"):
                if stored[part] != described[part]:
                    raise ValueError(f"Its {part} do not match those that its settings give.")
        except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            hint = " Turn an SB3 model into a policy with as_policy." if path.suffix == ".zip" else hint
            raise ValueError(f"{path} is damaged, or is not a policy file ({error!r}).{hint}") from None
        except ValueError as error:
            raise ValueError(f"The policy file {path} cannot be used. {error}") from None
        return policy


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A file's description, in today's format, and its weights."""
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"It is larger than the limit of {LARGEST_FILE:,} bytes.")
    with safetensors.safe_open(path, "numpy") as file:
        if "lhopt" not in (file.metadata() or {}):
            raise ValueError("It is a safetensors file, but holds no lhopt policy.")
        stored = json.loads(file.metadata()["lhopt"])
        if stored["format"] not in range(1, FORMAT + 1):
            raise ValueError(
                f"Its format is version {stored['format']}, and this release reads versions up to {FORMAT}."
            )
        weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    if stored["format"] == 1:
        # A file from before this setting would read a model with no hidden matrix as one that is blowing up.
        stored |= {"design": {}, "settings": {"stand_ins": True} | stored["settings"]}
    if stored["format"] <= 2:
        stored["settings"] = with_card_values(stored["settings"])
    if stored["format"] <= 3:
        stored["settings"] = in_todays_terms(stored["settings"])
    if is_reference(json.dumps([stored["settings"].get(key) for key in OWN])):
        raise ValueError("Its settings name a Python file, and loading a policy never runs one.")
    return stored, weights
