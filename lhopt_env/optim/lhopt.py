"""`LHOpt`: the inner optimiser and a policy, in the user's own loop."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.guard import BufferKeeper, InvalidGradientError
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.optim.slots import Slot, guess_role, make_slot, model_slots, real_gradient
from lhopt_env.policy import Policy, merge_settings, shipped_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STATE_FORMAT = 1
_ONLY = np.ones(1, dtype=bool)


class Agent(Protocol):
    """What `LHOpt` needs of a policy."""

    @property
    def settings(self) -> dict[str, Any]: ...

    def act(self, observation: np.ndarray) -> np.ndarray: ...


class LHOpt(torch.optim.Optimizer):
    """An optimiser that sets its own learning rate, momentum and accumulation. Call `step` after every micro-batch.

    Args:
        params: A model, its parameters, or parameter groups. A model is best: it shows each parameter's role, and lets
            batch-norm buffers be restored after an invalid step. A group's `lr` is its starting rate, and its
            `weight_decay` is kept.
        total_steps: The budget, in micro-batches.
        policy: "default" for the shipped policy of the rule, a file, a `Policy`, or `None` for no policy.
        **settings: The fields of `OptimSettings`, such as `rule`, `lr` (the starting rate), `weight_decay`,
            `update_cost` and `max_consecutive_invalid`.

    Attributes:
        history: An entry per decision: its "step" and "progress", the "loss" of the window before it, the
            "observation", the "moves" (log-factors) and the "hyperparameters" that they led to.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        total_steps: int,
        *,
        policy: str | Path | Agent | None = "default",
        **settings: Any,
    ) -> None:
        if not isinstance(total_steps, Integral) or total_steps < 1:
            raise ValueError(f"total_steps must be a whole number of at least 1, not {total_steps!r}.")
        settings = {key: value for key, value in settings.items() if value is not None}
        self.total_steps, self.policy = int(total_steps), _find_policy(policy, settings)
        self.settings = OptimSettings.parse(**merge_settings(self.policy.settings if self.policy else {}, settings))
        self.history: list[dict[str, Any]] = []
        self._model = params if isinstance(params, nn.Module) else None
        self._slots: list[Slot] = []
        self._parameters: list[Tensor] = []
        self._started = False
        self._warned: set[str] = set()
        self._core: InnerOptimizer = None  # type: ignore[assignment]
        listed = params.parameters() if isinstance(params, nn.Module) else params
        given = [listed] if isinstance(listed, Tensor) else list(listed)
        super().__init__(given or [{"params": []}], {})
        if not any(parameter.requires_grad and parameter.numel() for parameter in self._parameters_in_groups()):
            raise ValueError("There is nothing to train: no parameter requires a gradient.")
        self._build()
        self._buffers = BufferKeeper(self._model)
        self._start()

    def _parameters_in_groups(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for key in ("lr", "weight_decay"):
            if param_group.get(key) is not None and not 0 <= param_group[key] < math.inf:
                raise ValueError(f"A group's {key} must be finite and not negative, not {param_group[key]!r}.")
        super().add_param_group(param_group)
        # Schedulers write to "lr", so the start is kept under a key of its own.
        param_group["start_lr"] = None if param_group.get("lr") is None else float(param_group["lr"])
        if self._core is not None:
            saved, known = self._core.save(), len(self._slots)
            self._build()
            self._core.load(saved)
            if len(self._slots) > known:
                self._core.adopt(len(self._slots) - known)
            self._publish()

    def _build(self) -> None:
        """Makes slots for the parameters that have none yet, and the inner optimiser over all of them."""
        in_model = {}
        if self._model is not None:
            in_model = dict(zip(self._model.parameters(), model_slots(self._model), strict=True))
        parameters = self._parameters_in_groups()
        last = next((parameter for parameter in reversed(parameters) if parameter.ndim > 1), None)
        known = set(self._parameters)
        for group in self.param_groups:
            for index, parameter in enumerate(group["params"]):
                if parameter not in known:
                    names = (group["param_names"][index],) if "param_names" in group else ()
                    slot = in_model.get(parameter) or make_slot(
                        parameter, guess_role(parameter, parameter is last), names
                    )
                    decay = group.get("weight_decay")
                    slot.lr, slot.weight_decay = (
                        group["start_lr"],
                        self.settings.weight_decay if decay is None else decay,
                    )
                    known.add(parameter)
                    self._slots.append(slot)
                    self._parameters.append(parameter)
        self._core = InnerOptimizer(list(self._slots), 1, self.total_steps, self.settings, self._model)

    def _start(self) -> None:
        self._core.start(_ONLY)
        self._publish()

    def _publish(self) -> None:
        """Shows each group's rate under "lr", where loggers look for it."""
        core = self._core
        rates = core.hyper.values["lr"][0] * core.schedule(core.position + 1)[0]
        by_parameter = dict(zip(self._parameters, rates.tolist(), strict=True))
        for group in self.param_groups:
            group["lr"] = by_parameter[group["params"][0]] if group["params"] else 0.0
        self._published = [group["lr"] for group in self.param_groups]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=4)

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None) -> Any:  # type: ignore[override]
        """Takes this micro-batch's gradients. The loss is optional: it is recorded, and a policy may read it."""
        result = None
        if closure is not None:
            with torch.enable_grad():
                result = closure()
        value = _as_number(result if loss is None else loss)
        core = self._core
        if [group["lr"] for group in self.param_groups] != self._published:
            self._warn_once("LHOpt sets its own learning rate, and ignores the one that a scheduler wrote.")
        if not self._started:
            # Weights may have been loaded or initialised since the constructor.
            self._started = True
            core.start(_ONLY)
        if self.finished:
            self._warn_once(f"The loop has outlasted total_steps={self.total_steps}. LHOpt goes on at a small rate.")
        valid = core.step([real_gradient(parameter) for parameter in self._parameters], value, _ONLY)[0]
        if valid:
            self._buffers.keep()
        else:
            self._buffers.restore()
        for parameter, slot in zip(self._parameters, self._slots, strict=True):
            if slot.state:
                self.state[parameter] = slot.state
        if core.window_over[0] and not self.finished:
            self._decide()
        self._publish()
        if core.out_of_patience[0]:
            raise InvalidGradientError(
                f"The gradient was not finite in {int(core.book.in_a_row[0])} steps in a row, and "
                f"max_consecutive_invalid is {self.settings.max_consecutive_invalid}. None of them changed the weights."
            )
        return result

    def _decide(self) -> None:
        core = self._core
        observation = core.observe()[0]
        moves = np.zeros(len(self.settings.actions)) if self.policy is None else self.policy.act(observation)
        loss, seen = core.trends.loss()
        core.decide(np.asarray(moves, dtype=float)[None], _ONLY)
        self.history.append(
            {
                "step": int(core.book.steps[0]),
                "progress": float(core.progress[0]),
                "loss": float(loss[0]) if seen[0] else None,
                "observation": dict(zip(core.watcher.layout.names, observation.tolist(), strict=True)),
                "moves": np.asarray(moves).tolist(),
                "hyperparameters": self.hyperparameters,
            }
        )

    def start_epoch(self) -> None:
        """Starts the count of invalid steps in a row again."""
        self._core.start_epoch(_ONLY)

    @property
    def finished(self) -> bool:
        """Whether the budget is spent. With `update_cost` that is before `total_steps` calls of `step`."""
        return bool(self._core.finished[0])

    @property
    def skipped_steps(self) -> int:
        return int(self._core.book.skipped[0])

    @property
    def hyperparameters(self) -> dict[str, float]:
        """The current value for each action, before the base schedule."""
        return {name: value[0].item() for name, value in self._core.hyperparameters().items()}

    def plot(self) -> "Figure":
        """The loss and the hyperparameters so far, as a matplotlib figure."""
        from lhopt_env.plots import draw

        # A decision's values hold until the next one.
        ends = [entry["step"] for entry in self.history[1:]] + [int(self._core.book.steps[0])]
        loss, seen = self._core.trends.loss()
        losses = [entry["loss"] for entry in self.history[1:]] + [float(loss[0]) if seen[0] else None]
        windows = [e | {"steps": end, "loss": value} for e, end, value in zip(self.history, ends, losses, strict=False)]
        return draw({"LHOpt": windows}, self.settings.actions)

    def _identity(self) -> dict[str, Any]:
        return {"total_steps": self.total_steps, "rule": self.settings.rule, "actions": list(self.settings.actions)}

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        # Frameworks carry only "state" and "param_groups", and torch casts whatever is in "state".
        state["param_groups"][0]["lhopt"] = self._identity() | {
            "format": STATE_FORMAT,
            "started": self._started,
            "roles": [slot.role for slot in self._slots],
            "core": self._core.save(),
            "history": copy.deepcopy(self.history),
        }
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["param_groups"][0].get("lhopt")
        if saved is None:
            raise ValueError("This state was not saved by LHOpt, so it holds no clock and no decisions to resume from.")
        if saved["format"] != STATE_FORMAT:
            raise ValueError(f"The state has format {saved['format']}, and this release reads format {STATE_FORMAT}.")
        for key, value in self._identity().items():
            if saved[key] != value:
                raise ValueError(f"The state was saved with {key}={saved[key]!r}, but this LHOpt has {value!r}.")
        super().load_state_dict(state_dict)
        del self.param_groups[0]["lhopt"]
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        stored = dict(zip(self._parameters_in_groups(), indices, strict=True))
        for parameter, slot, role in zip(self._parameters, self._slots, saved["roles"], strict=True):
            # Copied from the originals: torch's own loading would share their memory.
            tensors = state_dict["state"].get(stored[parameter], {})
            slot.state = {name: tensor.to(slot.weight.device, copy=True) for name, tensor in tensors.items()}
            slot.role = role
            if slot.state:
                self.state[parameter] = slot.state
        self._build()
        self._core.load(saved["core"])
        self._started, self.history = saved["started"], copy.deepcopy(saved["history"])
        self._buffers.keep()
        self._publish()

    def __getstate__(self) -> dict[str, Any]:
        # torch keeps only its own three attributes. Hooks, and the wrapper that a scheduler puts on `step`, stay behind.
        return {key: value for key, value in vars(self).items() if not key.startswith("_optimizer_") and key != "step"}


def _find_policy(policy: str | Path | Agent | None, settings: dict[str, Any]) -> Agent | None:
    if policy == "default" and "rule" in settings:
        rule = OptimSettings.parse(rule=settings["rule"]).rule
        if rule not in shipped_names():
            raise ValueError(
                f"No policy is shipped for the rule {rule!r}, only for {shipped_names()}. "
                "Pass one from `lhopt train` as policy=, or policy=None and a rate."
            )
        policy = rule
    return Policy.load(policy) if isinstance(policy, str | Path) else policy


def _as_number(loss: Any) -> np.ndarray | None:
    if loss is None:
        return None
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise ValueError(f"The loss must be a scalar, not a tensor of shape {tuple(loss.shape)}.")
    return np.array([loss.item() if isinstance(loss, Tensor) else loss], dtype=float)
