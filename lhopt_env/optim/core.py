"""The inner optimiser. The environment, the population and `LHOpt` are all this one class."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env.devices import read, without_autocast
from lhopt_env.observers.ranks import Ranks
from lhopt_env.observers.shards import Shards
from lhopt_env.observers.state import State
from lhopt_env.observers.trends import Trends
from lhopt_env.optim.average import Average
from lhopt_env.optim.clipping import Clipper
from lhopt_env.optim.control.clock import Clock
from lhopt_env.optim.control.hyperparameters import Hyperparameters
from lhopt_env.optim.gradients import Accumulator, gradient_norms, sharded_norms, zero_rows
from lhopt_env.optim.heuristics.base import Evidence, Heuristic
from lhopt_env.optim.invalid.counts import InvalidSteps
from lhopt_env.optim.layout import drop_misfits
from lhopt_env.optim.native.library import usual_norm
from lhopt_env.optim.params import (
    USUAL_RMS,
    Gradients,
    Param,
    squared_norms,
    telling_sizes,
    trainable_matrices,
    trainable_size,
    typical,
)
from lhopt_env.optim.rules.base import PLAIN, Kernels
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.optim.statistics import Statistics
from lhopt_env.optim.torch_updater import TorchUpdater
from lhopt_env.optim.updater import Updater

# Quicker than `any`, which a small model's step asks a dozen times.
_some: Callable[[np.ndarray], Any] = np.count_nonzero


class InnerOptimizer:
    """Optimises `members` runs at once. Each has its own hyperparameters, clock, accumulation and skipping.

    Arguments named `rows` or `active` are `[members]` booleans. The cycle is `start`, then `step` until the clock's
    window is over, `observe`, `decide`, and so on until the clock has finished.
    """

    def __init__(
        self,
        params: Sequence[Param],
        members: int,
        budget: int | None,
        settings: OptimSettings,
        model: nn.Module | None = None,
        heuristics: Sequence[Heuristic] = (),
        kernels: Kernels = PLAIN,
    ) -> None:
        self.params, self.members, self.heuristics = params, members, {each.name: each for each in heuristics}
        shards = [param.shard for param in params]
        self._shards = Shards(shards, Ranks(None, params[0].weight.device)) if any(shards) else None
        self.given_settings = settings
        self.updater: Updater
        if isinstance(settings.rule, str):
            self.updater = Updater(params, members, settings, kernels)
        else:
            self.updater = outside = TorchUpdater(params, settings)
            settings = outside.settings
        self.settings = settings
        self.clock = Clock(members, budget, settings)
        self.invalid = InvalidSteps(members, 0 if settings.debug else settings.max_consecutive_invalid)
        self.accumulator, self.clipper = Accumulator(params, members), Clipper(members, settings, self._shards)
        self.hyper = Hyperparameters(params, self.clock, settings, model, heuristics)
        self.average = Average(params, members, kept=self.clock.open_ended)
        self.statistics, self.trends = Statistics(params, members, settings, model, self._shards), Trends(members)
        self._ones = np.ones(members)

    def step(
        self, gradients: Gradients, losses: np.ndarray | None, active: np.ndarray, norms: np.ndarray | None = None
    ) -> np.ndarray:
        """Takes one micro-batch's gradients, one per parameter, which it may overwrite. Returns where they were valid.

        A caller that has their `norms` already, or knows better than this rank, gives them. NaN makes a step invalid.
        """
        with torch.set_grad_enabled(False), without_autocast(self.params[0].weight.device):
            self.clock.count_step(active)
            gradients, norms, valid = self._check(gradients, active, norms)
            self.trends.add_step(valid, norms, losses)
            moving = self._with_direction(valid, norms)
            if self._steps_to_sample:
                self._steps_to_sample -= 1
            else:
                # The statistics set a gradient against the state from before it.
                self._sample(gradients, norms, active, moving)
            if self._accumulating:
                self._accumulate(gradients, norms, active, valid)
            elif _some(moving):
                self._update(gradients, self._ones, norms, moving)
        return valid

    def _plan(self) -> None:
        """Settles what stays the same until the next decision."""
        self.updater.plan(self.hyper)
        self._accumulating = bool(self.accumulator.state.pending.any() or (self.hyper.accumulation > 1).any())
        self._steps_to_sample = 0
        self._record_activations()

    def _with_direction(self, rows: np.ndarray, norms: np.ndarray) -> np.ndarray:
        """A rule that never learns the scale would go on at full speed after a gradient of zero, so that is none."""
        return rows & (norms > 0) if self.clipper.rescales else rows

    def _update(self, gradients: Gradients, scale: np.ndarray, norms: np.ndarray, due: np.ndarray) -> None:
        clock, limits = self.clock, self.hyper.values["grad-norm-clip"]
        if self.average.kept:
            self.average.before_update(due)
        gradients, factors = self.clipper.clip(gradients, scale, norms, due, limits)
        self.updater.update(gradients, factors, due, clock.schedule(), self.clipper, clock.state.steps)
        clock.count_update(due)

    def norms(self, gradients: Gradients, also: Sequence[Tensor] = ()) -> tuple[np.ndarray, list[np.ndarray]]:
        """`gradient_norms`, over all ranks where the parameters are sharded."""
        if self._shards is not None:
            return sharded_norms(gradients, self._shards, also)
        if self.updater.is_small and (norm := usual_norm(gradients)) is not None:
            return np.array([norm]), read(also)
        return gradient_norms(gradients, self.members, self.updater.kernels, also)

    def _check(
        self, gradients: Gradients, active: np.ndarray, norms: np.ndarray | None
    ) -> tuple[Gradients, np.ndarray, np.ndarray]:
        """The gradients and their norms, both zero for an invalid member; and who is valid."""
        norms = self.norms(gradients)[0] if norms is None else norms
        valid = self.invalid.check(norms, active)
        if (count := _some(valid)) < self.members:
            norms = np.where(valid, norms, 0)
            if count:
                zero_rows(gradients, ~valid)
        return self.updater.admit(gradients) if count else gradients, norms, valid

    def _sample(self, gradients: Gradients, norms: np.ndarray, active: np.ndarray, valid: np.ndarray) -> None:
        """A sample takes two steps: the first one's gradient is kept, and the second is measured against it."""
        statistics, paired, to_keep = self.statistics, self.statistics.state.paired, self.clock.steps_to_sample(1)
        if _some(sampled := valid & (paired > 0) & (self.clock.steps_to_sample() == 0)):
            statistics.sample(self.updater, self.clipper, gradients, sampled, norms)
        paired[active] = 0
        if _some(kept := valid & (to_keep == 0)):
            statistics.keep(self.updater.buckets, gradients, kept, norms)
        self._steps_to_sample = 0 if _some(paired) else max(0, int(min(to_keep.tolist())) - 1)
        self._record_activations()

    def _record_activations(self) -> None:
        if self.statistics.activations is not None:
            self.statistics.record_activations(bool((self.clock.steps_to_sample(1) == 0).any()))

    def _accumulate(self, gradients: Gradients, norms: np.ndarray, active: np.ndarray, valid: np.ndarray) -> None:
        """Adds the gradients up, and updates the members that have enough. A short last sum is still applied."""
        accumulator, pending, scale = self.accumulator, self.accumulator.state.pending, self._ones
        full, last = valid & (pending + 1 >= self.hyper.accumulation), active & self.clock.is_last()
        due = full | (last & (pending + valid > 0))
        summing = _some(pending) or _some(valid & ~due)
        if summing and _some(valid):
            accumulator.add(gradients, valid)
        if summing and _some(due):
            sums, scale = accumulator.sums()
            gradients = self.updater.admit(sums)
            norms = scale * self.norms(gradients)[0]
        if _some(moving := self._with_direction(due, norms)):
            self._update(gradients, scale, norms, moving)
        if summing and _some(due):
            accumulator.clear(due)

    def reads_next_gradient(self) -> bool:
        """Whether the next step of a single member needs its gradient for more than adding it to the accumulator."""
        direct = (self.accumulator.state.pending == 0) & ((self.hyper.accumulation <= 1) | self.clock.is_last(1))
        return bool(((self.clock.steps_to_sample(1) <= 1) | direct)[0])

    def observe(self) -> np.ndarray:
        """`[members, entries]`."""
        clock = self.clock
        run = self.trends.readings() | {
            **clock.readings(),
            "log-parameters": math.log(trainable_size(self.params)) * self._ones,
            "log-matrices": math.log(max(1, trainable_matrices(self.params))) * self._ones,
            "log-update-cost": math.log1p(self.settings.update_cost) * self._ones,
            "clipped-share": self.clipper.clipped_share,
            "skipped-share": self.invalid.state.in_window / np.maximum(clock.state.window_steps, 1),
        }
        for heuristic in self.heuristics.values():
            run |= heuristic.readings(clock)
        self.hyper.rows.admit(self.updater.state.count)
        with torch.no_grad(), without_autocast(self.params[0].weight.device):
            if not self.updater.has_buckets():
                # A run that was loaded, copied or offloaded may decide before its next update.
                self.updater.admit([None] * len(self.params))
            return self.statistics.observe(self.hyper, self.updater, clock.window_schedule, run)

    @property
    def unsampled(self) -> np.ndarray:
        """Where excused steps have so far left no sample to decide on. Moves are dropped there."""
        return (self.invalid.state.excused > 0) & ~self.statistics.sampler.sampled.any(1)

    def decide(self, moves: np.ndarray, rows: np.ndarray) -> None:
        """Applies `[members, actions]` log-factors to `rows`, and opens their next window."""
        moves = moves * (rows & ~self.unsampled)[:, None]
        for heuristic in self.heuristics.values():
            heuristic.decide(Evidence(rows, self.statistics.sampler.state.sums, self.clock))
        moving = self.statistics.moving(self.hyper, self.updater) & rows[:, None]
        self.hyper.measure(self.statistics.sampler.state.sums, moving)
        with torch.no_grad():
            self.statistics.paths.next_window(self.updater.buckets, rows)
        self.hyper.rows.next_window(rows, self.updater.state.count)
        for part in (self.clock, self.statistics, self.trends, self.clipper, self.invalid):
            part.next_window(rows)
        self.hyper.move(moves, moving)
        self._plan()

    def report_validation(self, losses: np.ndarray, rows: np.ndarray) -> None:
        """Shows the trackers `[members]` validation losses. Call it before `observe`."""
        self.trends.add_validation(losses, rows)

    @property
    def states(self) -> dict[str, State]:
        """All state but the parameters' tensors, by the key that it is saved under."""
        statistics = self.statistics
        parts: dict[str, Any] = {
            "clock": self.clock,
            "invalid": self.invalid,
            "accumulator": self.accumulator,
            "clipper": self.clipper,
            "outliers": self.clipper.outliers,
            "updater": self.updater,
            "hyperparameters": self.hyper,
            "rows": self.hyper.rows,
            "paths": statistics.paths,
            "average": self.average,
            "pairs": statistics,
            "sampler": statistics.sampler,
            "summaries": statistics.summaries,
            "trends": self.trends,
        }
        return {name: part.state for name, part in (parts | self.heuristics).items()}

    def refresh(self) -> None:
        """Works out what follows from `states`, after they were set from outside, and sets what lives in the model."""
        self.clock.refresh()
        self.hyper.refresh()
        self._plan()

    def start(self, rows: np.ndarray) -> None:
        """Begins a run from the present weights."""
        for state in self.states.values():
            state.clear(rows)
        self.clock.refresh()
        for param in self.params:
            for tensor in param.state.values():
                tensor.zero_() if rows.all() else zero_rows([tensor], rows)
        self._start_parameters(rows[:, None] & np.ones(len(self.params), dtype=bool))

    def continue_from(self, earlier: "InnerOptimizer") -> None:
        """Takes over a run whose parameters are the first of ours, and starts the others."""
        for name, state in self.states.items():
            state.continue_from(earlier.states[name])
        self.hyper.dropouts.restart_from(earlier.hyper.dropouts.starts)
        self.average.kept, self.average.statistics = earlier.average.kept, earlier.average.statistics
        self.updater.continue_from(earlier.updater)
        # Blocks and sketches follow the model's size.
        changed = [drop_misfits(param, rule) for param, rule in zip(self.params, self.updater.rules, strict=True)]
        self.statistics.paths.state.marked[:, changed] = 0
        self.statistics.state.paired *= not any(changed)
        self.clock.refresh()
        self._start_parameters((self._ones > 0)[:, None] & (np.arange(len(self.params)) >= len(earlier.params)))

    def _start_parameters(self, where: np.ndarray) -> None:
        with torch.no_grad(), without_autocast(self.params[0].weight.device):
            ww = squared_norms(self.params, self.members)
            rms = np.sqrt(ww / [max(1, param.size) for param in self.params])
            self.statistics.sampler.start(ww, where)
            self.hyper.start(where, rms, typical(rms, telling_sizes(self.params, rms), USUAL_RMS))
        self.refresh()

    def copy_member(self, source: int, target: int) -> None:
        """Gives a member of a stack the optimiser's state of another. The weights are their owner's to copy."""
        for state in self.states.values():
            state.copy_member(source, target)
        for tensors in (self.average.statistics, *(param.state for param in self.params)):
            for tensor in tensors.values():
                tensor[target] = tensor[source]
        self.refresh()
