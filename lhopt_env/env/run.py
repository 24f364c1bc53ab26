"""One episode of one member, or of a stack of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lhopt_env.backends.single import Single
from lhopt_env.backends.stacked import Stacked
from lhopt_env.env.rewards import REWARDS, Outcome, terminal
from lhopt_env.env.settings import EnvSettings
from lhopt_env.observers.inputs import Inputs
from lhopt_env.observers.state import State, entry
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.heuristics.choice import heuristics_for, repeats_of
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.tasks.task import Task

# The share of the budget for which the loss must stay past the divergence limit. A shorter spell may still mend.
PATIENCE = 0.15
# Agents often step their environment under no_grad or inference_mode. This undoes both.
with_gradients = torch.inference_mode(False)
UNDIAGNOSED = "A gradient was not finite. A stack does not record where: set stack=False, or debug=True."


class EpisodeState(State):
    first: np.ndarray = entry()
    loss: np.ndarray = entry()
    """This and `first` are what the reward reads."""
    origin: np.ndarray = entry()
    """The first training loss, and NaN until there is one."""
    over: np.ndarray = entry()
    paid: np.ndarray = entry()


class Run:
    """Trains `learners` window by window. A member that has `ended` is frozen until it is restarted."""

    def __init__(self, task: Task, learners: Single | Stacked, optim: OptimSettings, settings: EnvSettings) -> None:
        self.task, self.learners, self._settings = task, learners, settings
        self.members = members = learners.members
        heuristics = heuristics_for(learners.params, members, task.steps, optim)
        self.optimizer = InnerOptimizer(
            learners.params, members, task.steps, optim, learners.model, heuristics, learners.compiler
        )
        self._inputs = Inputs(learners.model) if repeats_of(self.optimizer) else None
        self._reward = REWARDS[settings.reward] if isinstance(settings.reward, str) else settings.reward
        self._state = EpisodeState(members)
        self.diverged, self.ended = np.zeros((2, members), dtype=bool)
        self._begin(np.ones(members, dtype=bool))

    @with_gradients
    def restart(self, rows: np.ndarray, seeds: Sequence[int]) -> None:
        """Begins new episodes for some members of a stack, while the others wait."""
        assert isinstance(self.learners, Stacked)
        for member, seed in zip(np.flatnonzero(rows).tolist(), seeds, strict=True):
            self.learners.start(member, seed)
        self._begin(rows)

    def _begin(self, rows: np.ndarray) -> None:
        state = self._state
        state.clear(rows)
        state.first[rows] = state.loss[rows] = state.origin[rows] = math.nan
        self.diverged[rows] = self.ended[rows] = False
        self.optimizer.start(rows)
        if self.task.validation is not None:
            self._judge(rows)
        self._train(rows)
        if self.task.validation is None:
            self._judge(rows)

    @with_gradients
    def advance(self, moves: np.ndarray) -> np.ndarray:
        """Applies `[members, actions]` log-factors and trains for a window. Returns the rewards."""
        state, optimizer, living = self._state, self.optimizer, ~self.ended
        optimizer.decide(moves, living)
        if isinstance(self.learners, Stacked):
            self.learners.set_dropout(
                list(optimizer.hyper.dropouts.modules),
                optimizer.hyper.dropouts.rates(optimizer.hyper.state.log_multipliers),
            )
        self._train(living & ~self.diverged)
        finished = living & optimizer.clock.finished
        if self._reward is not terminal or finished.any() or self.task.validation is None:
            self.diverged |= finished & ~self._judge(living)
        self.diverged |= finished & (state.over > 0)
        self.ended |= finished | self.diverged
        floor, progress = -math.log(self._settings.divergence_factor), optimizer.clock.progress
        first, loss = np.nan_to_num(state.first), np.nan_to_num(state.loss)
        columns = (first, loss, state.paid, np.full(self.members, floor), progress, self.ended, self.diverged)
        outcomes = zip(living, zip(*(column.tolist() for column in columns), strict=True), strict=True)
        rewards = np.array([float(self._reward(Outcome(*outcome))) if alive else 0.0 for alive, outcome in outcomes])
        if not np.isfinite(rewards).all():
            raise ValueError(f"The reward function returned {rewards[~np.isfinite(rewards)][0]}. It must be finite.")
        state.paid += rewards
        return rewards

    def _train(self, rows: np.ndarray) -> None:
        state, optimizer = self._state, self.optimizer
        began, unmeasured = optimizer.clock.progress, bool(np.isnan(state.origin).any())
        with self.learners.randomness:
            while np.count_nonzero(active := self._going(rows)):
                self._step(active, unmeasured)
        loss = optimizer.trends.loss.mean
        state.over[rows] = ((state.over + optimizer.clock.progress - began) * (loss > self._limit()))[rows]
        self.diverged |= rows & (optimizer.invalid.out_of_patience | (state.over >= PATIENCE))

    def _going(self, rows: np.ndarray) -> np.ndarray:
        return rows & ~(self.optimizer.clock.window_over | self.optimizer.invalid.out_of_patience)

    def _step(self, active: np.ndarray, unmeasured: bool) -> None:
        state, optimizer, learners = self._state, self.optimizer, self.learners
        gradients, losses = learners.gradients(active)
        if self._inputs is not None and (repeats := repeats_of(optimizer)) is not None:
            for sharing, examples in learners.examples(self._inputs, active & repeats.watching):
                repeats.see(active & sharing, examples.cpu().numpy())
        if np.count_nonzero(learners.new_epoch):
            optimizer.invalid.start_epoch(active & learners.new_epoch)
        valid = optimizer.step(gradients, losses, active)
        if isinstance(learners, Single):
            learners.commit(valid, gradients, losses, optimizer)
        else:
            learners.commit(valid)
        if unmeasured:
            state.origin = np.where(np.isnan(state.origin) & valid & np.isfinite(losses), losses, state.origin)

    def _limit(self) -> np.ndarray:
        """The loss past which a run counts as diverging. A first batch can be an easy one, hence both measures."""
        first = np.fmax(self._state.origin, self._state.first)
        return first + (self._settings.divergence_factor - 1) * np.where(first == 0, np.inf, np.abs(first))

    def _judge(self, rows: np.ndarray) -> np.ndarray:
        """Takes the loss that the reward reads. Returns where there is one; elsewhere the last one stands."""
        state = self._state
        if self.task.validation is None:
            loss, present = self.optimizer.trends.loss.mean, self.optimizer.trends.loss.seen
        else:
            loss = self.learners.validate()
            present = np.isfinite(loss)
        state.loss = np.where(rows & present, loss, state.loss)
        state.first = np.where(np.isnan(state.first), state.loss, state.first)
        return present

    def current_loss(self) -> np.ndarray:
        """`[members]`: the loss that the reward reads, for an episode that is cut short."""
        self._judge(~self.ended)
        return np.nan_to_num(self._state.loss)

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
            if isinstance(self.learners, Single):
                info["diagnosis"] = self.learners.diagnosis
            else:
                info["diagnosis"] = UNDIAGNOSED if info["skipped_steps"] else ""
        if self.ended.any():
            final = np.where(self.diverged, np.nan_to_num(self._limit(), nan=1e30, posinf=1e30), self._state.loss)
            for member in np.flatnonzero(self.ended):
                infos[member]["validation_loss"] = float(final[member])
        return infos


def _by_member(columns: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
