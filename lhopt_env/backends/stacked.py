"""The gradients of many members of one architecture, from single tensor operations."""

import copy
import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from lhopt_env.backends.base import Backend, CannotStack
from lhopt_env.backends.c.kernel import Refused
from lhopt_env.backends.checks import check_example, check_members, run_plainly
from lhopt_env.backends.description import describe, difference
from lhopt_env.backends.graphs import Graph, GraphCache, Graphs
from lhopt_env.backends.memory import keep_heap
from lhopt_env.backends.tracing import Pass, tensors_of, trace
from lhopt_env.backends.validation import StackValidation
from lhopt_env.backends.vmap import vectorise
from lhopt_env.devices import upload
from lhopt_env.observers.inputs import Inputs, fingerprints
from lhopt_env.optim.average import STATISTICS, Average, restoring
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.params import Gradients, model_params
from lhopt_env.optim.rules.base import PLAIN
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.tasks.copying import Memo, copy_only
from lhopt_env.tasks.feeds import Unstacked, make_feed, signature
from lhopt_env.tasks.job import around_loss, build_model, compute_loss, poisoned
from lhopt_env.tasks.randomness import Purpose, Randomness, stream
from lhopt_env.tasks.task import Task

# Batches of further shapes run member by member, since a trace costs as much as hundreds of steps.
MOST_SHAPES = 8
PROBED_BATCHES = 4


class _SteeredDropout(nn.Module):
    """Dropout whose rate is a buffer, so that each member can have its own."""

    rate: Tensor

    @property
    def p(self) -> float:
        raise CannotStack("it reads the rate of a dropout that is steered")

    def forward(self, x: Tensor) -> Tensor:
        return x * (torch.rand_like(x) >= self.rate) / (1 - self.rate) if self.training else x


def _own_batch(batch: Any, member: int) -> Any:
    if isinstance(batch, Unstacked):
        return batch[member]
    return pytree.tree_map_only(Tensor, lambda leaf: leaf[member], batch)


class Stacked(Backend):
    """Runs one member's traced pass under `vmap`. Subclasses run it in other ways, by overriding `_stack`.

    Each weight is `[members, weights]`. With `shared`, all members have the first seed's weights and batches.
    The constructor raises `CannotStack` unless the stack computes what the members would compute on their own.
    """

    kernels = PLAIN

    def __init__(
        self,
        task: Task,
        seeds: Sequence[int],
        device: torch.device,
        shared: bool,
        cache: GraphCache,
        settings: OptimSettings,
    ) -> None:
        if not settings.stackable:
            raise CannotStack("a rule or an action of your own needs a model for each member")
        if "activations" in settings.needs:
            raise CannotStack("its activations are tracked")
        if task.autocast == torch.float16:
            raise CannotStack("in float16 each member has a loss scale of its own")
        self.members, self.shared, self._task, self._device = len(seeds), shared, task, device
        self._seeds = [seeds[0]] * self.members if shared else list(seeds)
        self._steers_dropout = "dropout" in settings.moved
        with (randomness := Randomness(seeds[0], Purpose.MODEL, device)):
            self.model = build_model(task, device)
        self.randomness = around_loss(task, lambda: randomness)
        self._building = Randomness(seeds[0], Purpose.MODEL, device)
        self._inputs = Inputs(self.model) if "inputs" in settings.needs else None
        # It is never run, so its description changes only with what lies outside it.
        self._template = self._build(seeds[0])
        self._description = describe(task.loss), describe(self._template)
        if {parameter.dtype for parameter in self.model.parameters()} != {torch.float32}:
            raise CannotStack("its parameters are not all float32")
        # Small tensors cost more in calls than in arithmetic, so all vectors are one unless a scope parts them.
        join_vectors = not (settings.module_scopes or settings.per_tensor or settings.relative_to == "tensor")
        self._pass = Pass(task, self._build(seeds[0]), device, join_vectors)
        variant = (task.autocast, task.validation is None, join_vectors, shared, self.members, type(self))
        self._graphs = cache.get((self._description, *variant))
        if self._graphs.refusal:
            raise CannotStack(self._graphs.refusal)
        self._feed = make_feed(task.train, 1 if shared else self.members, device)
        self._validation = StackValidation(task, self._seeds, device)
        batches = self._probe_batches()

        keep_heap()
        others = () if shared else map(self._build_alike, seeds[1:])
        with self._building:
            rows = [*map(self._pass.tensors, chain([self._template], others))] * (self.members if shared else 1)
        self._weights, self._buffers = (
            [*map(torch.stack, zip(*part, strict=True))] for part in zip(*rows, strict=True)
        )
        if ("train_step", signature(self._as_drawn(batches[0])), not shared) not in self._graphs.by_batch:
            self._prove(batches)
        self.params = [
            dataclasses.replace(block[0], weight=weight, shape=block[0].shape if len(block) == 1 else weight.shape[1:])
            for block, weight in zip(self._pass.blocks, self._weights, strict=True)
        ]
        frozen = [param for param in model_params(self.model) if param.size and not param.trainable]
        self.params += [dataclasses.replace(param, weight=self._buffer(param.names[0])) for param in frozen]
        self._buffers_after: Sequence[Tensor] = ()
        self._faults: dict[int, np.random.Generator] = {}
        self._faulty = [False] * self.members
        for member in range(1 if shared else self.members):
            self._start_batches(member)

    def __deepcopy__(self, memo: Memo) -> Self:
        memo |= {id(each): each for each in (self.kernels, *self.model.modules())}
        return copy_only(self, memo, "randomness", "params", "_weights", "_buffers", "_seeds", "_feed", "_faults")

    def _buffer(self, name: str) -> Tensor:
        return self._buffers[self._pass.buffer_names.index(name)]

    def _build(self, seed: int) -> nn.Module:
        with self._building:
            self._building.reseed(seed)
            model = build_model(self._task, self._device)
        for module in model.modules() if self._steers_dropout else ():
            if type(module) is nn.Dropout:
                module.register_buffer("rate", torch.tensor(module.p, dtype=torch.float32, device=self._device))
                # In place, so that it keeps its hooks and every path that leads to it.
                module.__class__ = _SteeredDropout  # type: ignore[assignment]
            elif isinstance(module, nn.modules.dropout._DropoutNd):
                raise CannotStack(f"the rate of its {type(module).__name__} is steered")
        return model

    def _build_alike(self, seed: int) -> nn.Module:
        model = self._build(seed)
        if (description := describe(model)) != self._description[1]:
            name = difference(description, self._description[1])
            raise CannotStack(f"{name!r} changes with the seed, outside its parameters and buffers or in its shape")
        return model

    def _probe_batches(self) -> list[Any]:
        """Two batches of one kind."""
        self._feed.start(0, self._seeds[0])
        batches = [self._feed.draw() for _ in range(PROBED_BATCHES)]
        values = {signature(pytree.tree_map_only(Tensor, lambda _: None, batch)) for batch in batches}
        if len(values) > 1:
            raise CannotStack("its batches hold Python values that change, where a stack needs tensors")
        if self._outside_changed():
            raise CannotStack("drawing a batch changes what its Python code reads")
        return [batches[0], next((b for b in batches[1:] if signature(b) == signature(batches[0])), batches[0])]

    def _outside_changed(self) -> bool:
        return (describe(self._task.loss), describe(self._template)) != self._description

    def _as_drawn(self, batch: Any) -> Any:
        return batch if self.shared else pytree.tree_map_only(Tensor, lambda t: t.expand(self.members, *t.shape), batch)

    def _prove(self, batches: list[Any]) -> None:
        """Holds the traced pass to plain autograd, on two members and two batches, while falling back is possible."""
        one, task, seeds = self._pass, self._task, (self._seeds[0], self._seeds[-1])
        try:
            models, held_out = map(self._build, seeds), self._validation.first_batch()
            examples = [each for model in models for each in run_plainly(task, one, model, batches, held_out)]
            with Randomness(0, Purpose.MODEL, self._device):
                graph = trace(one.train_step, *self._row(0), batches[0])
            for example in examples:
                traced = example.function == one.train_step
                check_example(
                    example, (lambda w, b, x: graph(*w, *b, *tensors_of(x))) if traced else one.evaluate, task
                )
            drawn = self._as_drawn(batches[0])
            key = ("train_step", signature(drawn), not self.shared)
            self._graphs.by_batch[key] = self._checked_stack(graph, drawn, not self.shared)
        except CannotStack as reason:
            self._graphs.refusal = str(reason)
            raise

    def _row(self, member: int) -> tuple[list[Tensor], list[Tensor]]:
        return [tensor[member].detach() for tensor in self._weights], [tensor[member] for tensor in self._buffers]

    def _checked_stack(self, graph: fx.GraphModule, batch: Any, stacked: bool) -> Graph:
        # Members that share their weights would hide a pass that mixes them up.
        scales = torch.linspace(1, 0.75, self.members, dtype=torch.float32, device=self._device)[:, None]
        tensors = [*(weight * scales for weight in self._weights), *self._buffers, *tensors_of(batch)]
        held = len(self._weights) + len(self._buffers)
        axes = [0 if stacked or index < held else None for index in range(len(tensors))]
        # Else the episode that happens to trace would draw other random numbers than its seed's next one.
        with Randomness(0, Purpose.MODEL, self._device):
            return self._stack(graph, tensors, axes)

    def _stack(self, graph: fx.GraphModule, tensors: list[Tensor], axes: list[int | None]) -> Graph:
        """One member's `graph` for all members. `tensors` are example inputs, with the members along `axes`."""
        stacked = vectorise(graph, tensors, axes, self.shared)
        if not check_members(stacked, graph, tensors, axes, self._task):
            raise CannotStack("its stacked pass differs from one member's")
        return stacked

    def restart(self, member: int, seed: int) -> None:
        model = self._template
        if not self.shared:
            try:
                model, self._seeds[member] = self._build_alike(seed), seed
            except CannotStack:
                # No member was given a model like this seed's at the start. Its last seed fits the stack.
                model = self._build(self._seeds[member])
            self._start_batches(member)
        weights, buffers = self._pass.tensors(model)
        for stack, own in zip((*self._weights, *self._buffers), (*weights, *buffers), strict=True):
            stack[member] = own

    def _start_batches(self, member: int) -> None:
        self._feed.start(member, self._seeds[member])
        self._faults[member] = stream(self._seeds[member], Purpose.FAULTS)

    def copy_member(self, source: int, target: int) -> None:
        for stack in (*self._weights, *self._buffers):
            stack[target] = stack[source]
        if not self.shared:
            self._feed.copy_member(source, target)
            self._seeds[target], self._faults[target] = self._seeds[source], copy.deepcopy(self._faults[source])

    def open_window(self, optimizer: InnerOptimizer) -> None:
        if not self._graphs.refusal and self._outside_changed():
            # The cached graphs are still right for the earlier value.
            self._graphs = Graphs()
            self._give_up("a value that its Python code reads has changed")
        dropouts = optimizer.hyper.dropouts
        for path, rates in zip(dropouts.modules, dropouts.rates(optimizer.hyper.state.log_multipliers).T, strict=True):
            self._buffer(f"{path}.rate").copy_(torch.from_numpy(rates).float())

    def _give_up(self, reason: str) -> None:
        """For the rest of this episode, the task's own code runs for each member of the stack."""
        self._graphs.refusal = reason
        warnings.warn(f"The model of {self._task.name!r} cannot be stacked any longer: {reason}.", stacklevel=2)

    @property
    def diagnosis(self) -> str:
        return "A gradient was not finite. A stack does not record where: set stack=False, or debug=True."

    @property
    def new_epoch(self) -> np.ndarray:
        return self._feed.new_epoch

    def _graph(self, function: Any, batch: Any, stacked: bool) -> Graph | None:
        if isinstance(batch, Unstacked) or self._graphs.refusal:
            return None
        graphs, key = self._graphs.by_batch, (function.__name__, signature(batch), stacked)
        # A batch that holds objects does not even equal itself.
        if key not in graphs and len(graphs) < MOST_SHAPES and signature(batch) == key[1]:
            graphs[key] = None
            own = _own_batch(batch, 0) if stacked else batch
            try:
                # Another kind of batch may take another branch.
                if function == self._pass.train_step:
                    list(run_plainly(self._task, self._pass, self._build(self._seeds[0]), [own], None))
            except CannotStack as reason:
                self._give_up(str(reason))
                return None
            with suppress(CannotStack), Randomness(0, Purpose.MODEL, self._device):
                graphs[key] = self._checked_stack(trace(function, *self._row(0), own), batch, stacked)
        return graphs.get(key)

    def _call(self, function: Any, batch: Any, stacked: bool) -> list[Tensor]:
        """Each output of a method of the pass, as `[members, ...]`."""
        if (graph := self._graph(function, batch, stacked)) is not None:
            # Member by member, the task's own code takes a batch that a kernel refuses, or says what is wrong with it.
            with suppress(Refused):
                return graph(*self._weights, *self._buffers, *tensors_of(batch))
        results = {}
        for member in range(self.members):
            if not (isinstance(batch, Unstacked) and batch[member] is None):
                outputs = function(*self._row(member), _own_batch(batch, member) if stacked else batch)
                results[member] = [output.detach() for output in outputs]
        filler = next(iter(results.values()))
        rows = [results.get(member, filler) for member in range(self.members)]
        return [torch.stack(outputs) for outputs in zip(*rows, strict=True)]

    def gradients(self, active: np.ndarray) -> tuple[Gradients, np.ndarray]:
        self._batch = batch = self._feed.draw() if self.shared else self._feed.draw_all(active)
        losses, *outputs = self._call(self._pass.train_step, batch, not self.shared)
        gradients, self._buffers_after = outputs[: len(self._weights)], outputs[len(self._weights) :]
        if self._task.fault_rate:
            rate, drawing = self._task.fault_rate, [True] if self.shared else active
            self._faulty = [bool(on) and self._faults[row].random() < rate for row, on in enumerate(drawing)]
            if any(self._faulty):
                gradients[0].masked_fill_(upload(np.array(self._faulty), self._device)[:, None], math.nan)
        return [*gradients, *[None] * (len(self.params) - len(gradients))], losses.cpu().double().numpy()

    def _inputs_of(self, member: int) -> list[Tensor]:
        """As a lone member's model would have got them. A graph calls no hook, so the model is called for this."""
        assert self._inputs is not None
        batch = self._batch if self.shared else _own_batch(self._batch, member)
        batch = poisoned(batch) if self._faulty[member] else batch
        return self._inputs.peek(partial(compute_loss, self._task, self.model, batch, self._device))

    def _all_inputs(self) -> list[Tensor] | None:
        """`[members, ...]` each, where the model is given only views of the batch."""
        if isinstance(self._batch, Unstacked) or any(self._faulty):
            return None
        leaves, inputs = {leaf.untyped_storage().data_ptr(): leaf for leaf in tensors_of(self._batch)}, []
        for own in self._inputs_of(0):
            leaf = leaves.get(own.untyped_storage().data_ptr())
            if leaf is None or leaf.dtype != own.dtype or len(leaves) < len(tensors_of(self._batch)):
                return None
            inputs.append(own.as_strided((self.members, *own.shape), (leaf.stride(0), *own.stride())))
        return inputs or None

    def examples(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        members = np.flatnonzero(rows).tolist()
        if self.shared:
            return [fingerprints(self._inputs_of(0)).cpu().numpy()] * len(members)
        if (inputs := self._all_inputs()) is not None:
            return fingerprints(inputs, leading=2).cpu().numpy()[rows]
        return [fingerprints(self._inputs_of(member)).cpu().numpy() for member in members]

    def commit(self, valid: np.ndarray, optimizer: InnerOptimizer) -> None:
        rows = None if valid.all() or not self._buffers else upload(valid, self._device)
        for kept, after in zip(self._buffers, self._buffers_after, strict=True):
            kept.copy_(after if rows is None else torch.where(rows.view(-1, *[1] * (kept.ndim - 1)), after, kept))

    def statistics(self) -> dict[str, Tensor]:
        return {name: self._buffer(name) for name in self._pass.buffer_names if name.endswith(STATISTICS)}

    @contextmanager
    def averaged(self, average: Average) -> Iterator[None]:
        weights, statistics = [param.weight for param in self.params], self.statistics()
        with restoring([*(weights[index] for index in average.indices), *statistics.values()]):
            average.write(weights, statistics)
            yield

    def validate(self) -> np.ndarray:
        def losses(batch: Any, stacked: bool) -> np.ndarray:
            return self._call(self._pass.evaluate, batch, stacked)[0].cpu().double().numpy()

        return self._validation.mean(self._seeds, losses)
