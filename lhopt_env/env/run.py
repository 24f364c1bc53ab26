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
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.ledger import Ledger, some
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.tasks.task import Task

# The share of the budget for which the loss must stay past the divergence limit. A shorter spell may still mend.
PATIENCE = 0.15
# Agents often step their environment under no_grad or inference_mode. This undoes both.
with_gradients = torch.inference_mode(False)
UNDIAGNOSED = "A gradient was not finite. A stack does not record where: set stack=False, or debug=True."


class Run:
    """Trains `learners` window by window. A member that has `ended` is frozen until it is restarted."""

    def __init__(self, task: Task, learners: Single | Stacked, optim: OptimSettings, settings: EnvSettings) -> None:
        self.task, self.learners, self._settings = task, learners, settings
        self.members = members = learners.members
        self.optimizer = InnerOptimizer(learners.params, members, task.steps, optim, learners.model, learners.compiler)
        self._inputs = Inputs(learners.model) if self.optimizer.repeats else None
        self._reward = REWARDS[settings.reward] if isinstance(settings.reward, str) else settings.reward
        # `first` and `loss` are what the reward reads. `origin` is the first training loss, and NaN until there is one.
        self._book = Ledger(members, first=(), loss=(), origin=(), over=(), paid=())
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
        book = self._book
        book.clear(rows)
        book.first[rows] = book.loss[rows] = book.origin[rows] = math.nan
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
        book, optimizer, living = self._book, self.optimizer, ~self.ended
        optimizer.decide(moves, living)
        if isinstance(self.learners, Stacked):
            self.learners.set_dropout(
                list(optimizer.dropouts.modules), optimizer.dropouts.rates(optimizer.hyper.book.log)
            )
        self._train(living & ~self.diverged)
        finished = living & optimizer.finished
        if self._reward is not terminal or finished.any() or self.task.validation is None:
            self.diverged |= finished & ~self._judge(living)
        self.diverged |= finished & (book.over > 0)
        self.ended |= finished | self.diverged
        floor, progress = -math.log(self._settings.divergence_factor), optimizer.progress
        first, loss = np.nan_to_num(book.first), np.nan_to_num(book.loss)
        columns = (first, loss, book.paid, np.full(self.members, floor), progress, self.ended, self.diverged)
        outcomes = zip(living, zip(*(column.tolist() for column in columns), strict=True), strict=True)
        rewards = np.array([float(self._reward(Outcome(*outcome))) if alive else 0.0 for alive, outcome in outcomes])
        if not np.isfinite(rewards).all():
            raise ValueError(f"The reward function returned {rewards[~np.isfinite(rewards)][0]}. It must be finite.")
        book.paid += rewards
        return rewards

    def _train(self, rows: np.ndarray) -> None:
        book, optimizer = self._book, self.optimizer
        began, unmeasured = optimizer.progress, bool(np.isnan(book.origin).any())
        with self.learners.randomness:
            while some(active := self._going(rows)):
                self._step(active, unmeasured)
        loss, _ = optimizer.trends.loss()
        book.over[rows] = ((book.over + optimizer.progress - began) * (loss > self._limit()))[rows]
        self.diverged |= rows & (optimizer.out_of_patience | (book.over >= PATIENCE))

    def _going(self, rows: np.ndarray) -> np.ndarray:
        return rows & ~(self.optimizer.window_over | self.optimizer.out_of_patience)

    def _step(self, active: np.ndarray, unmeasured: bool) -> None:
        book, optimizer, learners = self._book, self.optimizer, self.learners
        gradients, losses = learners.gradients(active)
        if self._inputs is not None and optimizer.repeats is not None:
            for sharing, examples in learners.examples(self._inputs, active & optimizer.repeats.watching):
                optimizer.repeats.see(active & sharing, examples.cpu().numpy())
        if some(learners.new_epoch):
            optimizer.start_epoch(active & learners.new_epoch)
        valid = optimizer.step(gradients, losses, active)
        if isinstance(learners, Single):
            learners.commit(valid, gradients, losses, optimizer)
        else:
            learners.commit(valid)
        if unmeasured:
            book.origin = np.where(np.isnan(book.origin) & valid & np.isfinite(losses), losses, book.origin)

    def _limit(self) -> np.ndarray:
        """The loss past which a run counts as diverging. A first batch can be an easy one, hence both measures."""
        first = np.fmax(self._book.origin, self._book.first)
        return first + (self._settings.divergence_factor - 1) * np.where(first == 0, np.inf, np.abs(first))

    def _judge(self, rows: np.ndarray) -> np.ndarray:
        """Takes the loss that the reward reads. Returns where there is one; elsewhere the last one stands."""
        book = self._book
        if self.task.validation is None:
            loss, present = self.optimizer.trends.loss()
        else:
            loss = self.learners.validate()
            present = np.isfinite(loss)
        book.loss = np.where(rows & present, loss, book.loss)
        book.first = np.where(np.isnan(book.first), book.loss, book.first)
        return present

    def current_loss(self) -> np.ndarray:
        """`[members]`: the loss that the reward reads, for an episode that is cut short."""
        self._judge(~self.ended)
        return np.nan_to_num(self._book.loss)

    def infos(self) -> list[dict[str, Any]]:
        counts = self.optimizer.book
        columns = {
            "loss": self.optimizer.trends.loss()[0],
            "steps": counts.steps.astype(int),
            "updates": counts.updates.astype(int),
            "skipped_steps": counts.skipped.astype(int),
            "diverged": self.diverged,
        }
        infos, settings = _by_member(columns), _by_member(self.optimizer.hyperparameters())
        for info, hyperparameters in zip(infos, settings, strict=True):
            info["hyperparameters"] = hyperparameters
            if isinstance(self.learners, Single):
                info["diagnosis"] = self.learners.diagnosis
            else:
                info["diagnosis"] = UNDIAGNOSED if info["skipped_steps"] else ""
        if self.ended.any():
            final = np.where(self.diverged, np.nan_to_num(self._limit(), nan=1e30, posinf=1e30), self._book.loss)
            for member in np.flatnonzero(self.ended):
                infos[member]["validation_loss"] = float(final[member])
        return infos


def _by_member(columns: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
