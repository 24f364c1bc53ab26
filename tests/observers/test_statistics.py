import numpy as np
import pytest
import torch

from lhopt_env.observers import statistics
from lhopt_env.observers.sampler import Sample, Sampler
from lhopt_env.observers.summaries import FIELDS, summarise
from lhopt_env.observers.sums import by_scope, dot_products, optional_sums

NEEDS = ("u_abs", "varying", "g_sixth")
norm = np.linalg.norm


def cosine(a, b):
    return a @ b / norm(a) / norm(b)


EXPECTED = {
    "log_noise_scale": lambda g, p, m, u, w: np.log(norm(g - p) ** 2 / 2 / (g @ p)),
    "trust_ratio": lambda g, p, m, u, w: norm(w) / norm(u),
    "log_trust_ratio": lambda g, p, m, u, w: np.log(1 + norm(w) / norm(u)),
    "momentum_gradient_ratio": lambda g, p, m, u, w: norm(g) / norm(m),
    "log_momentum_gradient_ratio": lambda g, p, m, u, w: np.log(norm(g) / norm(m)),
    "cosine_gradient_momentum": lambda g, p, m, u, w: cosine(g, m),
    "cosine_gradient_update": lambda g, p, m, u, w: cosine(g, u),
    "cosine_gradient_weights": lambda g, p, m, u, w: cosine(g, w),
    "cosine_consecutive_gradients": lambda g, p, m, u, w: cosine(g, p),
    "mean_update": lambda g, p, m, u, w: np.abs(u).mean(),
    "log_update_rms": lambda g, p, m, u, w: np.log(np.sqrt(np.mean(u**2))),
    "gradient_variance_fraction": lambda g, p, m, u, w: np.mean(np.var([g, p], axis=0, ddof=1) > 0.3),
    "log_second_over_sixth_moment": lambda g, p, m, u, w: np.log(np.sum(g**2) / np.sum(g**6)),
}


def sample(index, five, needs):
    return Sample(
        [index], torch.cat([dot_products(*five), *optional_sums(five, needs, 0.3)], 1), [five[0].shape[1]], [1]
    )


@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("name", EXPECTED)
def test_a_scope_built_from_sums_equals_its_tensors_joined(name, members):
    rng, sizes = np.random.default_rng(0), (40, 5000, 70)
    tensors = [rng.normal(1, 1, size=(5, members, size)) for size in sizes]
    samples = [sample(index, torch.from_numpy(five), NEEDS) for index, five in enumerate(tensors)]
    sums = by_scope(
        Sampler(sizes, tensors[0].shape[1], NEEDS, None).measure(samples),
        np.array([[1.0, 0, 0], [1, 0, 0], [0, 1, 0]]),
    )
    found = getattr(statistics, name)(sums)
    for member in range(members):
        joined = np.concatenate(tensors[:2], axis=2)[:, member]
        expected = [EXPECTED[name](*joined), EXPECTED[name](*tensors[2][:, member]), 0]
        np.testing.assert_allclose(found[member], expected, rtol=1e-9)


def test_the_noise_scale_is_clamped_when_gradients_oppose_or_repeat():
    g = torch.ones(1, 4)
    for previous, expected in ((-g, 1000), (g, 1 / 1000)):
        sums = by_scope(
            Sampler([4], len(g), (), None).measure([sample(0, (g, previous, g, g, g), ())]), np.ones((1, 1))
        )
        assert np.exp(statistics.log_noise_scale(sums)) == pytest.approx(expected)


@pytest.mark.parametrize("size", [1, 2, 101])
def test_summaries_match_numpy(size):
    values = np.random.default_rng(0).normal(size=(2, size))
    p10, p25, median, p75, p90 = np.percentile(values, [10, 25, 50, 75, 90], axis=1)
    expected = [norm(values, axis=1), values.mean(1), values.var(1), median, p10, p90, p75 - p25]
    np.testing.assert_allclose(summarise(torch.from_numpy(values), FIELDS).T, expected, atol=1e-12)
