"""Gradients that vanish, jump or change their scale."""

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.optim.outliers import Outliers

SETTINGS = {"policy": None, "clipping": "normalise", "lr": 0.02, "weight_decay": 0.0, "shape": "constant"}


def test_normalising_keeps_each_gradient_between_a_quarter_and_the_limit_of_the_running_norm():
    weight, moved = nn.Parameter(torch.zeros(1)), []
    optimizer = LHOpt([weight], 1000, rule="sgd", scale_free=False, momentum=0.0, **SETTINGS)
    for size in (1e20, 1e20, 1e26, 0.0, 1e-9):
        before, weight.grad = weight.item(), torch.full((1,), size)
        optimizer.step()
        moved.append((before - weight.item()) / 0.02)
    assert moved == pytest.approx([1, 1, 1.5, 0, 0.25], abs=1e-5)
    assert optimizer.skipped_steps == 0


def test_a_matrix_whose_gradient_has_vanished_comes_to_rest():
    torch.manual_seed(0)
    idle, busy = (nn.Parameter(torch.randn(6, 8)) for _ in range(2))
    optimizer = LHOpt([idle, busy], 1000, rule="shampoo", **SETTINGS)
    for step in range(100):
        before, idle.grad, busy.grad = idle.detach().clone(), torch.randn(6, 8) * (step < 20), torch.randn(6, 8)
        optimizer.step()
        size = (idle - before).square().mean().sqrt().item() / (0.2 * 0.02)
        assert step >= 20 or size == pytest.approx(1, abs=0.01)
    assert size < 0.02


def test_a_table_past_the_largest_vocabulary_takes_adamw():
    model = nn.Sequential(nn.Embedding(257, 4), nn.Linear(4, 257))
    optimizer = LHOpt(model, 10, policy=None, rule="shampoo")
    model(torch.arange(3)).sum().backward()
    optimizer.step()
    assert ["variance" in optimizer.state[layer.weight] for layer in model] == [True, False]


@pytest.mark.parametrize("rescales", [False, True])
def test_a_single_run_and_a_stack_admit_the_same_norms(rescales):
    rng, stack, ones = np.random.default_rng(0), Outliers(3, rescales), [Outliers(1, rescales) for _ in range(3)]
    for step in range(200):
        norms, rows = np.exp(rng.standard_t(2, 3).clip(-30, 30) + 12 * (step // 50 % 2)), rng.random(3) < 0.8
        expected = [one.admit_one(norm) if row else norm for one, norm, row in zip(ones, norms, rows, strict=True)]
        assert stack.admit(norms, rows).tolist() == expected
        assert stack.unit.tolist() == [one.unit.item() for one in ones]


def test_a_size_is_cut_once_unless_it_is_corrupt():
    outliers, usual = Outliers(1, rescales=False), [1.0] * 100
    norms = [*usual, 50.0, *usual, 50.0, *usual, 1e6, *usual, 1e6]
    assert [admitted for norm in norms if (admitted := outliers.admit_one(norm)) and norm > 1] == [1, 50, 1, 1]
