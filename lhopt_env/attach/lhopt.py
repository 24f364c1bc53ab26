"""`LHOpt`: the inner optimiser and a policy, in the user's own loop."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.attach import saved_run
from lhopt_env.attach.no_sync import reconcile
from lhopt_env.attach.passes import BackwardPasses
from lhopt_env.attach.saved_tensors import export_tensors, import_tensors
from lhopt_env.observers.inputs import Inputs
from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.distributed.group import TrainingGroup, find_group
from lhopt_env.optim.distributed.wrappers import WrapperSearch
from lhopt_env.optim.eager import never_compiled
from lhopt_env.optim.heuristics.choice import heuristics_for, repeats_of
from lhopt_env.optim.invalid.guard import Skip, StepGuard
from lhopt_env.optim.invalid.scaling import UsersScaler
from lhopt_env.optim.master_weights import MasterWeights
from lhopt_env.optim.params import Param, guess_role, make_param, model_params, unwrap
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.loading import load_agent, run_settings
from lhopt_env.policy.network import shipped_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ONLY = np.ones(1, dtype=bool)
_INVALID = np.array([math.nan])


class LHOpt(torch.optim.Optimizer):
    """An optimiser that sets its own learning rate, momentum and accumulation. Call `step` after every micro-batch.

    Args:
        params: A model, its parameters, or parameter groups. A model is best: it shows each parameter's role, and lets
            batch-norm buffers be restored after an invalid step. A group's `lr` is its starting rate, and its
            `weight_decay` is kept.
        total_steps: The budget, in calls of `step`.
        policy: "default" for the shipped policy of the rule, a file, an `Agent`, a function of the named
            observation, or `None` for no policy.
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
        policy: Any = "default",
        **settings: Any,
    ) -> None:
        if not isinstance(total_steps, int | np.integer) or total_steps < 1:
            raise ValueError(f"total_steps must be a whole number of at least 1, not {total_steps!r}.")
        settings = {key: value for key, value in settings.items() if value is not None}
        self.total_steps, self.history = int(total_steps), list[dict[str, Any]]()
        self._model = unwrap(params) if isinstance(params, nn.Module) else None
        self._parameters: list[Tensor] = []
        self._started = self._joined = False
        self._group: TrainingGroup | None = None
        self._inputs: Inputs | None = None
        self._scaler, self._warned = UsersScaler(), set[str]()
        listed = params.parameters() if isinstance(params, nn.Module) else params
        super().__init__(([listed] if isinstance(listed, Tensor) else list(listed)) or [{"params": []}], {})
        if not (tensors := sum(bool(each.requires_grad and each.numel()) for each in self._parameters_in_groups())):
            raise ValueError("There is nothing to train: no parameter requires a gradient.")
        self.policy, self.settings = _agent_and_settings(policy, settings, tensors)
        self._use(self._make_core(self._new_params(), self.settings))
        self._guard = StepGuard(self._model, self.settings.max_consecutive_invalid, self.settings.debug)
        self._passes = BackwardPasses(self._parameters)
        self._search = WrapperSearch(params if isinstance(params, nn.Module) else None, self._parameters)
        self._core.start(_ONLY)
        self._after_change()

    def _parameters_in_groups(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for key in ("lr", "weight_decay"):
            if param_group.get(key) is not None and not 0 <= param_group[key] < math.inf:
                raise ValueError(f"A group's {key} must be finite and not negative, not {param_group[key]!r}.")
        super().add_param_group(param_group)
        # Schedulers write to "lr", so the start is kept under a key of its own.
        param_group["start_lr"] = None if param_group.get("lr") is None else float(param_group["lr"])
        if self._parameters:
            earlier = self._core
            earlier.accumulator.reduce()
            self._use(self._make_core([*earlier.params, *self._new_params()], self.settings))
            self._core.continue_from(earlier)
            self._after_change()

    def _new_params(self) -> list[Param]:
        """For the parameters in the groups that the core does not know yet."""
        model, known, params = self._model, set(self._parameters), []
        in_model = {} if model is None else dict(zip(model.parameters(), model_params(model), strict=True))
        last = next((each for each in reversed(self._parameters_in_groups()) if each.ndim > 1), None)
        for group in self.param_groups:
            for index, parameter in enumerate(group["params"]):
                if parameter not in known:
                    names = (group["param_names"][index],) if "param_names" in group else ()
                    param = in_model.get(parameter) or make_param(
                        parameter, guess_role(parameter, parameter is last), names
                    )
                    params.append(_with_options(param, group, self.settings))
                    known.add(parameter)
                    self._parameters.append(parameter)
        return params

    def _make_core(self, params: list[Param], settings: OptimSettings) -> InnerOptimizer:
        heuristics = heuristics_for(params, 1, self.total_steps, settings)
        return InnerOptimizer(params, 1, self.total_steps, settings, self._model, heuristics)

    def _use(self, core: InnerOptimizer) -> None:
        self._core, self._weights = core, MasterWeights(self._parameters, core.params)
        # A state that is never empty also keeps distributed checkpointing from making a step up to fill it.
        self.state.update((each, param.state) for each, param in zip(self._parameters, core.params, strict=True))

    def _join(self) -> None:
        """Before a process's first step: since the constructor the model may have been loaded, moved or wrapped."""
        own = set(self._parameters)
        self._group = find_group(self._parameters_in_groups())
        self._search.remove()
        idle = all(parameter.grad is None for parameter in own)
        lost = idle and self._model is not None and own.isdisjoint(self._model.parameters())
        if lost or own != set(self._parameters_in_groups()):
            raise ValueError("The parameters were replaced after this LHOpt was made. Shard the model first.")
        if self._group is not None:
            shapes, step = [param.shape for param in self._core.params], int(self._core.clock.state.steps[0])
            facts = {"parameters": shapes, "total_steps": self.total_steps, "step": step}
            self._group.check_agreement(**facts, **self.settings.by_name())
        self._use(self._core)
        if not self._started:
            self._core.start(_ONLY)
        self._started = self._joined = True

    def _after_change(self) -> None:
        """Shows each group's rate under "lr", and hooks the model while there is something to learn about its data."""
        core, repeats = self._core, repeats_of(self._core)
        rates = (core.hyper.values["lr"][0] * core.clock.schedule(1)[0]).tolist()
        by_parameter = dict(zip(map(id, self._parameters), rates, strict=True))
        for group in self.param_groups:
            group["lr"] = by_parameter[id(group["params"][0])] if group["params"] else 0.0
        self._published = [group["lr"] for group in self.param_groups]
        if self._model is None or repeats is None or not repeats.watching[0] or self.finished:
            self._inputs = None
        elif self._inputs is None:
            self._inputs = Inputs(self._model)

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
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise ValueError(f"The loss must be a scalar, not a tensor of shape {tuple(loss.shape)}.")
        if not self._joined:
            self._join()
        self._check_loop()
        core, group, gradients = self._core, self._group, self._weights.gradients()
        ranks, scaled = group.ranks if group else None, "found_inf" in vars(self)
        invalid, overflow = self._scaler.unscale(self, gradients) if scaled else (False, False)
        agreed = reconcile(core, gradients, group, scaled) if group is not None and group.wrappers else None
        norms, value = self._read(gradients, loss)
        # With no gradient at all the loop has left a batch out. That uses up the step, and is no fault.
        idle, skip = all(gradient is None for gradient in gradients), None
        norms = _INVALID if invalid or idle else norms if agreed is None else agreed
        valid = core.step(gradients, self._shared_loss(value), _ONLY, norms)[0]
        self._weights.write()
        if valid:
            self._guard.accept()
        elif idle:
            core.invalid.excuse(skipped=False)
        else:
            step = int(core.clock.state.steps[0])
            skip = self._guard.reject(core.invalid, step, core.params, gradients, value, overflow, ranks)
        if core.clock.window_over[0] and not self.finished:
            self._decide()
        self._after_change()
        if skip is not None:
            self._guard.announce(skip)

    def _read(self, gradients: list[Tensor | None], loss: Any) -> tuple[np.ndarray, float | None]:
        """The gradient's norm and the loss. They and the examples' fingerprints are the step's one read by the host."""
        repeats, on_device = repeats_of(self._core), isinstance(loss, Tensor)
        also = ([_local(loss)] if on_device else []) + ([self._inputs.take()] if self._inputs is not None else [])
        norms, found = self._core.norms(gradients, also)
        if self._inputs is not None and repeats is not None:
            repeats.see(_ONLY, found[-1], self._group.ranks if self._group else None)
        return norms, None if loss is None else float(found[0][0] if on_device else loss)

    def _check_loop(self) -> None:
        if [group["lr"] for group in self.param_groups] != self._published:
            self._warn_once("LHOpt sets its own learning rate, and ignores the one that a scheduler wrote.")
        if self.finished:
            self._warn_once(f"The loop has outlasted total_steps={self.total_steps}. LHOpt goes on at a small rate.")
        if (passes := self._passes.at_step()) > 1:
            self._warn_once(
                f"The loop accumulates {passes} backward passes for each call of step(). LHOpt counts the calls, so "
                f"total_steps={self.total_steps} stands for {passes * self.total_steps} batches. If the run has only "
                f"{self.total_steps}, divide total_steps by {passes}, or its rate will never cool down."
            )

    def _shared_loss(self, value: float | None) -> np.ndarray | None:
        """A loss that only goes into the history is pooled once a window. One that steers must be in a checkpoint."""
        observers = self.settings.observers
        if self._group is None or self.policy is None or all(isinstance(o, str) and "loss" not in o for o in observers):
            return None if value is None else np.array([value])
        count, total = self._group.ranks.sum(np.zeros(2) if value is None else np.array([1, value]))
        return np.array([total / count]) if count else None

    def _decide(self) -> None:
        core, group = self._core, self._group
        if group is not None:
            core.trends.loss.pool(group.ranks)
        observation, moves = core.observe()[0], np.zeros(len(core.hyper.actions))
        if self.policy is not None and not core.blind[0]:
            moves = np.asarray(self.policy.act(observation), dtype=float)
            if group is not None:
                # A policy may draw random numbers, and machines may round differently.
                moves = group.ranks.first(moves)
        loss = self._window_loss()
        core.decide(moves[None], _ONLY)
        self.history.append(
            {
                "step": int(core.clock.state.steps[0]),
                "progress": float(core.clock.progress[0]),
                "loss": loss,
                "observation": dict(zip(core.statistics.layout.names, observation.tolist(), strict=True)),
                "moves": moves.tolist(),
                "hyperparameters": self.hyperparameters,
            }
        )

    def _window_loss(self) -> float | None:
        series = self._core.trends.loss
        return float(series.mean[0]) if series.seen[0] else None

    def start_epoch(self) -> None:
        """Starts the count of invalid steps in a row again."""
        self._core.invalid.start_epoch(_ONLY)

    @property
    def finished(self) -> bool:
        """Whether the budget is spent. With `update_cost` that is before `total_steps` calls of `step`."""
        return bool(self._core.clock.finished[0])

    @property
    def skipped_steps(self) -> int:
        return int(self._core.invalid.state.skipped[0])

    @property
    def skips(self) -> list[Skip]:
        """The latest 100 skipped steps."""
        return self._guard.skips

    @property
    def hyperparameters(self) -> dict[str, float]:
        """The current value for each action, before the base schedule."""
        return {name: value[0].item() for name, value in self._core.hyper.report().items()}

    def plot(self) -> "Figure":
        """The loss and the hyperparameters so far, as a matplotlib figure."""
        from lhopt_env.plots import draw

        # A decision's values hold until the next one.
        ends = [entry["step"] for entry in self.history[1:]] + [int(self._core.clock.state.steps[0])]
        losses = [entry["loss"] for entry in self.history[1:]] + [self._window_loss()]
        windows = [e | {"steps": end, "loss": value} for e, end, value in zip(self.history, ends, losses, strict=False)]
        return draw({"LHOpt": windows}, self.settings.action_names[: len(self.settings.actions)])

    def _keys(self, state_dict: dict[str, Any]) -> list[Any]:
        """Each parameter's key in `state_dict["state"]`."""
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        key_of = dict(zip(self._parameters_in_groups(), keys, strict=True))
        return [key_of[parameter] for parameter in self._parameters]

    def state_dict(self) -> dict[str, Any]:
        if self._core.accumulator.unreduced is not None:
            self._warn_once(
                "The gradients accumulated under no_sync are this rank's alone, so a run resumed from this state will "
                "differ a little. Take the step before a checkpoint outside no_sync.",
                depth=3,
            )
        # As the first hook, so that the user's hooks see all of the state.
        with self.register_state_dict_post_hook(LHOpt._complete, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def _complete(self, state_dict: dict[str, Any]) -> None:
        for index, (key, parameter) in enumerate(zip(self._keys(state_dict), self._parameters, strict=True)):
            state_dict["state"][key] = export_tensors(self._core, index, parameter.requires_grad and not self._started)
        state_dict["param_groups"][0]["lhopt"] = saved_run.pack(
            self._core,
            started=self._started,
            history=self.history,
            skips=self.skips,
            scaler=dataclasses.asdict(self._scaler),
            agent=self.policy.state_dict() if self.policy else None,
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All or nothing: a state that is refused leaves the optimiser as it was."""
        loaded: dict[str, Any] = {}

        def prepare(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
            try:
                loaded.update(self._resumed(state_dict))
            except (KeyError, IndexError, TypeError) as error:
                raise ValueError(f"The saved state is damaged or incomplete: {error!r}.") from None
            # torch would cast the tensors to their parameter's dtype, and share their memory.
            groups = [{k: v for k, v in group.items() if k != "lhopt"} for group in state_dict["param_groups"]]
            return {"state": {}, "param_groups": groups}

        def commit(_: Any) -> None:
            self._guard.skips = loaded.pop("skips")
            vars(self).update(loaded, _joined=False)
            self._use(self._core)
            self._core.refresh()
            self._guard.buffers.begin()
            self._after_change()

        # After the user's pre-hooks, and before their post-hooks.
        with self.register_load_state_dict_pre_hook(prepare), self.register_load_state_dict_post_hook(commit, True):
            super().load_state_dict(state_dict)

    def _resumed(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """The attributes that this state gives the optimiser. Nothing is changed yet."""
        run, groups = saved_run.unpack(state_dict), state_dict["param_groups"]
        if run["total_steps"] != self.total_steps:
            raise ValueError(
                f"The state was saved with total_steps={run['total_steps']}, but this LHOpt has {self.total_steps}."
            )
        sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (self.param_groups, groups))
        if sizes != saved_sizes:
            raise ValueError(f"The state has parameter groups of sizes {saved_sizes}, but this LHOpt has {sizes}.")
        settings, keys = saved_run.settings_to_resume(run, self.settings), self._keys(state_dict)
        group_of = {key: group for group in groups for key in group["params"]}
        params = [
            _with_options(dataclasses.replace(param, role=role, matrices=count, state={}), group_of[key], settings)
            for param, role, count, key in zip(self._core.params, run["roles"], run["matrices"], keys, strict=True)
        ]
        MasterWeights(self._parameters, params)
        core, policy = self._make_core(params, settings), self.policy and self.policy.fork()
        saved_run.restore(core, run)
        for index, key in enumerate(keys if run["started"] else ()):
            import_tensors(core, index, state_dict["state"].get(key, {}))
        if policy and run["agent"]:
            policy.load_state_dict(run["agent"])
        return {
            "_core": core,
            "settings": settings,
            "policy": policy,
            "_started": run["started"],
            "history": run["history"],
            "_scaler": UsersScaler(**run["scaler"]),
            "skips": [Skip(step, tuple(modules), *rest) for step, modules, *rest in run["skips"]],
        }

    def __getstate__(self) -> dict[str, Any]:
        # torch keeps only its own three attributes. Its hooks, and a scheduler's wrapper of `step`, stay behind.
        return {key: value for key, value in vars(self).items() if not key.startswith("_optimizer_") and key != "step"}


def _with_options(param: Param, group: dict[str, Any], settings: OptimSettings) -> Param:
    decay = group.get("weight_decay")
    param.lr, param.weight_decay = group["start_lr"], settings.weight_decay if decay is None else decay
    return param


def _agent_and_settings(policy: Any, given: dict[str, Any], tensors: int) -> tuple[Agent | None, OptimSettings]:
    if isinstance(policy, str) and policy == "default" and "rule" in given:
        policy = OptimSettings.parse(rule=given["rule"]).rule_name
        if policy not in shipped_names() or not isinstance(given["rule"], str):
            raise ValueError(
                f"No policy is shipped for the rule {policy!r}, only for {shipped_names()}. "
                "Pass one from `lhopt train` as policy=, or policy=None and a rate."
            )
    agent = None if policy is None else load_agent(policy, **given)
    settings = OptimSettings.parse(**(run_settings(agent, given) if agent else given)).for_tensors(tensors)
    return load_agent(agent, **given | {"tensors": settings.tensors}) if agent and settings.tensors else agent, settings


def _local(loss: Any) -> Tensor:
    return loss.full_tensor() if is_sharded(loss) else loss
