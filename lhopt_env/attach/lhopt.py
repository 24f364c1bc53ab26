"""`LHOpt`: the inner optimiser and a policy, in the user's own loop."""

import dataclasses
import json
import math
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.attach.passes import BackwardPasses
from lhopt_env.attach.state import export_state, import_state
from lhopt_env.observers.inputs import Inputs
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.diagnosis import Sentry, Skip
from lhopt_env.optim.eager import never_compiled
from lhopt_env.optim.params import Param, guess_role, make_param, model_params, unwrap
from lhopt_env.optim.replicas import reconcile
from lhopt_env.optim.scaling import UsersScaler
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.optim.team import Team, find_team
from lhopt_env.optim.weights import Weights
from lhopt_env.policy.network import Policy, merge_settings, shipped_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STATE_FORMAT = 1
_ONLY = np.ones(1, dtype=bool)
_INVALID = np.array([math.nan])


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
        total_steps: The budget, in calls of `step`.
        policy: "default" for the shipped policy of the rule, a file, a `Policy`, or `None` for no policy.
        **settings: The fields of `OptimSettings`, such as `rule`, `lr` (the starting rate), `weight_decay`,
            `update_cost`, `max_consecutive_invalid` and `debug`.

    Attributes:
        history: An entry per decision: its "step" and "progress", the "loss" of the window before it, the
            "observation", the "moves" (log-factors) and the "hyperparameters" that they led to.
    """

    # A GradScaler then calls `step` on overflow too, so that the step counts and the buffers are restored.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        total_steps: int,
        *,
        policy: str | Path | Agent | None = "default",
        **settings: Any,
    ) -> None:
        if not isinstance(total_steps, int | np.integer) or total_steps < 1:
            raise ValueError(f"total_steps must be a whole number of at least 1, not {total_steps!r}.")
        settings = {key: value for key, value in settings.items() if value is not None}
        self.total_steps, self.policy = int(total_steps), _find_policy(policy, settings)
        self.settings = OptimSettings.parse(**merge_settings(self.policy.settings if self.policy else {}, settings))
        self.history: list[dict[str, Any]] = []
        self._model = unwrap(params) if isinstance(params, nn.Module) else None
        self._params: list[Param] = []
        self._parameters: list[Tensor] = []
        self._started = self._joined = False
        self._team: Team | None = None
        self._inputs: Inputs | None = None
        self._scaler = UsersScaler()
        self._warned: set[str] = set()
        self._core: InnerOptimizer = None  # type: ignore[assignment]
        listed = params.parameters() if isinstance(params, nn.Module) else params
        given = [listed] if isinstance(listed, Tensor) else list(listed)
        super().__init__(given or [{"params": []}], {})
        if not any(parameter.requires_grad and parameter.numel() for parameter in self._parameters_in_groups()):
            raise ValueError("There is nothing to train: no parameter requires a gradient.")
        self._build()
        self._sentry = Sentry(self._model, self.settings.max_consecutive_invalid, self.settings.debug)
        self._passes = BackwardPasses(self._parameters)
        self._core.start(_ONLY)
        self._watch_inputs()
        self._publish()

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
            self._core.updater.settle()
            saved, known = self._core.save(), len(self._params)
            self._build()
            self._core.load(saved)
            if len(self._params) > known:
                self._core.adopt(len(self._params) - known)
            self._publish()

    def _build(self) -> None:
        """Makes params for the parameters that have none yet, and the inner optimiser over all of them."""
        in_model = {}
        if self._model is not None:
            in_model = dict(zip(self._model.parameters(), model_params(self._model), strict=True))
        parameters = self._parameters_in_groups()
        last = next((parameter for parameter in reversed(parameters) if parameter.ndim > 1), None)
        known = set(self._parameters)
        for group in self.param_groups:
            for index, parameter in enumerate(group["params"]):
                if parameter not in known:
                    names = (group["param_names"][index],) if "param_names" in group else ()
                    param = in_model.get(parameter) or make_param(
                        parameter, guess_role(parameter, parameter is last), names
                    )
                    decay = group.get("weight_decay")
                    param.lr, param.weight_decay = (
                        group["start_lr"],
                        self.settings.weight_decay if decay is None else decay,
                    )
                    known.add(parameter)
                    self._params.append(param)
                    self._parameters.append(parameter)
        # A state that is never empty also keeps distributed checkpointing from making a step up to fill it.
        self.state.update(
            (parameter, param.state) for parameter, param in zip(self._parameters, self._params, strict=True)
        )
        self._weights = Weights(self._parameters, self._params)
        self._core = InnerOptimizer(list(self._params), 1, self.total_steps, self.settings, self._model)

    def _join(self) -> None:
        """Before a process's first step: since the constructor the model may have been loaded, moved or wrapped."""
        own = set(self._parameters)
        self._team = find_team(self._parameters_in_groups())
        idle = all(parameter.grad is None for parameter in own)
        lost = idle and self._model is not None and own.isdisjoint(self._model.parameters())
        if lost or own != set(self._parameters_in_groups()):
            raise ValueError("The parameters were replaced after this LHOpt was made. Shard the model first.")
        if self._team is not None:
            self._team.check_agreement(
                parameters=[param.shape for param in self._params],
                total_steps=self.total_steps,
                step=int(self._core.book.steps[0]),
                **self.settings.model_dump(exclude={"observers"}),
            )
        self._weights = Weights(self._parameters, self._params)
        if not self._started:
            self._core.start(_ONLY)
        self._started = self._joined = True

    def _watch_inputs(self) -> None:
        """Hooks the model for as long as there is something to learn about its data."""
        repeats = self._core.repeats
        if self._model is None or repeats is None or not repeats.watching[0] or self.finished:
            self._inputs = None
        elif self._inputs is None:
            self._inputs = Inputs(self._model)

    def _publish(self) -> None:
        """Shows each group's rate under "lr", where loggers look for it."""
        core = self._core
        rates = core.hyper.values["lr"][0] * core.schedule(core.position + 1)[0]
        by_parameter = dict(zip(self._parameters, rates.tolist(), strict=True))
        for group in self.param_groups:
            group["lr"] = by_parameter[group["params"][0]] if group["params"] else 0.0
        self._published = [group["lr"] for group in self.param_groups]

    def _warn_once(self, message: str, depth: int = 8) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=depth)

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None) -> Any:
        """Takes this micro-batch's gradients. The loss is optional: it is recorded, and a policy may read it."""
        result = None
        if closure is not None:
            with torch.enable_grad():
                result = closure()
        self._step(result if loss is None else loss)
        return result

    @never_compiled
    def _step(self, loss: Any) -> None:
        core, value = self._core, _as_number(loss)
        if not self._joined:
            self._join()
        self._check_loop()
        gradients, team, scaled = self._weights.gradients(), self._team, "found_inf" in vars(self)
        invalid, overflow = self._scaler.unscale(self, gradients) if scaled else (False, False)
        norms = reconcile(core, gradients, team, scaled) if team is not None and team.wrappers else None
        # With no gradient at all the loop has left a batch out. That uses up the step, and is no fault.
        idle = all(gradient is None for gradient in gradients)
        shared = value if team is None else self._shared_loss(value, team)
        if self._inputs is not None and core.repeats is not None:
            core.repeats.see(_ONLY, self._inputs.take().cpu().numpy(), team.ranks if team else None)
        valid = core.step(gradients, shared, _ONLY, _INVALID if invalid or idle else norms)[0]
        self._weights.write()
        skip = None
        if valid:
            self._sentry.accept()
        elif idle:
            core.pardon(_ONLY)
            core.book.skipped -= 1
        else:
            skip = self._sentry.reject_step(core, gradients, value, overflow, team.ranks if team else None)
        if core.window_over[0] and not self.finished:
            self._decide()
        if self._inputs is not None:
            self._watch_inputs()
        self._publish()
        if skip is not None:
            self._sentry.announce(skip)

    def _check_loop(self) -> None:
        if [group["lr"] for group in self.param_groups] != self._published:
            self._warn_once("LHOpt sets its own learning rate, and ignores the one that a scheduler wrote.")
        if self.finished:
            self._warn_once(f"The loop has outlasted total_steps={self.total_steps}. LHOpt goes on at a small rate.")
        if self._passes.counting and (passes := self._passes.at_step()) > 1:
            self._warn_once(
                f"The loop accumulates {passes} backward passes for each call of step(). LHOpt counts the calls, so "
                f"total_steps={self.total_steps} stands for {passes * self.total_steps} batches. If the run has only "
                f"{self.total_steps}, divide total_steps by {passes}, or its rate will never decay."
            )

    def _shared_loss(self, value: np.ndarray | None, team: Team) -> np.ndarray | None:
        """A loss that only goes into the history is pooled once a window. One that steers must be in a checkpoint."""
        if self.policy is None or all(isinstance(o, str) and "loss" not in o for o in self.settings.observers):
            return value
        count, total = team.ranks.sum(np.zeros(2) if value is None else np.array([1, value[0]]))
        return np.array([total / count]) if count else None

    def _decide(self) -> None:
        core, team = self._core, self._team
        if team is not None:
            core.trends.pool_losses(team.ranks)
        observation = core.observe()[0]
        moves = np.zeros(len(self.settings.actions))
        if self.policy is not None and not core.blind[0]:
            moves = self.policy.act(observation)
            if team is not None:
                # A policy may draw random numbers, and machines may round differently.
                moves = team.ranks.first(np.asarray(moves))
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
    def skips(self) -> list[Skip]:
        """The latest 100 skipped steps."""
        return self._sentry.skips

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
        if self._core.updater.apart is not None:
            self._warn_once(
                "The gradients accumulated under no_sync are this rank's alone, so a run resumed from this state will "
                "differ a little. Take the step before a checkpoint outside no_sync.",
                depth=3,
            )
        state = super().state_dict()
        for index, parameter, param, transform in self._indexed(state):
            state["state"][index] = export_state(param, transform, parameter.requires_grad and not self._started)
        run = {
            "started": self._started,
            "roles": [param.role for param in self._params],
            "core": self._core.save(),
            "history": self.history,
            "skips": self.skips,
            "scaler": dataclasses.asdict(self._scaler),
        }
        # Frameworks carry only "state" and "param_groups". As one string, `run` is not taken apart by any of them.
        state["param_groups"][0]["lhopt"] = self._identity() | {"format": STATE_FORMAT, "run": json.dumps(run)}
        return state

    def _indexed(self, state_dict: dict[str, Any]) -> list[tuple[Any, Tensor, Param, Any]]:
        """Each parameter's key in `state_dict["state"]`, the parameter, its param and its transform."""
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        key_of = dict(zip(self._parameters_in_groups(), keys, strict=True))
        rows = zip(self._parameters, self._params, self._core.updater.transforms, strict=True)
        return [(key_of[parameter], parameter, param, transform) for parameter, param, transform in rows]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["param_groups"][0].get("lhopt")
        if saved is None:
            raise ValueError(
                "This state was not saved by LHOpt, or was flattened (flatten_optimizer_state_dict), so it holds no "
                "clock and no decisions to resume from."
            )
        if saved["format"] != STATE_FORMAT:
            raise ValueError(f"The state has format {saved['format']}, and this release reads format {STATE_FORMAT}.")
        for key, value in self._identity().items():
            if saved[key] != value:
                raise ValueError(f"The state was saved with {key}={saved[key]!r}, but this LHOpt has {value!r}.")
        run = json.loads(saved["run"])
        # torch would cast the tensors to their parameter's dtype, and share their memory.
        super().load_state_dict(state_dict | {"state": {}})
        del self.param_groups[0]["lhopt"]
        for param, role in zip(self._params, run["roles"], strict=True):
            param.role = role
        self._build()
        for index, _, param, transform in self._indexed(state_dict):
            param.state.clear()
            if run["started"]:
                param.state.update(import_state(param, transform, state_dict["state"].get(index, {})))
        self._core.load(run["core"])
        self._started, self._joined, self.history = run["started"], False, run["history"]
        self._scaler = UsersScaler(**run["scaler"])
        self._sentry.skips = [Skip(step, tuple(modules), *rest) for step, modules, *rest in run["skips"]]
        self._sentry.buffers.begin()
        self._watch_inputs()
        self._publish()

    def __getstate__(self) -> dict[str, Any]:
        # torch keeps only its own three attributes. Hooks, and a scheduler's wrapper of `step`, stay behind.
        kept = {key: value for key, value in vars(self).items() if not key.startswith("_optimizer_") and key != "step"}
        return kept | {"_inputs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # `load_state_dict` comes here too, with torch's attributes alone.
        if "_core" in state:
            self._inputs = None
            self._watch_inputs()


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
