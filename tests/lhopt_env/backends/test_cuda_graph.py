"""Recording a pass: on a GPU where there is one, and on a model of how torch treats a generator in a capture."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lhopt_env.backends import cuda_graph


@dataclass
class State:
    offset: int = 0
    capturing: bool = False


@dataclass
class Generator:
    state: State

    def clone_state(self):
        return Generator(replace(self.state))

    def graphsafe_get_state(self):
        return Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state

    def get_state(self):
        return self.state.offset

    def set_state(self, offset):
        self.state.offset = offset

    def draw(self):
        if self.state.capturing:
            raise RuntimeError("The generator is in capture mode.")
        self.state.offset += 1
        return self.state.offset


class Graph:
    """One draw, from the state object that the generator had in the capture."""

    def replay(self):
        self.result.fill_(self.generator.draw())


class Modelled:
    def __init__(self):
        self.generator, self.open_pools, self.graph = Generator(State()), set(), None
        self.seed = self.generator.set_state
        cuda = mock.Mock(CUDAGraph=Graph, graph=self.capture, stream=nullcontext, graph_pool_handle=object)
        cuda.default_generators = {cuda.current_device(): self.generator}
        private = SimpleNamespace(_cuda_endAllocateToPool=self.end_pool)
        self.torch = SimpleNamespace(cuda=cuda, _C=private)

    @contextmanager
    def capture(self, graph, pool=None, **options):
        self.graph, graph.generator = graph, self.generator.graphsafe_get_state()
        self.generator.state.capturing = True
        self.open_pools.add(pool)
        try:
            yield
        finally:
            self.graph = None
        self.generator.state.capturing = False
        self.end_pool(0, pool)

    def end_pool(self, device, pool):
        if pool not in self.open_pools:
            raise RuntimeError("No capture uses this pool.")
        self.open_pools.remove(pool)

    def draw(self):
        if self.graph is None:
            return [torch.tensor(self.generator.draw())]
        self.graph.result = torch.tensor(0)
        return [self.graph.result]

    def fails_at_once(self):
        self.draw()
        raise RuntimeError("This waits for the device.")

    def fails_in_capture(self):
        return self.draw() if self.graph is None else self.fails_at_once()


class Real:
    def seed(self, seed):
        torch.cuda.manual_seed(seed)

    def draw(self):
        return [torch.rand((), device="cuda")]

    def fails_at_once(self):
        return [self.draw()[0].cpu()]

    def fails_in_capture(self):
        return self.fails_at_once() if torch.cuda.is_current_stream_capturing() else self.draw()


@pytest.fixture
def modelled(monkeypatch):
    device = Modelled()
    monkeypatch.setattr(cuda_graph, "torch", device.torch)
    return device


@pytest.fixture
def real():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return Real()


@pytest.mark.parametrize("failure", ["fails_at_once", "fails_in_capture"])
@pytest.mark.parametrize("kind", ["modelled", "real"])
def test_recordings_draw_what_plain_calls_do_even_after_another_has_failed(request, kind, failure):
    device = request.getfixturevalue(kind)
    draw, failing = device.draw, getattr(device, failure)
    device.seed(7)
    expected = [draw()[0].item() for _ in range(4)]

    device.seed(7)
    earlier = cuda_graph.record(draw, [], [])
    assert cuda_graph.record(failing, [], []) is failing
    later = cuda_graph.record(draw, [], [])
    assert draw not in (earlier, later)
    assert [call()[0].item() for call in (earlier, draw, later, earlier)] == expected
    device.seed(7)
    assert earlier()[0].item() == expected[0]


def test_a_failed_capture_does_not_leave_the_allocator_in_capture_mode(modelled):
    cuda_graph.record(modelled.fails_in_capture, [], [])
    assert not modelled.open_pools
