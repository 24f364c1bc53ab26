"""`LHOpt`: the inner optimiser and a policy, in the user's own loop."""

import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.attach import history, saved_run
from lhopt_env.attach.evaluation import Evaluation
from lhopt_env.attach.explanation import explain
from lhopt_env.attach.groups import Ascent, Display, flattened, params_of, with_options
from lhopt_env.attach.health import trouble
from lhopt_env.attach.hooking import hooked_when_needed
from lhopt_env.attach.interrupts import Uninterrupted
from lhopt_env.attach.no_sync import reconcile
from lhopt_env.attach.options import agent_and_settings, as_budget, check_group, check_keywords
from lhopt_env.attach.owners import model_of
from lhopt_env.attach.parcels import ROOM
from lhopt_env.attach.passes import BackwardPasses
from lhopt_env.attach.replacements import Replacements
from lhopt_env.attach.validation import Validator, as_number
from lhopt_env.attach.weights import ModelWeights
from lhopt_env.observers.inputs import Inputs
from lhopt_env.observers.shards import is_sharded
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.distributed.group import TrainingGroup, find_group
from lhopt_env.optim.distributed.wrappers import WrapperSearch
from lhopt_env.optim.eager import never_compiled
from lhopt_env.optim.heuristics.choice import repeats_of
from lhopt_env.optim.invalid.guard import Skip, StepGuard
from lhopt_env.optim.invalid.scaling import UsersScaler
from lhopt_env.optim.master_weights import MasterWeights
from lhopt_env.optim.params import unwrap

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Method = TypeVar("Method", bound=Callable[..., Any])
_ONLY = np.ones(1, dtype=bool)
_INVALID = np.array([math.nan])
_GOING_BADLY = "This LHOpt run is going badly"


def _unwrapped(method: Method) -> Method:
    """Lightning's wrapper is a subclass that forwards only reads, so what a method assigns would land on it."""

    @functools.wraps(method)
    def on_optimizer(self: Any, *given: Any, **named: Any) -> Any:
        return method(vars(self).get("_optimizer", self), *given, **named)

    return cast(Method, on_optimizer)


class LHOpt(torch.optim.Optimizer):
    """An optimiser that sets its own learning rate, momentum and accumulation. Call `step` after every micro-batch.

    Args:
        params: A model, its parameters, or parameter groups. A model is best: it shows each parameter's role, and
            whether the data repeats. A group's `lr` is its starting rate, and its `weight_decay` is kept.
        total_steps: The budget, in calls of `step`. Without one the run is open-ended: judge it under `averaged`.
        lr: The starting rate. By default each tensor's follows from its size and shape.
        betas: The starting momentum and beta two.
        eps: Adam's epsilon, as in torch. By default it is relative to the size of the gradient.
        weight_decay: Decoupled, as in `torch.optim.AdamW`. By default the policy sets it.
        maximize: Whether to ascend the gradient.
        policy: "default" for the shipped policy of the rule, a file, an `Agent`, a function of the named
            observation, or `None` for no policy.
        validate: Returns the validation loss. It is called at decisions, and the run ends with the best weights.
        validation_share: The share of the run's time that `validate` may take. With 1 it is called at every decision.
        average: Whether to keep an average of the weights. By default a run does if it is open-ended or has
            `validate`, and otherwise from the first call of `averaged`.
        **settings: The fields of `OptimSettings`, such as `rule`, `update_cost`, `max_consecutive_invalid` and `debug`.

    Attributes:
        history: An entry per decision: its "step" and "progress", the "loss" of the window before it, the
            "observation", the "moves" (log-factors) and the "hyperparameters" that they led to. Each tensor's rate
            in force is its entry of "rates" times "schedule". A validated run adds the latest "validation" loss.
    """

    # A GradScaler then calls `step` on overflow too, so that the step counts and the buffers are restored.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        total_steps: int | None = None,
        *,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        maximize: bool = False,
        policy: Any = "default",
        validate: Callable[[], Any] | None = None,
        validation_share: float = 0.1,
        average: bool | None = None,
        **settings: Any,
    ) -> None:
        check_keywords(settings, LHOpt)
        self.planned_steps, self.history = as_budget(total_steps), list[dict[str, Any]]()
        self._model = model = unwrap(params) if isinstance(params, nn.Module) else None
        self._parameters: list[Tensor] = []
        self._started = self._joined = self._off_model = self._unreduced = False
        self._group: TrainingGroup | None = None
        self._inputs: Inputs | None = None
        self._scaler, self._warned = UsersScaler(), set[str]()
        listed = params.parameters() if isinstance(params, nn.Module) else params
        listed = ([listed] if isinstance(listed, Tensor) else list(listed)) or [{"params": []}]
        super().__init__(listed, {"maximize": maximize})
        if not (tensors := sum(bool(each.requires_grad and each.numel()) for each in flattened(self.param_groups))):
            raise ValueError("There is nothing to train: no parameter requires a gradient.")
        keywords = settings | {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        self.policy, self.settings = agent_and_settings(policy, keywords, self.param_groups, tensors)
        for group in self.param_groups:
            check_group(group, self.settings)
        owner = model_of(flattened(self.param_groups)) if model is None else model
        validator = None if validate is None else Validator(validate, validation_share, owner)
        self._guard = StepGuard(owner, self.settings.max_consecutive_invalid, self.settings.debug)
        self._evaluation = Evaluation(ModelWeights(owner), self._guard.buffers, validator, average)
        self._rebuild(self.planned_steps)
        self._passes = BackwardPasses(self._parameters)
        self._search = WrapperSearch(params if isinstance(params, nn.Module) else None, self._parameters)
        self.defaults |= {"lr": float(self._core.hyper.state.lr[0]), "betas": self.param_groups[0]["betas"]}

    @_unwrapped
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._parameters:
            check_group(param_group, self.settings)
        rate = param_group.get("lr") if isinstance(param_group, dict) else None
        super().add_param_group(param_group)
        # Schedulers write to "lr", so the start is kept under a key of its own.
        param_group["start_lr"] = None if rate is None else float(rate)
        if self._parameters:
            self._rebuild(self.total_steps, self._core)

    def _rebuild(self, budget: int | None, earlier: InnerOptimizer | None = None) -> None:
        """Makes a core for the parameters that the groups now hold. It goes on from `earlier`, or starts afresh."""
        if earlier is None:
            self._parameters, params = [], []
        else:
            self._follow_state()
            earlier.accumulator.reduce()
            params = list(earlier.params)
        known, made = set(self._parameters), params_of(self.param_groups, self._model)
        new = {each: group for group in self.param_groups for each in group["params"] if each not in known}
        self._parameters = [*self._parameters, *new]
        params += [with_options(made[each], group, self.settings) for each, group in new.items()]
        self._use(saved_run.make_core(params, budget, self.settings, self._model))
        self._core.start(_ONLY) if earlier is None else self._core.continue_from(earlier)
        self._after_regrouping()

    def _use(self, core: InnerOptimizer) -> None:
        self._core, self._weights = core, MasterWeights(self._parameters, core.params)
        ranks = self._group.ranks if self._group else None
        core.updater.share_with(ranks)
        self._evaluation.follow(core, self._parameters, ranks)
        # A state that is never empty also keeps distributed checkpointing from making a step up to fill it.
        self._states = [param.state for param in core.params]
        self.state.clear()
        self.state.update(zip(self._parameters, self._states, strict=True))

    def _follow_state(self) -> None:
        """Takes over the dictionaries that someone has put in `state`, or taken out of it."""
        if len(self.state) != len(self._states) or not all(map(operator.is_, self.state.values(), self._states)):
            for parameter, own in zip(self._parameters, self._states, strict=True):
                entries = dict(self.state.get(parameter, {}))
                own.clear()
                own.update(entries)
            self._use(self._core)

    def _join(self) -> None:
        """Before a process's first step: since the constructor the model may have been loaded, moved or wrapped."""
        self._follow_sharding()
        self._follow_state()
        self._group = find_group(flattened(self.param_groups))
        self._search.remove()
        self._check_groups()
        if self._group is not None:
            shapes, step = [param.shape for param in self._core.params], int(self._core.clock.state.steps[0])
            facts = {"parameters": shapes, "total_steps": self.total_steps, "step": step}
            self._group.check_agreement(**facts, **self.settings.by_name())
        self._use(self._core)
        if self._unreduced and self._group is not None:
            self._core.accumulator.leave_unreduced(self._group.ranks)
        if not self._started:
            self._core.start(_ONLY)
        self._evaluation.has_best()
        self._started, self._joined, self._unreduced = True, True, False

    def _follow_sharding(self) -> None:
        """Starts afresh if a framework has put other parameters in the places of ours, as Accelerate does for FSDP2."""
        if not self._started and not set(flattened(self.param_groups)).issuperset(self._parameters):
            self._rebuild(self.total_steps)

    def _check_groups(self) -> None:
        """Adopts parameters that were put into the groups without `add_param_group`."""
        listed = set(flattened(self.param_groups))
        if not listed.issuperset(self._parameters):
            raise ValueError("The parameters were replaced after this LHOpt had begun. Shard the model first.")
        if len(listed) > len(self._parameters):
            for group in self.param_groups:
                group.setdefault("start_lr", group.get("lr"))
            self._rebuild(self.total_steps, self._core)
        self._replacements.check()

    def _after_regrouping(self) -> None:
        core = self._core
        self._display = Display(self.param_groups, self._parameters, core)
        self._replacements = Replacements(self._model, self._parameters, core.params)
        self._ascent = Ascent(self.param_groups, self._parameters)
        self._after_change()

    def _after_change(self) -> None:
        """Shows each group's rate under "lr", and hooks the model while there is something to learn about its data."""
        repeats = repeats_of(self._core)
        self._display.show(self.param_groups, self._core)
        if self._model is None or repeats is None or not repeats.watching[0] or self.finished:
            self._inputs = None
        elif self._inputs is None:
            self._inputs = Inputs(self._model)

    def _leave_model(self, off: bool = True) -> None:
        """Takes all our hooks off it, or puts them back."""
        self._off_model, guard = off, self._guard
        for owner in (self._inputs, self._passes, guard.buffers, guard.debugger, self._core.statistics.activations):
            if owner is not None:
                owner.pause() if off else owner.resume()

    def _warn_once(self, message: str, depth: int = 9) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=depth)

    @hooked_when_needed
    def step(self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None) -> Any:
        """Takes this micro-batch's gradients. The loss is optional: it is recorded, and a policy may read it."""
        self._outside_averaged("step")
        result = None
        if closure is not None:
            with torch.enable_grad():
                result = closure()
        with Uninterrupted():
            self._step(result if loss is None else loss)
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's, less its entry for the profiler, which takes a small model longer than the clearing does."""
        if set_to_none:
            for parameter in flattened(self.param_groups):
                parameter.grad = None
        else:
            super().zero_grad(set_to_none)

    @never_compiled
    def _step(self, loss: Any) -> None:
        self._before_step(loss)
        core, gradients = self._core, self._ascent(self._weights.gradients())
        norms, value, overflow = self._measure(gradients, loss)
        valid = core.step(gradients, self._shared_loss(value), _ONLY, norms)[0]
        self._weights.write()
        self._evaluation.after_step()
        if valid:
            self._guard.accept()
        skip = None if valid else self._skip(gradients, value, overflow)
        if core.clock.first_window_over:
            self._finish() if self.finished else self._decide()
        self._after_change()
        if skip is not None:
            self._guard.announce(skip)

    def _before_step(self, loss: Any) -> None:
        """Catches up with whatever the loop has done since the last one."""
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise ValueError(f"The loss must be a scalar, not a tensor of shape {tuple(loss.shape)}.")
        if not self._joined:
            self._join()
        if self._off_model:
            self._leave_model(False)
        self._follow_state()
        self._check_loop()
        self._replacements.at_step()
        if self._core.clock.first_window_over and not self.finished:
            # `validate` was interrupted. Since then, this step's forward pass has moved the buffers.
            with self._evaluation.with_buffers_of_last_step():
                self._decide()

    def _measure(self, gradients: list[Tensor | None], loss: Any) -> tuple[np.ndarray, float | None, bool]:
        """The gradient's norm, which is NaN for an invalid step; the loss; and whether float16 overflowed."""
        group, scaled = self._group, "found_inf" in vars(self)
        scaling = self._scaler.unscale(self, gradients) if scaled else []
        agreed = reconcile(self._core, gradients, group, scaled) if group is not None and group.wrappers else None
        norms, value, found = self._read(gradients, loss, scaling)
        invalid, overflow = self._scaler.judge(*found) if scaled else (False, False)
        if invalid or _are_absent(gradients):
            return _INVALID, value, overflow
        return norms if agreed is None else agreed, value, overflow

    def _skip(self, gradients: list[Tensor | None], loss: float | None, overflow: bool) -> Skip | None:
        core, ranks = self._core, self._group.ranks if self._group else None
        if _are_absent(gradients):
            # The loop has left a batch out. That uses up the step, and is no fault.
            core.invalid.excuse(skipped=False)
            return None
        return self._guard.reject(core.invalid, self.steps, core.params, gradients, loss, overflow, ranks)

    def _finish(self) -> None:
        self._leave_model()
        self._evaluation.finish()

    def _read(self, gradients: list[Tensor | None], loss: Any, more: list[Tensor]) -> tuple[Any, float | None, Any]:
        """The gradient's norm, the loss and `more`. With what else is wanted they are the step's one read."""
        repeats, on_device = repeats_of(self._core), isinstance(loss, Tensor) and not (loss := _local(loss)).is_cpu
        also = ([loss] if on_device else []) + ([self._inputs.take()] if self._inputs is not None else [])
        sampled = self._evaluation.before_step()
        norms, found = self._core.norms(gradients, sampled + more + also)
        self._evaluation.see(found[: len(sampled)])
        found = found[len(sampled) :]
        if self._inputs is not None and repeats is not None:
            repeats.see(_ONLY, found[-1:], self._group.ranks if self._group else None)
        if isinstance(loss, Tensor):
            loss = (found[len(more)] if on_device else loss).item()
        return norms, None if loss is None else float(loss), found[: len(more)]

    def _check_loop(self) -> None:
        if written := self._display.overwritten(self.param_groups):
            if set(written) - {"lr", "betas", "momentum"}:
                self._warn_once(f"LHOpt ignores what was written to {' and '.join(written)} after a group was added.")
            else:
                self._warn_once("LHOpt sets its own learning rate, and ignores the one that a scheduler wrote.")
        if self.finished:
            budget = f"total_steps={self.total_steps}"
            if cost := self._core.settings.update_cost:
                budget += f", of which each update used update_cost={cost:g}"
            self._warn_once(f"The loop has outlasted {budget}. LHOpt goes on at a small rate.")
        if (passes := self._passes.at_step()) > 1 and self.total_steps is not None:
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
        self._check_groups()
        core, group = self._core, self._group
        with nullcontext() if self._inputs is None else self._inputs.ignoring():
            validation = self._evaluation.before_decision()
        if group is not None:
            core.trends.pool_loss(group.ranks)
        observation = core.observe()[0]
        moves = np.zeros(core.hyper.count_actions())
        if self.policy is not None and not core.unsampled[0]:
            moves = np.asarray(self.policy.act(observation), dtype=float)
            if group is not None:
                # A policy may draw random numbers, and machines may round differently.
                moves = group.ranks.first(moves)
        self.history.append(history.decide(core, observation, moves) | validation)
        if _GOING_BADLY not in self._warned and (found := trouble(self.history, self.policy, self._ascending)):
            self._warned.add(_GOING_BADLY)
            self._warn_once(f"{_GOING_BADLY}: {found}.", 8)

    @property
    def _ascending(self) -> bool:
        return any(group.get("maximize") for group in self.param_groups)

    @contextmanager
    @_unwrapped
    def averaged(self) -> Iterator[None]:
        """Inside, the model holds the averaged weights, to evaluate or save. Afterwards it is exactly as it was.

        A run that has cooled down needs no average, and keeps its weights.
        """
        if self._evaluation.begin_average() and self._started:
            self._warn_once("The average of the weights begins only now. Pass average=True to keep one all along.", 4)
        was_off = self._off_model
        self._leave_model()
        try:
            self._follow_state()
            with self._evaluation.averaged():
                yield
        finally:
            self._leave_model(was_off or self.finished)

    def _outside_averaged(self, name: str) -> None:
        if self._evaluation.inside:
            raise RuntimeError(f"{name} cannot be called inside averaged(), where the model holds other weights.")

    @_unwrapped
    def report(self, validation_loss: Tensor | float) -> None:
        """Takes the validation loss of the weights that the model holds. All ranks must call, and act on their mean.

        At the end of the budget the model gets its best weights back, if the loss has risen since.
        """
        if not self._joined:
            self._join()
            self._joined = False
        self._follow_state()
        with Uninterrupted():
            self._evaluation.report(as_number(validation_loss))

    def expect_end(self, model: nn.Module) -> None:
        """For a caller that scores this `model` and then saves it. Reports change no weights until `end`."""
        self._evaluation.expect_end(unwrap(model))

    def end(self, best: bool = True) -> None:
        """For a caller that knows when training is over: takes our hooks off, and leaves the `best` weights."""
        self._leave_model()
        if best and self._started:
            self._evaluation.end()

    @property
    def total_steps(self) -> int | None:
        """The budget. Set it at any time: the run then cools down to end there, or warms up again if it had cooled."""
        return self._core.clock.budget

    @total_steps.setter
    @_unwrapped
    def total_steps(self, steps: int | None) -> None:
        steps, position = as_budget(steps), self._core.clock.position[0]
        if steps != self.total_steps:
            if steps is not None and steps < position:
                raise ValueError(f"total_steps counts from the start, so it cannot be {steps} after {position:.0f}.")
            self._follow_state()
            if self.finished:
                self._evaluation.begin_stage()
            self._core.clock.change_budget(steps)
            self._core.refresh()
            self._use(self._core)
            self._finish() if self.finished else self._leave_model(self._evaluation.inside)
            self._after_change()

    def start_epoch(self) -> None:
        """Starts the count of invalid steps in a row again."""
        self._core.invalid.start_epoch(_ONLY)

    def expect_accumulation(self) -> None:
        """For a caller whose budget allows for the loop's own accumulation, which then needs no warning."""
        self._passes.remove()

    def exempt_from_decay(self, parameters: Iterable[Tensor]) -> None:
        """Before the first step of a run with a `weight_decay`, for a caller that cannot split its groups."""
        params = dict(zip(self._parameters, self._core.params, strict=True))
        for parameter in parameters:
            params[parameter].decays, params[parameter].weight_decay = False, 0.0

    @property
    def steps(self) -> int:
        """Calls of `step` so far."""
        return int(self._core.clock.state.steps[0])

    @property
    def finished(self) -> bool:
        """Whether the budget is spent. With `update_cost` that is before `total_steps` calls of `step`."""
        return self._core.clock.first_finished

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
        return history.hyperparameters(self._core)

    def explain(self) -> str:
        """A short text: the rates in force, what was moved most and why, skipped steps, and any sign of trouble."""
        frozen = [index for index, parameter in enumerate(self._parameters) if not parameter.requires_grad]
        validation = self._evaluation.losses
        return explain(self._core, self.history, self.skips, validation, self.policy, self._ascending, frozen)

    def plot(self) -> "Figure":
        """The loss, each tensor's rate in force and the other hyperparameters so far, as a matplotlib figure."""
        from lhopt_env.plots import draw

        windows = history.windows(self._core, self.history)
        return draw({"LHOpt": windows}, [action.name for action in self.settings.run_actions])

    @_unwrapped
    def state_dict(self) -> dict[str, Any]:
        self._follow_sharding()
        self._follow_state()
        if self._core.accumulator.unreduced is not None:
            self._warn_once(
                "The gradients accumulated under no_sync are this rank's alone. Save each rank's state, or take the "
                "step before a checkpoint outside no_sync.",
                depth=4,
            )
        # As the first hook, so that the user's hooks see all of the state.
        with self.register_state_dict_post_hook(LHOpt._complete, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def _complete(self, state_dict: dict[str, Any]) -> None:
        evaluation, tensors = self._evaluation.save()
        saved_run.pack(
            state_dict,
            self._core,
            self._parameters,
            self.param_groups,
            tensors,
            0 if self._started else ROOM * self._evaluation.count_tensors(),
            first_total_steps=self.planned_steps,
            evaluation=evaluation,
            unreduced=self._unreduced or self._core.accumulator.unreduced is not None,
            started=self._started,
            history=self.history,
            skips=self.skips,
            scaler=dataclasses.asdict(self._scaler),
            agent=self.policy.state_dict() if self.policy else None,
        )

    @_unwrapped
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All or nothing: a state that is refused leaves the optimiser as it was."""
        self._outside_averaged("load_state_dict")
        self._follow_sharding()
        loaded: dict[str, Any] = {}

        def prepare(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
            try:
                loaded.update(self._resumed(state_dict))
            except (KeyError, IndexError, TypeError) as error:
                raise ValueError(f"The saved state is damaged or incomplete: {error!r}.") from None
            # torch would cast the tensors to their parameter's dtype, and share their memory.
            groups = state_dict["param_groups"]
            return {"state": {}, "param_groups": [{k: g[k] for k in g if not k.startswith("lhopt")} for g in groups]}

        def commit(_: Any) -> None:
            self._guard.skips, tensors = loaded.pop("skips"), loaded.pop("tensors")
            vars(self).update(loaded, _joined=False)
            self._use(self._core)
            self._core.refresh()
            self._evaluation.after_loading(tensors)
            self._after_regrouping()
            self._leave_model(self.finished)

        # After the user's pre-hooks, and before their post-hooks.
        with self.register_load_state_dict_pre_hook(prepare), self.register_load_state_dict_post_hook(commit, True):
            super().load_state_dict(state_dict)

    def _resumed(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """The attributes that this state gives the optimiser. Nothing is changed yet."""
        run, policy = saved_run.unpack(state_dict), self.policy and self.policy.fork()
        core, parameters = saved_run.resumed_core(
            state_dict, run, self._core, self._parameters, self.param_groups, self._model
        )
        if policy and run["agent"]:
            policy.load_state_dict(run["agent"])
        evaluation = self._evaluation.resumed(run["evaluation"], run["tensors"], core, parameters)
        budget = saved_run.budget_to_resume(run, self.planned_steps, self.total_steps, core.clock)
        if budget != core.clock.budget:
            if core.clock.budget is not None:
                evaluation.begin_stage()
            core.clock.change_budget(budget)
        return {
            "_core": core,
            "_parameters": parameters,
            "_evaluation": evaluation,
            "_unreduced": run["unreduced"],
            "settings": core.given_settings,
            "policy": policy,
            "_started": run["started"],
            "history": run["history"],
            "_scaler": UsersScaler(**run["scaler"]),
            "tensors": run["tensors"],
            "skips": [Skip(step, tuple(modules), *rest) for step, modules, *rest in run["skips"]],
        }

    def __getstate__(self) -> dict[str, Any]:
        # torch keeps only its own three attributes. Its hooks, and a scheduler's wrapper of `step`, stay behind.
        return {key: value for key, value in vars(self).items() if not key.startswith("_optimizer_") and key != "step"}


def _are_absent(gradients: list[Tensor | None]) -> bool:
    return all(gradient is None for gradient in gradients)


def _local(loss: Any) -> Tensor:
    return loss.full_tensor() if is_sharded(loss) else loss
