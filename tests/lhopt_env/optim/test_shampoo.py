import numpy as np
import pytest
import torch
from scipy.linalg import block_diag
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.optim.rules.sides import DAMPING, Side, inverse_root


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
    ("shape", "edges", "steps"), [((6, 9), [9], 25), ((5, 131), [66, 131], 25), ((6, 9), [9], 190)]
)
def test_the_rule_follows_its_formulas(shape, edges, steps):
    rng, norm = np.random.default_rng(0), np.linalg.norm
    w = rng.normal(size=shape)
    weight = nn.Parameter(torch.tensor(w))
    settings = {"rule": "shampoo", "weight_decay": 0.1, "shape": "constant", "clipping": "none"}
    optimizer = LHOpt([weight], 1000, policy=None, lr=0.1, **settings)
    mask = block_diag(*(np.ones((n, n)) for n in np.diff(edges, prepend=0)))
    m, usual, left, right, p, q, start = 0, 0, 0, 0, np.eye(shape[0]), np.eye(shape[1]), w
    for t in range(1, steps + 1):
        g = rng.normal(size=shape) * np.linspace(0.2, 2, shape[1]) * (1 if t < 12 or t > 30 else 1e-3)
        weight.grad = torch.tensor(g)
        optimizer.step()
        y, z, spacing = g @ q * norm(g) / norm(g @ q), p @ g * norm(g) / norm(p @ g), max(1, t // 60)
        mix = max(0.05 * spacing**0.5, 1 / t) * (t % spacing == 0)
        left, right = left + mix * (y @ y.T - left), right + mix * (z.T @ z * mask - right)
        if t <= 4 or (t % 10 == 0 and t <= 120) or t in (140, 160, 180):
            noise = 1 / min(t, 40)
            grams = shrunk(left, noise / shape[1], [shape[0]]), shrunk(right, noise / shape[0], edges)
            p, q = (exact_root(a / a.diagonal().mean() + (1e-4 + 0.5 / t**2) * np.eye(len(a))) for a in grams)
        m = 0.9 * m + 0.1 * g
        u = p @ (0.9 * m + 0.1 * g) @ q
        usual += 0.02 * (norm(u) - usual)
        w = 0.99 * w - 0.1 * 0.2 * u.size**0.5 * u / max(norm(u), usual / 2)
    assert np.abs(weight.detach().numpy() - w).max() < 2e-3 * np.abs(w - start).max()


def test_a_wide_matrix_takes_its_momentum_into_its_grams_at_every_tenth_step(monkeypatch):
    monkeypatch.setattr("lhopt_env.optim.rules.LARGE_MODEL", 10**5)
    torch.manual_seed(0)
    weight, taken = nn.Parameter(torch.randn(384, 384, dtype=torch.float64)), []
    optimizer, gram = LHOpt([weight], 100, policy=None, clipping="none"), torch.zeros(128, 128, dtype=torch.float64)
    for step in range(1, 51):
        weight.grad, roots = torch.randn_like(weight), optimizer.state[weight].get("right_root", gram).clone()
        optimizer.step()
        before, gram = gram, optimizer.state[weight]["left_gram"][0, :128].clone()
        taken += [step] * (not torch.equal(before, gram))
    assert taken == [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 16, 20, 24, 28, 32, 36, 40, 50]
    ahead = 0.9 * optimizer.state[weight]["momentum"] + 0.1 * weight.grad
    y = ahead @ torch.block_diag(*roots.view(3, 128, 128))
    y = y[:128] * ahead.norm() / y.norm()
    torch.testing.assert_close(gram, (before + y @ y.T) / 2)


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
    optimizer = LHOpt([weight], policy=None, momentum=0.8)
    for step in range(430):
        weight.grad = torch.randn(6, 5) * torch.tensor([[1.0]] * 5 + [[1e-16 * (step < 20)]])
        optimizer.step()
        for name, values in optimizer.state[weight].items():
            assert not ((values != 0) & (values.abs() < torch.finfo().tiny)).any(), (step, name)
    assert not optimizer.state[weight]["momentum"].view(6, 5)[5].any()
