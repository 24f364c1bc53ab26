"""Every state that can be saved resumes exactly."""

import copy
import functools
import gc
import io
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.utils._pytree import tree_leaves

from lhopt_env import LHOpt

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

STEPS = 16
X = torch.randn(STEPS + 1, 8, 4, generator=torch.Generator().manual_seed(0))
RULES = {
    "shampoo": {},
    "muon": {"rule": "muon", "accumulation": 3},
    "adamw": {"rule": "adamw"},
    "sgd": {"rule": "sgd", "policy": None},
    "RMSprop": {"rule": functools.partial(torch.optim.RMSprop, momentum=0.5), "policy": None, "lr": 0.01},
    "Adafactor": {"rule": torch.optim.Adafactor, "policy": None, "lr": 0.01},
}
KINDS = ("budget", "open-ended", "validated")


class Job:
    """Its validation loss is lowest in mid-run. The first layer learns at the steps `learning`."""

    def __init__(self, rule="shampoo", kind="budget", learning=range(STEPS), first=0):
        torch.manual_seed(0)
        layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 1)
        self.model, self.learning, self.interrupt_at = nn.Sequential(*layers), learning, None
        self.model[0].requires_grad_(first in learning)
        settings = {"validate": self.validate, "validation_share": 1} if kind == "validated" else {}
        self.optimizer = LHOpt(self.model, None if kind == "open-ended" else STEPS, **settings | RULES[rule])

    def validate(self):
        if self.optimizer.steps == self.interrupt_at:
            self.interrupt_at = None
            raise KeyboardInterrupt
        return (self.model(X[-1]).mean() - 0.5).abs()

    def train(self, stop=STEPS):
        for step in range(self.optimizer.steps, stop):
            self.model[0].requires_grad_(step in self.learning)
            self.optimizer.zero_grad()
            (self.model(X[step]) - X[step, :, :1] - 2).square().mean().backward()
            self.optimizer.step()
        return self

    def result(self):
        self.train()
        found = copy.deepcopy(self.model.state_dict())
        with self.optimizer.averaged():
            both = *found.values(), *self.model.state_dict().values()
            return torch.cat([tensor.flatten().double() for tensor in both]).tolist()


def through_a_file(job, fresh, _):
    torch.save((job.model.state_dict(), job.optimizer.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh.optimizer.load_state_dict(state)
    fresh.model.load_state_dict(weights)
    return fresh


def through_dcp(job, fresh, folder):
    dcp.save(dict(zip("mo", get_state_dict(job.model, job.optimizer), strict=True)), checkpoint_id=folder)
    state = dict(zip("mo", get_state_dict(fresh.model, fresh.optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(fresh.model, fresh.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    return fresh


def through_a_full_state(job, fresh, _):
    options = StateDictOptions(full_state_dict=True)
    weights, state = copy.deepcopy(get_state_dict(job.model, job.optimizer, options=options))
    set_state_dict(fresh.model, fresh.optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
    return fresh


@pytest.mark.parametrize("way", [through_a_file, through_dcp, through_a_full_state])
@pytest.mark.parametrize("rule", RULES)
def test_after_freezing_and_thawing(rule, way, tmp_path):
    rng = np.random.default_rng([list(RULES).index(rule), len(way.__name__)])
    plans = range(5, STEPS), (*range(5), *range(12, STEPS)), range(0)
    for index, (learning, kind) in enumerate(zip(plans, rng.permutation(KINDS), strict=True)):
        job = Job(rule, kind, learning).train(stop := int(rng.integers(7, 12)))
        # The new script may begin as the first did, or as the run stood.
        fresh = way(job, Job(rule, kind, learning, rng.choice([0, stop])), tmp_path / str(index))
        assert fresh.result() == job.result(), (learning, kind, stop)


@pytest.mark.parametrize("way", [through_a_file, through_dcp, through_a_full_state])
@pytest.mark.parametrize("kind", ["open-ended", "validated"])
def test_from_inside_the_average(kind, way, tmp_path):
    job = Job(kind=kind).train(9)
    with job.optimizer.averaged():
        job.model(X[0])
        fresh = way(job, Job(kind=kind), tmp_path)
    assert fresh.result() == job.result()


def test_other_weights_than_the_saved_average_are_left_in_the_model():
    job, fresh = Job(kind="open-ended").train(9), Job(kind="open-ended").train(3)
    before = copy.deepcopy(list(fresh.model.parameters()))
    with job.optimizer.averaged():
        fresh.optimizer.load_state_dict(job.optimizer.state_dict())
    torch.testing.assert_close(list(fresh.model.parameters()), before, rtol=0, atol=0)


@pytest.mark.parametrize("stop", [2, 3])
def test_sparse_gradients_through_dcp(stop, tmp_path):
    def begin():
        torch.manual_seed(0)
        return SimpleNamespace(
            model=(model := nn.Embedding(30, 4, sparse=True)), optimizer=LHOpt(model, 200, accumulation=2)
        )

    def train(job, steps):
        for step in steps:
            job.model(torch.arange(step, step + 3)).square().sum().backward()
            job.optimizer.step()
            job.optimizer.zero_grad()
        return job.model.weight.tolist(), job.optimizer.history

    train(job := begin(), range(stop))
    assert train(through_dcp(job, begin(), tmp_path), range(stop, 9)) == train(job, range(stop, 9))


def test_a_rule_that_keeps_its_estimates_in_its_groups(monkeypatch, tmp_path):
    prodigy = pytest.importorskip("prodigyopt").Prodigy
    monkeypatch.setitem(RULES, "Prodigy", {"rule": prodigy, "policy": None, "lr": 1.0})
    job = Job("Prodigy").train(9)
    assert through_dcp(job, Job("Prodigy"), tmp_path).result() == job.result()


def step_with_a_signal_at_line(job, line):
    """Returns how many lines the step has."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if "/lhopt_env/" not in frame.f_code.co_filename:
            return None
        if (lines := lines + (event == "line")) == line and event == "line":
            signal.raise_signal(signal.SIGINT)
        return trace

    # A step also looks at the other optimisers that are alive, so uncollected ones would add lines.
    gc.collect()
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        job.train(job.optimizer.steps + 1)
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize(("rule", "kind", "step"), [("shampoo", "validated", 5), ("muon", "validated", STEPS - 1)])
def test_after_ctrl_c_at_any_line_of_a_step(rule, kind, step):
    start, handler = Job(rule, kind).train(step), signal.getsignal(signal.SIGINT)
    expected = Job(rule, kind).result()
    lines = step_with_a_signal_at_line(through_a_file(start, Job(rule, kind), None), None)
    for line in np.linspace(100, lines - 30, 8).astype(int):
        job = through_a_file(start, Job(rule, kind), None)
        with pytest.raises(KeyboardInterrupt):
            step_with_a_signal_at_line(job, line)
        assert job.optimizer.steps == step + 1
        assert through_a_file(job, Job(rule, kind), None).result() == expected
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_second_ctrl_c_does_not_wait():
    def validate():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
            waited.append(True)

    model, waited = nn.Linear(4, 1), []
    optimizer = LHOpt(model, 1, validate=validate)
    model(X[0]).sum().backward()
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert waited == [True]


def test_after_an_exception_in_any_validation():
    whole = Job(kind="validated")
    expected, losses = whole.result(), [entry["validation"] for entry in whole.optimizer.history]
    assert 0 < np.argmin(losses) < len(losses) - 1
    for entry in whole.optimizer.history[np.argmin(losses) - 1 :][:3]:
        job = Job(kind="validated")
        job.interrupt_at = entry["step"]
        with pytest.raises(KeyboardInterrupt):
            job.train()
        resumed = through_a_file(job, Job(kind="validated"), None)
        assert resumed.result() == job.result() == expected
        assert resumed.optimizer.history == job.optimizer.history == whole.optimizer.history


@pytest.mark.parametrize("sparse", [False, True])
def test_when_the_first_step_after_loading_is_skipped_and_ends_a_window(sparse):
    def start():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(300, 4, sparse=sparse), nn.Linear(4, 1))
        return SimpleNamespace(model=model, optimizer=LHOpt(model, STEPS))

    def train(job, steps):
        for step in steps:
            job.optimizer.zero_grad()
            loss = (job.model(torch.arange(8) + step) - X[step, :, :1]).square().mean()
            (loss * torch.nan if step == 5 else loss).backward()
            job.optimizer.step()
        return job.optimizer.history

    train(job := start(), range(5))
    resumed = through_a_file(job, start(), None)
    assert train(resumed, range(5, STEPS)) == train(job, range(5, STEPS))
    assert 6 in [entry["step"] for entry in job.optimizer.history]


def test_an_exception_in_the_last_validation_still_leaves_the_best_weights():
    job = Job(kind="validated")
    job.interrupt_at = STEPS
    with pytest.raises(KeyboardInterrupt):
        job.train()
    assert job.result() == Job(kind="validated").result()


def by_entry(optimizer):
    for state in optimizer.state.values():
        state.update({key: value.clone() for key, value in state.items()})


def by_dictionary(optimizer):
    for parameter, state in optimizer.state.items():
        optimizer.state[parameter] = {key: value.clone() for key, value in state.items()}


def by_data(optimizer):
    for value in tree_leaves(list(optimizer.state.values())):
        value.data = value.data.clone()


@pytest.mark.parametrize("offload", [by_entry, by_dictionary, by_data])
@pytest.mark.parametrize(("rule", "kind"), list(zip(RULES, KINDS, strict=False)))
def test_after_offloading_and_bringing_back(rule, kind, offload):
    job = Job(rule, kind).train(5)
    offload(job.optimizer)
    resumed = through_a_file(job.train(9), Job(rule, kind), None)
    assert resumed.result() == job.result() == Job(rule, kind).result()


@pytest.mark.parametrize("rule", ["shampoo", "RMSprop"])
def test_a_state_holds_references_and_saves_each_tensor_once(rule):
    model = nn.Sequential(*[nn.Linear(64, 64) for _ in range(4)])
    optimizer = LHOpt(model, 100, **RULES[rule])
    model(torch.ones(2, 64)).sum().backward()
    optimizer.step()
    first, second = ([x for x in tree_leaves(optimizer.state_dict()) if torch.is_tensor(x)] for _ in range(2))
    assert [tensor.data_ptr() for tensor in first] == [tensor.data_ptr() for tensor in second]
    torch.save(first[0], file := io.BytesIO())
    assert file.tell() < 1.2 * first[0].nbytes
