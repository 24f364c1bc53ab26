import copy
import gc
import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.observers.inputs import fingerprints

OBSERVERS = ("log-passes", "log-planned-passes", "log-weights-per-example")
DATA = torch.randn(8000, 5, generator=torch.Generator().manual_seed(0))


def shuffled(size, batch=16):
    generator = torch.Generator().manual_seed(0)
    while True:
        yield from DATA[torch.randperm(size, generator=generator)].split(batch)


def with_replacement(size):
    generator = torch.Generator().manual_seed(0)
    while True:
        yield DATA[torch.randint(size, (16,), generator=generator)]


def train(optimizer, model, batches, steps):
    for _, batch in zip(range(steps), batches, strict=False):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model(DATA[:16])
    return {name: math.expm1(value) for name, value in optimizer.history[-1]["observation"].items()}


def start(model=None, **more):
    model = model or nn.Sequential(nn.Linear(5, 64))
    return LHOpt(model, 300, policy=None, observers=OBSERVERS, tensor_observers=(), tensor_actions=(), **more), model


@pytest.mark.parametrize("batches", [shuffled, with_replacement])
@pytest.mark.parametrize("size", [128, 640])
def test_the_passes_over_the_data_are_counted(batches, size):
    seen = train(*start(), batches(size), 299)
    assert seen["log-planned-passes"] == pytest.approx(300 * 16 / size, rel=0.2)
    assert seen["log-weights-per-example"] == pytest.approx(384 / size, rel=0.2)


def test_fresh_data_with_one_common_example_is_no_repeat_and_one_fixed_batch_is_a_pass_a_step():
    common = (torch.cat([DATA[-1:], batch]) for batch in shuffled(7984))
    assert set(train(*start(), common, 299).values()) == {0}
    assert train(*start(), shuffled(16), 299)["log-planned-passes"] == pytest.approx(300, rel=0.25)


def test_the_default_decay_grows_with_the_root_of_the_passes_and_resumes_within_a_window():
    pulls = []
    for size in (7984, 16 * 12):
        optimizer, model = start(lr=1e-6)
        train(optimizer, model, shuffled(size), 147)
        pulls.append(optimizer.param_groups[0]["weight_decay"] * model[0].weight.square().mean().sqrt().item())
        resumed, _ = start(model, lr=1e-6)
        resumed.load_state_dict(optimizer.state_dict())
        assert resumed.param_groups[0]["weight_decay"] == optimizer.param_groups[0]["weight_decay"]
    assert pulls == pytest.approx([0.1 / 300**0.5, 0.1 / 12**0.5], rel=0.1)


def test_a_module_that_is_never_called_is_watched_through_its_first_part():
    whole = nn.ModuleDict({"loss": nn.MSELoss(), "net": nn.Linear(5, 2)})
    assert train(start(whole)[0], whole["net"], shuffled(128), 100)["log-passes"] > 8


def test_a_fingerprint_depends_on_every_argument_and_not_on_the_row():
    ids = torch.arange(6) % 2
    first = fingerprints(((DATA[:6],), {"ids": ids, "other": torch.ones(3), "text": "a"}))
    assert first.flip(0).tolist() == fingerprints((DATA[:6].flip(0), ids.flip(0))).tolist()
    assert len({*first.tolist(), *fingerprints((DATA[:6], 1 - ids)).tolist()}) == 12
    assert len(fingerprints((DATA.to_sparse(), torch.tensor(1.0), DATA[:0]))) == 0


@pytest.mark.parametrize("shared", [False, True])
def test_a_population_counts_as_the_single_environment_does(make_task, play, shared):
    settings = {"task": make_task(), "observers": OBSERVERS, "decisions": 4}
    single = gym.make("LHOpt-v2", **settings)
    expected = play(single, seed=3 if shared else 4)[0]
    envs = gym.make_vec("LHOpt-v2", 2, shared=shared, **settings)
    seen = [envs.reset(seed=3)[0]] + [envs.step(np.tile(single.unwrapped.neutral_action, (2, 1)))[0] for _ in range(3)]
    assert expected[3, : len(OBSERVERS)].min() > 0
    np.testing.assert_array_equal(np.array(seen)[:, 1, : len(OBSERVERS)], expected[:4, : len(OBSERVERS)])


def test_counting_goes_on_in_a_copy_and_under_compile():
    expected = train(*start(), shuffled(640), 200)
    batches, (optimizer, model) = shuffled(640), start()
    train(optimizer, model, batches, 50)
    optimizer, model = copy.deepcopy((optimizer, model))
    assert train(optimizer, torch.compile(model, backend="eager", fullgraph=True), batches, 150) == expected


def test_the_model_pickles_without_us_and_loses_its_hooks():
    optimizer, model = start()
    content = pickle.dumps(model)
    assert b"observers" not in content
    assert torch.equal(pickle.loads(content)(DATA), model(DATA))
    train(optimizer, model, shuffled(8000), 300)
    assert not model._forward_pre_hooks
    start(model)
    gc.collect()
    assert not model._forward_pre_hooks
