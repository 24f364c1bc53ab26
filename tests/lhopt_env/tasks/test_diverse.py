from dataclasses import replace

import numpy as np
import pytest
import torch

from lhopt_env.backends.description import describe
from lhopt_env.tasks.families import FAMILIES, gradients, networks, noiseless, parameters
from lhopt_env.tasks.families.drawing import pretrain
from lhopt_env.tasks.job import Job

# One process then makes the families' data and pretrains their networks once.
pytestmark = pytest.mark.xdist_group("families")
KINDS = {kind for file in (parameters, networks, gradients, noiseless) for kind in file.KINDS}
DIVERSE_FAMILIES = {name: family for name, family in FAMILIES.items() if family in KINDS}
# Their weights start far from where they must end.
RATES = {f"family-{name}": 0.3 for name in ("tomography", "deblurring", "layout", "distant")}


def draw(name, seed):
    return DIVERSE_FAMILIES[name](np.random.default_rng(seed))


@pytest.mark.parametrize("name", DIVERSE_FAMILIES)
def test_the_seed_alone_decides_the_data_and_draws_share_a_few_graphs(name):
    """A worker traces each graph once, so a family picks among a few models and draws no width freely."""
    tasks = [draw(name, seed) for seed in range(16)]
    assert all(map(torch.equal, tasks[0].train.tensors, draw(name, 0).train.tensors))
    assert not all(map(torch.equal, tasks[0].train.tensors, tasks[1].train.tensors))
    graphs = {(describe(task.model()), task.loss, task.train.batch_size) for task in tasks}
    assert len(graphs) <= (7 if name == "family-scarce" else 5)


@pytest.mark.parametrize("name", DIVERSE_FAMILIES)
def test_adamw_lowers_a_positive_validation_loss(name):
    task = draw(name, 1)
    job = Job(task, 0)
    start = job.validate()
    job.model.load_state_dict(pretrain(replace(task, steps=200), 0, RATES.get(name, 0.02)))
    assert 0 < job.validate() < 0.9 * start


def test_the_bandits_gradient_is_a_noisy_estimate_of_that_of_its_regret():
    task = draw("family-bandit", 0)
    model, (contexts, *_, regrets) = Job(task, 0).model, task.train.tensors
    regret, loss = (model(contexts).softmax(1) * regrets).sum(1).mean(), task.loss(model, task.train.tensors)
    true, estimate = (torch.autograd.grad(each, model[-1].weight)[0] for each in (regret, loss))
    assert loss.item() == pytest.approx(regret.item(), rel=1e-4)
    assert 0.01 < (estimate - true).norm() / true.norm() < 0.5
