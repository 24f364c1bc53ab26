import numpy as np
import pytest
import torch
from scipy.linalg import block_diag
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.optim.rules.shampoo import DAMPING, Side, inverse_root


def exact_root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values**-0.5 @ vectors.T


def shrunk(gram, noise, edges):
    blocks = []
    for start, end in zip([0, *edges], edges, strict=False):
        block = gram[start:end, start:end]
        correlations = (block / np.sqrt(np.outer(block.diagonal(), block.diagonal())))[~np.eye(len(block), dtype=bool)]
        share = min(1, noise / np.mean(correlations**2))
        blocks.append((1 - share) * block + share * np.diag(block.diagonal()))
    return block_diag(*blocks)


@pytest.mark.parametrize("size", [2, 24, 128])
@pytest.mark.parametrize("rank", [1, 10, 500])
def test_the_inverse_root_matches_an_eigendecomposition(size, rank):
    samples = np.random.default_rng(0).normal(size=(size, rank))
    gram = samples @ samples.T
    gram = gram / gram.diagonal().mean() + DAMPING * np.eye(size)
    found, expected = inverse_root(torch.tensor(gram).float()[None])[0].numpy(), exact_root(gram)
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("shape", "edges", "longest", "steps"),
    [((6, 9), [9], 10, 25), ((5, 131), [66, 131], 10, 25), ((6, 9), [9], 20, 170)],
)
@pytest.mark.parametrize("shrinkage", [0, 1])
def test_the_rule_follows_its_formulas(shape, edges, longest, steps, shrinkage):
    rng, norm = np.random.default_rng(0), np.linalg.norm
    w = rng.normal(size=shape)
    weight = nn.Parameter(torch.tensor(w))
    settings = {"rule": "shampoo", "lr": 0.1, "weight_decay": 0.1, "shape": "constant", "clipping": "none"}
    optimizer = LHOpt([weight], 1000, policy=None, refresh_steps=longest, shrinkage=shrinkage, fade_below=0, **settings)
    mask = block_diag(*(np.ones((n, n)) for n in np.diff(edges, prepend=0)))
    m, left, right, p, q = 0, 0, 0, np.eye(shape[0]), np.eye(shape[1])
    for t in range(1, steps + 1):
        g = rng.normal(size=shape) * np.linspace(0.2, 2, shape[1])
        weight.grad = torch.tensor(g)
        optimizer.step()
        y, z, mix = g @ q * norm(g) / norm(g @ q), p @ g * norm(g) / norm(p @ g), max(0.05, 1 / t)
        if spacing := longest > 10 and t >= 120 and 2:
            mix = 0.05 * spacing**0.5 * (t % spacing == 0)
        left, right = left + mix * (y @ y.T - left), right + mix * (z.T @ z * mask - right)
        if t <= 4 or (t % 10 == 0 and t <= 120) or t in (133, 153):
            noise = shrinkage / min(t, 40)
            grams = shrunk(left, noise / shape[1], [shape[0]]), shrunk(right, noise / shape[0], edges)
            p, q = (exact_root(a / a.diagonal().mean() + (1e-4 + 0.5 / t**2) * np.eye(len(a))) for a in grams)
        m = 0.9 * m + 0.1 * g
        u = p @ (0.9 * m + 0.1 * g) @ q
        w = 0.99 * w - 0.1 * 0.2 * u / np.sqrt(np.mean(u**2))
    np.testing.assert_allclose(weight.detach(), w, atol=2e-3)


@pytest.mark.parametrize("others", [1e-3, 1e-8])
def test_the_roots_are_right_when_one_block_outweighs_the_others(others):
    blocks, size = 24, 32
    vectors = np.random.default_rng(0).normal(size=(blocks, size, 1))
    grams = vectors @ vectors.swapaxes(1, 2) * np.array([1] + [others] * (blocks - 1))[:, None, None]
    side, count = Side(blocks * size, blocks, size), torch.tensor([[1e4]])
    found = side.root(torch.tensor(grams).float().view(1, -1, size), count).view(grams.shape).numpy()
    for root, gram in zip(found, grams / grams.diagonal(0, 1, 2).mean(), strict=True):
        expected = exact_root(gram + DAMPING * np.eye(size))
        assert np.linalg.norm(root - expected) < 0.05 * np.linalg.norm(expected)


def test_gradients_that_vanish_in_some_layers_give_steps_of_the_usual_size():
    torch.manual_seed(0)
    sizes = torch.logspace(0, -20, 121)
    weights = [torch.nn.Parameter(torch.zeros(8, 8)) for _ in sizes]
    optimizer = LHOpt(weights, policy=None, rule="shampoo", lr=1.0, weight_decay=0.0)
    for _ in range(5):
        for weight, size in zip(weights, sizes, strict=True):
            weight.grad = size * torch.randn(8, 1) * torch.randn(8)
        optimizer.step()
    assert all(weight.square().mean().sqrt() <= 5 * 0.2 for weight in weights)


def test_a_dead_unit_leaves_no_denormal_number_in_the_state():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(6, 5))
    optimizer = LHOpt([weight], policy=None, momentum=0.7, refresh_steps=10)
    for step in range(330):
        weight.grad = torch.randn(6, 5) * torch.tensor([[1.0]] * 5 + [[1e-16 * (step < 20)]])
        optimizer.step()
        for name, values in optimizer.state[weight].items():
            assert not ((values != 0) & (values.abs() < torch.finfo().tiny)).any(), (step, name)
    assert not optimizer.state[weight]["momentum"].view(6, 5)[5].any()
