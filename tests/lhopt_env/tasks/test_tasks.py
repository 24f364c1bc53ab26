import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lhopt_env.tasks.examples import as_examples
from lhopt_env.tasks.families import FAMILIES
from lhopt_env.tasks.feeds import make_feed
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.named import NAMED_TASKS


@pytest.mark.parametrize("name", NAMED_TASKS)
def test_a_named_task_learns(name):
    env = gym.make("LHOpt-v2", task=name, lr=0.01, decisions=3)
    env.reset(seed=0)
    assert env.step(env.unwrapped.neutral_action)[1] > 0.05


@pytest.mark.xdist_group("families")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_varies_and_follows_its_seed(name):
    def draw(seed):
        task = FAMILIES[name](np.random.default_rng(seed))
        job = Job(task, 0)
        # A model that starts at zero has the same loss on any data, but not the same gradient.
        job.loss(job.next_batch()).backward()
        gradient = sum(parameter.grad.norm().item() for parameter in job.model.parameters())
        return task.steps, task.lr, gradient, job.validate()

    drawn = [draw(seed) for seed in range(4)]
    assert np.isfinite([loss for *_, loss in drawn]).all()
    assert len(set(drawn)) == 4
    assert draw(0) == drawn[0]


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_indexing_gives_a_loaders_epochs(drop_last, sizes):
    loader = DataLoader(TensorDataset(torch.arange(10)), 4, shuffle=True, drop_last=drop_last)
    feed, epochs = make_feed(loader, 1, torch.device("cpu")), []
    feed.start(0, seed=0)
    for _ in range(2):
        batches = [feed.draw()[0].tolist() for _ in sizes]
        assert [len(batch) for batch in batches] == sizes
        epochs.append([row for batch in batches for row in batch])
        assert len(set(epochs[-1])) == sum(sizes)
    assert epochs[0] != epochs[1]


def test_a_loader_that_does_more_than_pick_rows_is_really_iterated():
    data = TensorDataset(torch.arange(10))
    assert as_examples(DataLoader(data, 2, collate_fn=list)) is None
    assert as_examples(DataLoader(data, 2, sampler=[1, 2])) is None


def test_validation_weighs_each_example_equally(make_task):
    task = make_task()
    job = Job(task, 0)
    assert job.validate() == pytest.approx(task.loss(job.model, task.validation.dataset.tensors).item())
