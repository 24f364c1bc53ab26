"""The gradients of many members of one architecture, from single tensor operations."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lhopt_env.backends.c.compiler import PLAIN, Compiler
from lhopt_env.backends.c.kernel import Refused
from lhopt_env.backends.capture import CannotStack, Pass, capture, check_pure, tensors_of
from lhopt_env.backends.memory import keep_heap
from lhopt_env.backends.replay import replayed
from lhopt_env.devices import upload
from lhopt_env.observers.inputs import Inputs
from lhopt_env.optim.params import model_params
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.optim.updater import Gradients
from lhopt_env.policy.actions import parse_action
from lhopt_env.tasks.feeds import Unstacked, make_feed, signature
from lhopt_env.tasks.job import build_model, compute_loss, mean_over_validation
from lhopt_env.tasks.randomness import Purpose, Randomness, stream
from lhopt_env.tasks.task import Task

# Batches of further shapes run member by member, since a capture costs as much as hundreds of steps.
MOST_SHAPES = 8
MOST_ARCHITECTURES = 128


class Graphs:
    """Captured graphs, kept from episode to episode for the architectures that were used last."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Any, dict[Any, Callable[..., list[Tensor]] | None]] = OrderedDict()

    def of(self, task: Task, *variant: Any) -> dict[Any, Callable[..., list[Tensor]] | None]:
        # Equal builders make equal architectures; the families rely on this.
        key = (*(f if isinstance(f, Hashable) else id(f) for f in (task.model, task.loss)), task.autocast, *variant)
        self._kept[key] = graphs = self._kept.pop(key, {})
        if len(self._kept) > MOST_ARCHITECTURES:
            self._kept.popitem(last=False)
        return graphs


class _SteeredDropout(nn.Module):
    """Dropout whose rate is a tensor, so that each member can have its own."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = nn.Buffer(torch.tensor(rate))

    def forward(self, x: Tensor) -> Tensor:
        return x * (torch.rand_like(x) >= self.rate) / (1 - self.rate) if self.training else x


def _own_batch(batch: Any, member: int) -> Any:
    if isinstance(batch, Unstacked):
        return batch[member]
    return pytree.tree_map_only(Tensor, lambda leaf: leaf[member], batch)


class Stacked:
    """Each weight is `[members, weights]`. With `shared`, all members have the first seed's weights and batches."""

    def __init__(
        self,
        task: Task,
        seeds: Sequence[int],
        device: torch.device,
        shared: bool,
        graphs: Graphs,
        optim: OptimSettings,
        compile: bool,
    ) -> None:
        self.members = len(seeds)
        self.compiler = Compiler.for_stack(self.members, device) if compile else PLAIN
        self._replays: dict[Any, Callable[..., list[Tensor]]] | None = {} if compile and device.type == "cuda" else None
        self._task, self._device, self.shared, self._seed = task, device, shared, seeds[0]
        self._dropout = any(parse_action(name).prefix.name == "dropout" for name in optim.actions)
        # Small tensors cost more in calls than in arithmetic, so all vectors are one unless a scope parts them.
        self._join_vectors = not optim.module_scopes
        keep_heap()
        self.randomness = Randomness(seeds[0], Purpose.MODEL, device)
        with self.randomness:
            self.model = build_model(task, device)
        params = [param for param in model_params(self.model) if param.size]
        if len({parameter.dtype for parameter in self.model.parameters()} - {torch.float32}) > 0:
            raise CannotStack("its parameters are not all float32")
        self._pass = self._pass_for(seeds[0])
        self._weights, self._others = (
            [torch.stack([t] * self.members).contiguous() for t in part] for part in self._pass.tensors()
        )
        self.params = [
            dataclasses.replace(block[0], weight=weight, shape=block[0].shape if len(block) == 1 else weight.shape[1:])
            for block, weight in zip(self._pass.blocks, self._weights, strict=True)
        ]
        self._frozen = [param for param in params if not param.trainable]
        for param in self._frozen:
            self.params.append(dataclasses.replace(param, weight=self._others[self._pass.other_index(param.names[0])]))
        self._after: Sequence[Tensor] = ()
        streams = 1 if shared else self.members
        self._feed = make_feed(task.train, streams, device)
        self._faults: dict[int, np.random.Generator] = {}
        shapes = tuple(tensor.shape for tensor in (*self._weights, *self._others))
        self._graphs = graphs.of(task, shapes, shared, device, self.compiler)
        if not self._graphs:
            self._prove_stackable()
        for member in range(streams):
            self.start(member, seeds[member])

    def _build(self, seed: int) -> nn.Module:
        with Randomness(seed, Purpose.MODEL, self._device):
            model = build_model(self._task, self._device)
        for path, module in list(model.named_modules()) if self._dropout else ():
            if type(module) is nn.Dropout:
                model.set_submodule(path, _SteeredDropout(module.p).to(self._device))
            elif isinstance(module, nn.modules.dropout._DropoutNd):
                raise CannotStack(f"the rate of its {type(module).__name__} is steered")
        return model

    def _pass_for(self, seed: int) -> Pass:
        return Pass(self._task, self._build(seed), self._device, self._join_vectors)

    def _prove_stackable(self) -> None:
        """Captures the graphs now, while the population can still choose to run one by one."""
        self._feed.start(0, self._seed)
        batch = self._feed.draw()
        with Randomness(self._seed, Purpose.MODEL, self._device):
            check_pure(self._task, self._pass_for(self._seed), self._pass_for(self._seed + 1), batch)
            if not self.shared:
                batch = pytree.tree_map_only(Tensor, lambda leaf: torch.stack([leaf] * self.members), batch)
            self._graph(self._pass.train_step, batch, not self.shared)

    def start(self, member: int, seed: int) -> None:
        """Gives a member the weights and the batches of a new episode."""
        weights, others = self._pass.tensors(None if self.shared or seed == self._seed else self._build(seed))
        for stack, own in zip((*self._weights, *self._others), (*weights, *others), strict=True):
            stack[member] = own
        if not (self.shared and self._faults):
            self._feed.start(member, seed)
            self._faults[member] = stream(seed, Purpose.FAULTS)

    def set_dropout(self, paths: Sequence[str], rates: np.ndarray) -> None:
        for path, column in zip(paths, rates.T, strict=True):
            self._others[self._pass.other_index(f"{path}.rate")].copy_(torch.from_numpy(column))

    @property
    def new_epoch(self) -> np.ndarray:
        return self._feed.new_epoch

    def _graph(self, function: Callable[..., list[Tensor]], batch: Any, stacked: bool) -> Callable[..., Any] | None:
        key = (function.__name__, signature(batch))
        if key not in self._graphs and len(self._graphs) < MOST_SHAPES:
            # Stays if the capture fails, so that it is not tried again.
            self._graphs[key] = None
            tools = self.compiler.tools
            # Else the episode that happens to capture would draw other random numbers than its seed's next one.
            with Randomness(self._seed, Purpose.MODEL, self._device):
                self._graphs[key] = capture(function, self._weights, self._others, batch, stacked, self.shared, tools)
        return self._graphs.get(key)

    def _call(self, function: Callable[..., list[Tensor]], batch: Any, stacked: bool) -> list[Tensor]:
        """Each output of `function`, as `[members, ...]`."""
        try:
            graph = None if isinstance(batch, Unstacked) else self._graph(function, batch, stacked)
        except CannotStack:
            # The first batch could be stacked, and this one cannot.
            graph = None
        if graph is not None:
            # Validation's few, large batches are not bound by launching kernels.
            if self._replays is not None and function == self._pass.train_step:
                if graph not in self._replays:
                    self._replays[graph] = replayed(graph, [*self._weights, *self._others], tensors_of(batch))
                graph = self._replays[graph]
            # One by one, the task's own code takes a batch that a kernel refuses, or says what is wrong with it.
            with suppress(Refused):
                return graph(*self._weights, *self._others, *tensors_of(batch))
        results = {}
        for member in range(self.members):
            own = _own_batch(batch, member) if stacked else batch
            if own is not None:
                parts = ([tensor[member].detach() for tensor in part] for part in (self._weights, self._others))
                results[member] = [output.detach() for output in function(*parts, own)]
        filler = next(iter(results.values()))
        rows = [results.get(member, filler) for member in range(self.members)]
        return [torch.stack(outputs) for outputs in zip(*rows, strict=True)]

    def gradients(self, active: np.ndarray) -> tuple[Gradients, np.ndarray]:
        self._batch = batch = self._feed.draw() if self.shared else self._feed.draw_all(active)
        losses, *outputs = self._call(self._pass.train_step, batch, not self.shared)
        gradients, self._after = outputs[: len(self._weights)], outputs[len(self._weights) :]
        if self._task.fault_rate:
            drawing = [True] if self.shared else active
            faulty = [bool(on) and self._faults[row].random() < self._task.fault_rate for row, on in enumerate(drawing)]
            if any(faulty):
                gradients[0].masked_fill_(upload(np.array(faulty), self._device)[:, None], math.nan)
        return [*gradients, *(None for _ in self._frozen)], losses.cpu().double().numpy()

    def examples(self, inputs: Inputs, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Those of `rows` that shared the last batch, with its fingerprints. A graph calls no hook of `self.model`."""
        forward = partial(compute_loss, self._task, self.model, device=self._device)
        if not self.shared:
            for member in np.flatnonzero(rows).tolist():
                yield np.arange(self.members) == member, inputs.peek(partial(forward, _own_batch(self._batch, member)))
        elif rows.any():
            yield rows, inputs.peek(partial(forward, self._batch))

    def commit(self, valid: np.ndarray) -> None:
        """Keeps what the pass did to the buffers of the valid members."""
        rows = None if valid.all() or not self._others else upload(valid, self._device)
        for kept, after in zip(self._others, self._after, strict=True):
            kept.copy_(after if rows is None else torch.where(rows.view(-1, *[1] * (kept.ndim - 1)), after, kept))

    def validate(self) -> np.ndarray:
        def losses(batch: Any) -> np.ndarray:
            return self._call(self._pass.evaluate, batch, stacked=False)[0].double().cpu().numpy()

        return mean_over_validation(self._task, self._seed, self._device, losses)
