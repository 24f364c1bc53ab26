import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from lhopt_env.benchmarks.peers import PEERS, RECIPES, Muon, WideProducts, hidden_matrices, optional
from lhopt_env.benchmarks.runs import Run
from lhopt_env.benchmarks.training import train_peer
from lhopt_env.tasks import models
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.registry import find_task
from lhopt_env.tasks.suites import networks


def digits(**changes):
    return replace(find_task("digits-conv"), steps=40, **changes)


def with_batch_norm(**changes):
    return digits(model=partial(models.convnet, (1, 4, 8), 8, 10, batch_norm=True), **changes)


def run(kind, lr, **more):
    return Run("digits-conv", kind, {"lr": lr} | RECIPES[kind], **more)


def test_adamw_is_the_stated_recipe_in_torchs_own_scheduler():
    task = digits()
    job = Job(task, 3)
    optimizer = torch.optim.AdamW(job.model.parameters(), 0.02, (0.9, 0.99), weight_decay=0.01)
    schedulers = torch.optim.lr_scheduler
    rise, fall = schedulers.LinearLR(optimizer, 1 / 4, 1, 3), schedulers.LinearLR(optimizer, 1, 0, 77)
    schedule = schedulers.SequentialLR(optimizer, [rise, fall], [3])
    for _ in range(80):
        job.loss(job.next_batch()).backward()
        nn.utils.clip_grad_norm_(job.model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    outcome = train_peer(task, run("adamw", 0.02, seed=3, budget=2.0))
    assert outcome.loss == pytest.approx(job.validate(), rel=1e-3)
    assert outcome.curve[-1][0] == 1


@pytest.mark.parametrize("kind", PEERS)
def test_every_peer_learns_through_batch_norm_and_nan_batches(kind):
    task = with_batch_norm(fault_rate=0.1)
    assert train_peer(task, run(kind, 0.3 if kind == "sgd" else 0.03, budget=3.0)).loss < 0.5 * Job(task, 0).validate()


def test_a_run_of_invalid_gradients_is_divergence():
    assert train_peer(digits(fault_rate=1.0), run("adamw", 0.01)).loss is None


def test_muon_takes_neither_embeddings_nor_output_layers():
    def names(model):
        hidden = set(hidden_matrices(model))
        return [name for name, weight in model.named_parameters() if weight in hidden]

    assert names(models.convnet((1, 4, 8), 8, 10)) == ["0.weight", "2.weight"]
    assert names(models.RecurrentLM(5, 4, 4)) == ["recurrent.weight_ih_l0", "recurrent.weight_hh_l0"]
    trunk = networks.SharedTrunk(networks.CausalConvolutions(5, 4, 1), 4, {"a": 2, "b": 3})
    assert names(trunk) == ["trunk.layers.0.1.weight"]


def test_muon_moves_a_kernel_as_plain_torch_muon_moves_its_matrix():
    torch.manual_seed(0)
    model = nn.Conv2d(4, 16, 3, bias=False)
    start = copy.deepcopy(model.weight.detach().flatten(1))
    matrix = nn.Parameter(start.clone())
    plain = torch.optim.Muon([matrix], 0.01, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    gradient = 0.01 * torch.randn_like(model.weight)
    model.weight.grad, matrix.grad = gradient.clone(), gradient.flatten(1)
    plain.step()
    Muon(model, 1, RECIPES["muon"] | {"lr": 0.01}).step(0)
    assert (model.weight.flatten(1) - matrix).norm() < 0.02 * (matrix - start).norm()


def test_muon_leaves_no_product_to_the_slow_bfloat16_kernel():
    matrix = nn.Parameter(torch.ones(4, 6))
    matrix.grad = torch.eye(4, 6)
    with torch.profiler.profile(record_shapes=True) as profile, WideProducts():
        torch.optim.Muon([matrix]).step()
    products = [event.input_dtypes[0] for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    assert products == ["float"] * 15


def test_a_missing_package_names_the_extra():
    with pytest.raises(ImportError, match=r"lhopt-env\[bench\]"):
        optional("no_such_optimiser")
