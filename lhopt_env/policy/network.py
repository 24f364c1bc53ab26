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
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.layers import Design, Network
from lhopt_env.policy.layout import Layout
from lhopt_env.policy.own import OWN, dump, hand_in, merge_settings
from lhopt_env.policy.settings import PolicySettings
from lhopt_env.references import is_reference

FORMAT = 2
SHIPPED = Path(__file__).parent / "shipped"
DEFAULT = "shampoo"
LARGEST_FILE = 100_000_000
TENSOR = "tensor."


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.safetensors"))


class Policy(Agent):
    """A small network from the standardised observation to the moves, with all that it needs to be used.

    `weights` holds a `Network` for the run's actions. With per-tensor actions it holds a second one, under "tensor.",
    which all tensors share. The first reads the run's entries and the mean over the tensors, and the second reads the
    run's entries and one tensor's. `design` takes the fields of `Design`.
    """

    def __init__(self, settings: PolicySettings, weights: Mapping[str, np.ndarray], **design: Any) -> None:
        self._settings, self.settings, self.design = settings, dict(settings), Design.parse(**design)
        self.weights = {name: np.array(array, dtype=np.float32, order="C") for name, array in weights.items()}
        self.layout = layout = Layout(settings)
        self.rule, self.action_names = settings.rule, layout.action_names(layout.tensors)
        self.observation_names = layout.observation_names(layout.tensors)
        self.network = self._network("", layout.factors)
        self._shared = self._network(TENSOR, layout.tensor_factors) if layout.tensor_actions else None
        expected = self.network.shapes | (self._shared.shapes if self._shared else {})
        found = {name: array.shape for name, array in self.weights.items()}
        if found != expected:
            raise ValueError(f"Its tensors are {found}, but its observations and actions need {expected}.")
        for name, array in self.weights.items():
            if not np.isfinite(array).all() or (name.endswith("spread") and array.min() <= 0):
                raise ValueError("Its weights are not all finite, or a spread is not positive.")
        self.reset()

    def _network(self, prefix: str, factors: list[np.ndarray]) -> Network:
        inputs = len(self.layout.observers) + len(self.layout.tensor_observers)
        outputs = sum(map(len, factors)) if self.design.discrete else len(factors)
        return Network(self.weights, prefix, inputs, outputs, self.design)

    def reset(self) -> None:
        self._memory = np.zeros(0)

    def state_dict(self) -> dict[str, Any]:
        return {"memory": self._memory.tolist()} if self._memory.size else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._memory = np.array(state.get("memory", ()), dtype=float)

    def fork(self) -> Self:
        if not (self.network.cell or (self._shared and self._shared.cell)):
            return self
        forked = copy.copy(self)
        forked.reset()
        return forked

    @property
    def digest(self) -> str:
        """A hash of the settings and the weights."""
        return hashlib.sha256(json.dumps(self._description()).encode()).hexdigest()

    def _outputs(self, observation: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`[..., outputs]`, and the new memory, `[..., size]`: the run's, followed by each tensor's."""
        run, tensors, present = self.layout.split(np.atleast_1d(np.asarray(observation, dtype=float)))
        *batch, rows, _ = tensors.shape
        own, each = self.network.memory_size, self._shared.memory_size if self._shared else 0
        # A run starts with an empty memory, and so does a tensor that joins it later.
        before = np.zeros((*batch, own + rows * each))
        if memory.size:
            before[..., : memory.shape[-1]] = memory
        outputs, memory = self.network(run, before[..., :own])
        if self._shared is None:
            return outputs, memory
        shared, remembered = self._shared(tensors, before[..., own:].reshape(*batch, rows, each))
        outputs = np.concatenate([outputs, (shared * present).reshape(*batch, -1)], -1)
        return outputs, np.concatenate([memory, remembered.reshape(*batch, rows * each)], -1)

    def _softmax(self, outputs: np.ndarray, rows: int) -> list[np.ndarray]:
        edges = np.cumsum([len(factors) for factors in self.layout.log_factors(rows)])
        odds = [np.exp(logits - logits.max(-1, keepdims=True)) for logits in np.split(outputs, edges[:-1], axis=-1)]
        return [odd / odd.sum(-1, keepdims=True) for odd in odds]

    def probabilities(self, observation: np.ndarray) -> list[np.ndarray]:
        """For each action, `[..., moves]`. This takes the place of `act` for a decision, and moves the memory on."""
        if not self.design.discrete:
            raise ValueError("This policy's actions are continuous, so it has no probabilities of moves. Use act().")
        outputs, self._memory = self._outputs(observation, self._memory)
        return self._softmax(outputs, self.layout.rows(np.shape(observation)[-1]))

    def _moves(self, observation: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs, memory = self._outputs(observation, memory)
        rows, kind = self.layout.rows(np.shape(observation)[-1]), self.design.output
        if not self.design.discrete:
            return (np.tanh(outputs) if kind == "squashed" else outputs.clip(-1, 1)) * self.layout.largest(rows), memory
        pairs = zip(self._softmax(outputs, rows), self.layout.log_factors(rows), strict=True)
        return np.stack([p @ f if kind == "mean" else f[p.argmax(-1)] for p, f in pairs], axis=-1), memory

    def act(self, observation: np.ndarray) -> np.ndarray:
        """`[..., actions]` log-factors. By default the mean move, which is steadier than the likeliest."""
        moves, self._memory = self._moves(observation, self._memory)
        return moves

    def predict(
        self, observation: np.ndarray, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, tuple[np.ndarray] | None]:
        """An action for the environment of `make_env`, as SB3's models give it. The caller carries the `state`."""
        memory = np.zeros(0) if state is None else state[0]
        if state is not None and episode_start is not None:
            memory = memory * np.logical_not(episode_start).reshape(*memory.shape[:-1], 1)
        moves, memory = self._moves(observation, memory)
        largest = self.layout.largest(self.layout.rows(np.shape(observation)[-1]))
        return (moves / largest).astype(np.float32), (memory,) if memory.size else None

    def make_env(self, **settings: Any) -> gym.Env[np.ndarray, np.ndarray]:
        """`LHOpt-v0` with this policy's settings and continuous actions."""
        # By its spec, since Gymnasium warns of a name that has a later version.
        return gym.make(gym.spec("LHOpt-v0"), **merge_settings(self.settings, settings), action_type="continuous")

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
        """Reads a file, or a shipped policy: "default", or the name of its rule.

        A file holds only the names of a user's own objects. Pass them again as `rule=`, `actions=` or `observers=`.
        """
        name = DEFAULT if source == "default" else source
        path = SHIPPED / f"{name}.safetensors" if name in shipped_names() else Path(source).expanduser()
        if not path.is_file():
            if path.suffix or len(path.parts) > 1 or path.is_dir():
                raise FileNotFoundError(f"There is no policy file at {str(path)!r}.")
            raise unknown("policy", str(source), ["default", *shipped_names()])
        try:
            stored, weights = _read(path)
            policy = cls(PolicySettings.parse(**hand_in(stored["settings"], own)), weights, **stored["design"])
            described = policy._description()
            if stored["weights_sha256"] != described["weights_sha256"]:
                raise ValueError("It is damaged: its weights do not match their checksum.")
            for part in ("observation_names", "log_factors"):
                if stored[part] != described[part]:
                    raise ValueError(f"Its {part} do not match those that its settings give.")
        except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            hint = " Turn an SB3 model into a policy with as_policy." if path.suffix == ".zip" else ""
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
        if stored["format"] not in (1, FORMAT):
            raise ValueError(
                f"Its format is version {stored['format']}, and this release reads versions up to {FORMAT}."
            )
        weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    if stored["format"] == 1:
        # A file from before this setting would read a model with no hidden matrix as one that is blowing up.
        stored |= {"design": {}, "settings": {"stand_ins": True} | stored["settings"]}
    if is_reference(json.dumps([stored["settings"].get(key) for key in OWN])):
        raise ValueError("Its settings name a Python file, and loading a policy never runs one.")
    return stored, weights
