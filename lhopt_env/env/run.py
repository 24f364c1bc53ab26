"""One episode of one member, or of a stack of them."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import torch

from lhopt_env.attach import history
from lhopt_env.attach.explanation import explain
from lhopt_env.attach.losses import Losses
from lhopt_env.backends.base import Backend
from lhopt_env.env.rewards import REWARDS, Outcome, score_so_far, terminal
from lhopt_env.env.scores import Reference
from lhopt_env.env.settings import EnvSettings
from lhopt_env.observers.state import State, entry
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.heuristics.choice import heuristics_for, repeats_of
from lhopt_env.policy.agent import Agent
from lhopt_env.tasks.copying import Memo, copy_only
from lhopt_env.tasks.mini import MINI_TASKS
from lhopt_env.tasks.task import Task

# A run whose loss stays past this multiple of its first has diverged. The lowest return is minus its log.
DIVERGENCE_FACTOR = 100.0
# The share of the budget for which the loss must stay past the divergence limit. A shorter spell may still mend.
PATIENCE = 0.15
# Agents often step their environment under no_grad or inference_mode. This undoes both.
with_gradients = torch.inference_mode(False)


class EpisodeState(State):
    first: np.ndarray = entry()
    loss: np.ndarray = entry()
    """This and `first` are what the reward reads."""
    first_training_loss: np.ndarray = entry()
    """Like the two above, NaN until there is one."""
    past_limit: np.ndarray = entry()
    """The share of the budget for which the training loss has now been past the divergence limit."""
    paid: np.ndarray = entry()


def count_tensors(backend: Backend) -> int:
    return sum(param.trainable and param.size > 0 for param in backend.params)


class Run:
    """Trains a back end's members window by window. A member that has `ended` is frozen until it is restarted."""

    def __init__(self, task: Task, backend: Backend, settings: EnvSettings, reference: Reference | None) -> None:
        self.task, self._backend, self.members, self._reference = task, backend, backend.members, reference
        self._settings = settings = settings.for_tensors(count_tensors(backend))
        params, members = backend.params, backend.members
        heuristics = heuristics_for(params, members, settings)
        self.optimizer = InnerOptimizer(
            params, members, task.steps, settings, backend.model, heuristics, backend.kernels
        )
        self._reward = REWARDS[settings.reward] if isinstance(settings.reward, str) else settings.reward
        self._shows_validation = "validation" in settings.needs and task.validation is not None
        self._state = EpisodeState(members)
        self.history: list[history.Entry] | None = None
        """Set it to a list, and a single member keeps its decisions there, as `LHOpt` does."""
        self._curves: list[list[dict[str, Any]]] = []
        """What each member's frame shows. Empty until `keep_curves`."""
        self.diverged, self.ended = np.zeros((2, members), dtype=bool)
        self._begin(np.ones(members, dtype=bool))

    def __deepcopy__(self, memo: Memo) -> Self:
        # The user's reward, rule and trackers are the same objects in every branch.
        settings = self._settings
        own = (settings, settings.reward, settings.rule, *settings.observers, *settings.tensor_observers)
        memo |= {id(each): each for each in own}
        # The back end goes first, so that the optimiser's copy finds the copies of the model and its weights.
        return copy_only(self, memo, "_backend", "optimizer", "_state", "_curves", "diverged", "ended")

    @with_gradients
    def restart(self, seeds: Mapping[int, int]) -> None:
        """Begins new episodes for some members of a stack, while the others wait."""
        for member, seed in seeds.items():
            self._backend.restart(member, seed)
        self._begin(rows := np.isin(np.arange(self.members), list(seeds)))
        self._extend_curves(rows, anew=True)

    @with_gradients
    def observe(self) -> np.ndarray:
        """`[members, entries]`. After a snapshot is restored, this stacks the optimiser's state anew."""
        return self.optimizer.observe()

    def copy_member(self, source: int, target: int) -> None:
        for part in (self._backend, self.optimizer, self._state):
            part.copy_member(source, target)
        self.diverged[target], self.ended[target] = self.diverged[source], self.ended[source]
        if self._curves:
            self._curves[target] = list(self._curves[source])

    @with_gradients
    def stop(self, rows: np.ndarray) -> None:
        """Cuts episodes short, at the loss that they have reached."""
        self._judge(rows)
        self.ended |= rows

    def _begin(self, rows: np.ndarray) -> None:
        state = self._state
        state.clear(rows)
        state.first[rows] = state.loss[rows] = state.first_training_loss[rows] = math.nan
        self.diverged[rows] = self.ended[rows] = False
        self.optimizer.start(rows)
        if self.task.validation is not None:
            self._judge(rows)
        self._train(rows)
        if self.task.validation is None or self._shows_validation:
            self._judge(rows, show=self._shows_validation)

    @with_gradients
    def advance(self, moves: np.ndarray) -> np.ndarray:
        """Applies `[members, actions]` log-factors and trains for a window. Returns the rewards."""
        state, optimizer, living = self._state, self.optimizer, ~self.ended
        if not living.any():
            return np.zeros(self.members)
        if self.history is None:
            optimizer.decide(moves, living)
        else:
            validation = {} if self.task.validation is None else {"validation": state.loss.item()}
            self.history.append(history.decide(optimizer, optimizer.observe()[0], moves[0]) | validation)
        self._backend.open_window(optimizer)
        self._train(living & ~self.diverged)
        finished = living & optimizer.clock.finished
        if self._reward is not terminal or finished.any() or self.task.validation is None or self._shows_validation:
            self.diverged |= finished & ~self._judge(living, show=self._shows_validation)
        self.diverged |= finished & (state.past_limit > 0)
        self.ended |= finished | self.diverged
        pairs = zip(living, self._outcomes(), strict=True)
        rewards = np.array([float(self._reward(outcome)) if alive else 0.0 for alive, outcome in pairs])
        if not np.isfinite(rewards).all():
            raise ValueError(f"The reward function returned {rewards[~np.isfinite(rewards)][0]}. It must be finite.")
        state.paid += rewards
        self._extend_curves(living)
        return rewards

    def _outcomes(self) -> list[Outcome]:
        state, floor = self._state, -math.log(DIVERGENCE_FACTOR)
        columns = (state.first, state.loss, state.paid, self.optimizer.clock.progress, self.ended, self.diverged)
        rows, reference = zip(*map(np.ndarray.tolist, columns), strict=True), self._reference or Reference()
        return [
            Outcome(_or_zero(first), _or_zero(loss), paid, floor, progress, ended, diverged, *reference)
            for first, loss, paid, progress, ended, diverged in rows
        ]

    def _train(self, rows: np.ndarray) -> None:
        state, clock, invalid = self._state, self.optimizer.clock, self.optimizer.invalid
        began, unmeasured = clock.progress, bool(np.isnan(state.first_training_loss).any())
        with self._backend.randomness:
            while np.count_nonzero(active := rows & ~(clock.window_over | invalid.out_of_patience)):
                valid, losses = self._step(active)
                if unmeasured:
                    first = np.isnan(state.first_training_loss) & valid & np.isfinite(losses)
                    np.copyto(state.first_training_loss, losses, where=first)
        past = self.optimizer.trends.loss.mean > self._limit()
        state.past_limit[rows] = ((state.past_limit + clock.progress - began) * past)[rows]
        self.diverged |= rows & (invalid.out_of_patience | (state.past_limit >= PATIENCE))

    def _step(self, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        optimizer, backend = self.optimizer, self._backend
        gradients, losses = backend.gradients(active)
        if (repeats := repeats_of(optimizer)) is not None and np.count_nonzero(watching := active & repeats.watching):
            repeats.see(watching, backend.examples(watching))
        if np.count_nonzero(backend.new_epoch):
            optimizer.invalid.start_epoch(active & backend.new_epoch)
        valid = optimizer.step(gradients, losses, active)
        backend.commit(valid, optimizer)
        if optimizer.average.kept:
            optimizer.average.add_statistics(backend.statistics())
        return valid, losses

    def _limit(self) -> np.ndarray:
        """The loss past which a run counts as diverging. A first batch can be an easy one, hence both measures."""
        first = np.fmax(self._state.first_training_loss, self._state.first)
        return first + (DIVERGENCE_FACTOR - 1) * np.where(first == 0, np.inf, np.abs(first))

    def _judge(self, rows: np.ndarray, show: bool = False) -> np.ndarray:
        """Takes the loss that the reward reads. Returns where there is one; elsewhere the last one stands."""
        state = self._state
        if self.task.validation is None:
            loss, present = self.optimizer.trends.loss.mean, self.optimizer.trends.loss.seen
        else:
            average = self.optimizer.average
            with self._backend.averaged(average) if average.kept else nullcontext():
                loss = self._backend.validate()
            present = np.isfinite(loss)
        if show:
            self.optimizer.report_validation(loss, rows)
        state.loss = np.where(rows & present, loss, state.loss)
        state.first = np.where(np.isnan(state.first), state.loss, state.first)
        return present

    def keep_curves(self) -> None:
        """From now on. Reading the rates at each decision takes time, so only a run that is rendered does."""
        if not self._curves:
            self._curves = [[] for _ in range(self.members)]
            self._extend_curves(np.ones(self.members, dtype=bool))

    def _extend_curves(self, rows: np.ndarray, anew: bool = False) -> None:
        if self._curves:
            infos, factors = self.infos(), history.schedule_now(self.optimizer).tolist()
            for member in np.flatnonzero(rows).tolist():
                point = infos[member] | {"rates": history.rates(self.optimizer, member, factors[member])}
                self._curves[member] = [point] if anew else [*self._curves[member], point]

    def frames(self, action_names: list[str]) -> list[np.ndarray]:
        """Each member's loss and hyperparameters so far, as `[height, width, 3]` bytes."""
        from lhopt_env.plots import frame

        self.keep_curves()
        return [frame(curve, action_names) for curve in self._curves]

    def explain(self, agent: Agent | None) -> str:
        core, entries, validation = self.optimizer, self.history or [], Losses()
        now = {"step": int(core.clock.state.steps[0]), "validation": self._state.loss.item()}
        for each in [*entries, now] if self.task.validation is not None else ():
            validation.add(each["validation"], each["step"], core.average.kept)
        frozen = [index for index, param in enumerate(core.params) if not param.trainable]
        return explain(core, entries, self._backend.skips, validation, agent, frozen=frozen)

    def infos(self) -> list[dict[str, Any]]:
        counts = self.optimizer.clock.state
        columns = {
            "loss": self.optimizer.trends.loss.mean,
            "steps": counts.steps.astype(int),
            "updates": counts.updates.astype(int),
            "skipped_steps": self.optimizer.invalid.state.skipped.astype(int),
            "diverged": self.diverged,
        }
        infos, settings = _by_member(columns), _by_member(self.optimizer.hyper.report())
        for info, hyperparameters in zip(infos, settings, strict=True):
            info["hyperparameters"] = hyperparameters
            info["diagnosis"] = self._backend.diagnosis if info["skipped_steps"] else ""
            if self.task.name in MINI_TASKS:
                info["task"] = self.task.name
        if self.ended.any():
            limit = np.nan_to_num(self._limit(), nan=1e30, posinf=1e30)
            final = np.where(self.diverged, limit, np.nan_to_num(self._state.loss))
            outcomes = self._outcomes()
            for member in np.flatnonzero(self.ended):
                infos[member]["validation_loss"] = float(final[member])
                if self._reference is not None:
                    infos[member]["score"] = score_so_far(outcomes[member])
        return infos


def _or_zero(loss: float) -> float:
    return 0.0 if math.isnan(loss) else loss


def _by_member(columns: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
