"""The inner optimiser. The environment, the population and `LHOpt` are all this one class."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.backends.c.compiler import PLAIN, Compiler
from lhopt_env.observers.activations import Activations
from lhopt_env.optim.clock import RATE_PAST_BUDGET, Clock, trapezoid
from lhopt_env.optim.dropout import Dropouts
from lhopt_env.optim.hyperparameters import Hyperparameters
from lhopt_env.optim.inspection import inspect
from lhopt_env.optim.ledger import Ledger, every, resident, some
from lhopt_env.optim.lift import lift_moves
from lhopt_env.optim.params import Param
from lhopt_env.optim.repeats import Repeats
from lhopt_env.optim.resident import possibly
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.optim.trends import Trends
from lhopt_env.optim.updater import Gradients, Updater, zero_rows
from lhopt_env.optim.watcher import Watcher
from lhopt_env.policy.settings import as_tracker


class InnerOptimizer:
    """Optimises `members` runs at once. Each has its own hyperparameters, clock, accumulation and skipping.

    Arguments named `rows` or `active` are `[members]` booleans. The cycle is `start`, then `step` until `window_over`,
    `observe`, `decide`, and so on until `finished`.
    """

    def __init__(
        self,
        params: Sequence[Param],
        members: int,
        budget: int,
        settings: OptimSettings,
        model: nn.Module | None = None,
        compiler: Compiler = PLAIN,
    ) -> None:
        self.params, self.members, self.settings = params, members, settings
        self.clock = Clock(budget, settings.decisions, settings.update_cost)
        self.hyper = Hyperparameters(params, members, budget, settings)
        self.dropouts = Dropouts(model, self.hyper.actions)
        self.updater = Updater(params, members, settings, self.hyper, compiler)
        self.watcher = Watcher(params, members, settings, self.updater)
        self.trends = Trends(members)
        counts_passes = any(as_tracker(observer).needs == "inputs" for observer in settings.observers)
        self.repeats = Repeats(members) if counts_passes else None
        """Whoever makes the forward pass shows it each step's examples."""
        self.book = Ledger(members, steps=(), updates=(), skipped=(), in_a_row=(), pardoned=(), window=(), structure=())
        self.patience = 0 if settings.debug else settings.max_consecutive_invalid
        self._ones = np.ones(members)
        self._activations = None
        if "activations" in self.watcher.kinds:
            if model is None:
                raise ValueError("The tracker 'activations' needs the model itself, not only its parameters.")
            owners = {param.names[0].rpartition(".")[0] for param in params if param.names}
            self._activations = Activations({path: model.get_submodule(path) for path in owners})
        self._read_clock()

    @property
    def _books(self) -> dict[str, Ledger]:
        names = ("trends", "hyper", "updater", "watcher", "repeats")
        return {"core": self.book} | {name: part.book for name in names if (part := getattr(self, name))}

    def start(self, rows: np.ndarray) -> None:
        """Begins a run from the present weights."""
        for book in self._books.values():
            book.clear(rows)
        for param in self.params:
            for buffer in param.state.values():
                buffer[... if rows.all() else torch.from_numpy(rows)] = 0
        found = inspect(self.params, self.members, self.clock.budget)
        self.book.structure[rows] = found.structure[rows]
        self.watcher.book.first_ww[rows] = found.ww[rows]
        self.hyper.start(rows, found)
        self._read_clock()

    def adopt(self, added: int) -> None:
        """Gives starting values to the last `added` params, which joined a run under way."""
        found = inspect(self.params, self.members, self.clock.budget)
        self.watcher.book.first_ww[:, -added:] = found.ww[:, -added:]
        self.hyper.start(self._ones > 0, found, slice(-added, None))

    def _read_clock(self) -> None:
        window = self.book.window.astype(int)
        self._window_end, self._spacing = self.clock.ends[window], self.clock.spacing[window]
        self._opened = self.book.steps - self.trends.steps
        self._arm()

    def _arm(self) -> None:
        if self._activations is not None:
            self._activations.recording = bool(((self.trends.steps + 1) % self._spacing == 0).any())

    @property
    def position(self) -> np.ndarray:
        """How much of the budget is used up."""
        cost = self.settings.update_cost
        return self.book.steps + cost * self.book.updates if cost else self.book.steps.copy()

    @property
    def progress(self) -> np.ndarray:
        return np.minimum(self.position / self.clock.budget, 1)

    @property
    def window_over(self) -> np.ndarray:
        return self.position >= self._window_end

    @property
    def finished(self) -> np.ndarray:
        return self.position >= self.clock.budget

    @property
    def out_of_patience(self) -> np.ndarray:
        return self.book.in_a_row > self.patience

    def start_epoch(self, rows: np.ndarray) -> None:
        np.copyto(self.book.in_a_row, 0, where=rows)

    def pardon(self, rows: np.ndarray) -> None:
        """The invalid step just taken was no fault of the run, as when a float16 loss scale is still too high."""
        self.book.in_a_row -= rows
        self.book.pardoned += rows
        self.trends.pardon(rows)

    @property
    def blind(self) -> np.ndarray:
        """Where pardoned steps have so far left no sample to decide on. Moves are dropped there."""
        return (self.book.pardoned > 0) & ~self.watcher.book.sums.any((1, 2))

    def reads_next_gradient(self) -> bool:
        """Whether the next step of a single member needs its gradient for more than adding it to the accumulator."""
        watched = (self.trends.steps + 1) % self._spacing
        last = self.position + 1 + self.settings.update_cost >= self.clock.budget
        direct = (self.updater.book.pending == 0) & ((self.hyper.accumulation <= 1) | last)
        return bool(((watched == 0) | (watched == self._spacing - 1) | direct)[0])

    def schedule(self, position: np.ndarray) -> np.ndarray:
        """The base shape's factor on the rate."""
        settings = self.settings
        if settings.shape == "constant":
            return self._ones
        return trapezoid(position, self.clock.budget, settings.warmup, settings.decay)

    @torch.no_grad()
    def step(
        self, gradients: Gradients, losses: np.ndarray | None, active: np.ndarray, norms: np.ndarray | None = None
    ) -> np.ndarray:
        """Takes one micro-batch's gradients, one per param, which it may overwrite. Returns where they were valid.

        A caller that knows better than this rank's gradients gives their `norms`: NaN makes the step invalid.
        """
        book, updater, watcher = self.book, self.updater, self.watcher
        past_budget = self.finished
        norms = updater.norms(gradients) if norms is None else norms
        valid = active & np.isfinite(norms)
        book.steps += possibly(active)
        if every(valid):
            book.in_a_row[:] = 0
        else:
            invalid = active & ~valid
            book.skipped += invalid
            book.in_a_row = (book.in_a_row + invalid) * ~valid
            norms = np.where(valid, norms, 0)
            if some(valid):
                zero_rows(gradients, ~valid)
        self.trends.add_step(active, valid, norms, losses)

        phase = (book.steps - self._opened) % self._spacing
        outputs: dict[str, Tensor] = self._activations.take() if self._activations is not None else {}
        sampled = valid & (phase == 0) & (watcher.book.paired > 0)
        if some(sampled):
            watcher.sample(gradients, sampled, norms, outputs)
        np.copyto(watcher.book.paired, 0, where=active)
        kept = valid & (phase == self._spacing - 1)
        if some(kept):
            watcher.keep(gradients, kept, norms)
        self._arm()

        position = self.position
        # A short last accumulation is still applied.
        last = (position + self.settings.update_cost >= self.clock.budget) & ~past_budget
        pending = updater.book.pending + valid
        due = (valid & (pending >= self.hyper.accumulation)) | (active & last & (pending > 0))
        direct = not (some(updater.book.pending) or some(valid & ~due & (self.hyper.accumulation > 1)))
        if not direct and some(valid):
            updater.accumulate(gradients, valid)
        if some(due):
            schedule = self.schedule(position)
            if self.settings.shape != "constant" and some(past_budget):
                schedule = np.where(past_budget, RATE_PAST_BUDGET, schedule)
            if direct:
                clipped = updater.apply(gradients, norms, due, schedule, book.steps, self._ones)
            else:
                clipped = updater.apply_accumulated(due, schedule, book.steps)
            book.updates += due
            self.trends.add_update(due, clipped)
        return valid

    def sure_steps(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """For each step from here, those of `rows` whose window cannot be over. An invalid step only delays its end."""
        steps, updates, size = self.book.steps.copy(), self.book.updates.copy(), self.hyper.accumulation
        pending = np.minimum(self.updater.book.pending, size - 1)

        def open_after(taken: int) -> np.ndarray:
            position = steps + taken + self.settings.update_cost * (updates + (pending + taken) // size)
            return rows & (position < self._window_end)

        return takewhile(some, map(open_after, count()))

    @contextmanager
    def on_device(self, *more: tuple[Ledger, str]) -> Iterator[None]:
        """Inside, the books that depend on gradients are on the weights' device, and `step` reads nothing from it.

        `active` may be there too. The host counts a step wherever one is possible, and is corrected on leaving.
        """
        changing = (
            (self.book, ("updates", "skipped", "in_a_row")),
            (self.trends.book, ("window",)),
            (self.updater.book, ("pending", "log_norm", "norm_weight", "count", "correction", "correction_two")),
            (self.watcher.book, ("paired", "previous_norm", "sums")),
        )
        entries = [(book, name) for book, names in changing for name in names]
        with resident([*entries, *more], self.params[0].weight.device):
            yield
        self.book.steps = self._opened + self.trends.steps

    def observe(self) -> np.ndarray:
        """`[members, entries]`."""
        weights = max(1, sum(param.size for param in self.params if param.trainable))
        constants = {
            "log-steps": math.log(self.clock.budget),
            "log-parameters": math.log(weights),
            "log-update-cost": math.log1p(self.settings.update_cost),
        }
        run = {name: value * self._ones for name, value in constants.items()} | self.trends.trackers()
        run |= {"progress": self.progress, "log-structure": np.log(self.book.structure)}
        if self.repeats is not None:
            run |= self.repeats.trackers(self.book.steps, self.progress, weights)
        return self.watcher.observe(self.hyper, run)

    def decide(self, moves: np.ndarray, rows: np.ndarray) -> None:
        """Applies `[members, actions]` log-factors to `rows`, and opens their next window."""
        book = self.book
        book.window = np.minimum(book.window + rows, self.clock.decisions)
        if self.settings.damp_dominant:
            self.hyper.damp(self.watcher.sensitivity(), rows)
        if some(pretrained := rows & self.hyper.book.ceilings.any(1)):
            self._lift(pretrained)
        self.hyper.move(moves * (rows & ~self.blind)[:, None], self.clock.share[book.window.astype(int)])
        self.watcher.next_window(rows)
        self.trends.next_window(rows)
        if self.members == 1:
            self.dropouts.apply(self.hyper.book.log)
        self._read_clock()

    def _lift(self, rows: np.ndarray) -> None:
        repeated = np.zeros_like(rows) if self.repeats is None else self.repeats.book.rate > 0
        moves = lift_moves(self.watcher.alignment(), repeated, self.schedule(self.position), self.trends.steps)
        self.hyper.lift(moves * rows, self.watcher.sampled)

    def hyperparameters(self) -> dict[str, np.ndarray]:
        """`[members]` for each action name."""
        return self.hyper.report(self.dropouts.report(self.hyper.book.log))

    def save(self) -> dict[str, Any]:
        """All but the params' tensors, as plain lists."""
        return {name: book.save() for name, book in self._books.items()} | {"dropout": self.dropouts.starts.tolist()}

    def load(self, saved: dict[str, Any]) -> None:
        for name, book in self._books.items():
            book.load(saved.get(name, {}))
        self.dropouts.starts = np.array(saved["dropout"])
        self.dropouts.apply(self.hyper.book.log)
        self.hyper.refresh()
        self._read_clock()
