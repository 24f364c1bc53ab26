"""The compiled update of small models, against the same update in torch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.compiler.toolchain import toolchain
from lhopt_env.optim.buckets import Bucket
from lhopt_env.optim.native.bucket import NativeBucket
from lhopt_env.optim.native.library import library

pytestmark = pytest.mark.skipif(library() is None, reason="needs a C compiler")
# Narrower than a vector, of whole and of broken vectors, with a short last block, and with more than four blocks.
SHAPES = [(2, 3), (7, 5), (7, 5), (16, 64), (37, 50), (5, 131), (131, 19), (3, 600), (6, 4, 3, 3), (1,), (33,), (1, 9)]


def start(shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(0.1 * torch.randn(shape, generator=generator)) for shape in shapes]


def correlated(weight, generator):
    """Of low rank but for some noise, and zero in the first column."""
    rows, columns = (torch.randn(size, generator=generator) for size in (len(weight), weight[0].numel()))
    gradient = torch.outer(rows, columns.abs()) + 0.05 * torch.randn(len(rows), len(columns), generator=generator)
    gradient[:, 0] *= len(columns) == 1
    return gradient.view_as(weight)


def push(weights, steps=35, gradient=correlated, **settings):
    optimizer, generator = LHOpt(weights, 200, policy=None, **settings), torch.Generator().manual_seed(1)
    for _ in range(steps):
        for weight in weights:
            weight.grad = gradient(weight, generator).to(weight.dtype)
        optimizer.step()
    return optimizer


def is_native(optimizer):
    return {type(bucket) for bucket in optimizer._core.updater.buckets} == {NativeBucket}


def assert_same_moves(found, expected, shapes=SHAPES, share=3e-3):
    for first, one, other in zip(start(shapes), found, expected, strict=True):
        assert (one - other).norm() < share * (other - first).norm(), first.shape


@pytest.mark.parametrize("settings", [{}, {"weight_decay": 0.5}, {"rule": "adamw"}, {"accumulation": 2, "momentum": 0}])
def test_it_takes_the_steps_and_sees_the_statistics_of_torch_in_float64(settings):
    ours, wide = start(), [nn.Parameter(weight.double()) for weight in start()]
    native, plain = push(ours, **settings), push(wide, **settings)
    assert is_native(native)
    assert not is_native(plain)
    assert_same_moves(ours, wide)
    assert native.history[-1]["observation"] == pytest.approx(plain.history[-1]["observation"], abs=0.03)


def test_each_measurement_is_that_of_a_plain_bucket():
    weights, generator = start(), torch.Generator().manual_seed(2)
    updater = push(weights, 33)._core.updater
    gradients = [correlated(weight, generator) for weight in weights]
    assert {bucket.rule.elementwise for bucket in updater.buckets} == {False, True}
    for bucket in updater.buckets:
        with torch.no_grad():
            for method, arguments in (("sample", (gradients, updater.table, updater.momentum)), ("measure_move", ())):
                found, expected = (getattr(kind, method)(bucket, *arguments) for kind in (NativeBucket, Bucket))
                assert isinstance(found, np.ndarray)
                assert found == pytest.approx(expected.numpy(), rel=1e-3, abs=1e-6)
                assert found.any(0).all()
            move = bucket.weights() - bucket.state["start"]
            bucket.keep(gradients, None), bucket.begin_move(None)
            assert torch.equal(bucket.state["previous"], bucket.gradient(gradients))
            assert torch.equal(bucket.state["start"], bucket.weights())
            assert torch.equal(bucket.state["move"], move)


def test_a_decision_after_an_invalid_step_reads_the_state_that_was_offloaded_and_brought_back():
    observations = []
    for offloaded in (False, True):
        weights = start()
        optimizer = push(weights, 9)
        for state in optimizer.state.values() if offloaded else ():
            state.update({name: tensor.clone() for name, tensor in state.items()})
        weights[0].grad.fill_(torch.nan)
        optimizer.step()
        assert optimizer.history[-1]["step"] == 10
        observations.append(optimizer.history[-1]["observation"])
    assert observations[0] == observations[1]


@pytest.mark.parametrize(("shape", "rest"), [((128, 128), 1), ((512, 64), 1e-3), ((1536, 64), 1e-3)])
def test_the_roots_of_a_gram_matrix_of_rank_one_match_an_eigendecomposition(shape, rest):
    generator, (weight,) = torch.Generator().manual_seed(0), start([shape])
    rows = torch.randn(shape[0], generator=generator) * torch.tensor([1] * 128 + [rest] * (shape[0] - 128))
    gradient = torch.outer(rows, torch.randn(shape[1], generator=generator))
    optimizer = push([weight], 100, lambda *_: gradient, clipping="none")
    grams, roots = (optimizer.state[weight][f"left_{name}"].view(-1, 128, 128).double() for name in ("gram", "root"))
    grams = grams / grams.diagonal(0, 1, 2).mean()
    # The correlations are all 1, less the share of chance.
    diagonal = torch.diag_embed(grams[0].diagonal())
    values, vectors = np.linalg.eigh(grams[0].lerp(diagonal, 1 / (40 * shape[1])).numpy() + 1.5e-4 * np.eye(128))
    expected = vectors * values**-0.5 @ vectors.T
    assert np.linalg.norm(roots[0].numpy() - expected) < 0.02 * np.linalg.norm(expected)
    assert (vectors[:, -1] @ roots[0].numpy() @ vectors[:, -1]) == pytest.approx(values[-1] ** -0.5, rel=0.02)


def test_gradients_and_weights_that_c_cannot_read_are_left_to_torch():
    shapes, steps = [(6, 4, 3, 3), (20, 30)], iter(range(1000))

    def in_another_layout(weight, generator):
        gradient, step = correlated(weight, generator), next(steps)
        if step > 40 and weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        return gradient.mT.contiguous().mT if step % 3 else gradient

    found, expected = start(shapes), start(shapes)
    push(found, gradient=in_another_layout), push(expected)
    assert_same_moves(found, expected, shapes)


def test_autograd_notices_the_update():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer, loss = LHOpt(model, 10), model(torch.ones(4)).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    assert is_native(optimizer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_copy_of_the_optimiser_updates_its_own_weights():
    weights = start()
    optimizer = push(weights, 3)
    (others, twin), before = copy.deepcopy((weights, optimizer)), copy.deepcopy(weights)
    for weight in (*weights, *others):
        weight.grad = torch.ones_like(weight)
    twin.step()
    assert all(map(torch.equal, weights, before))
    optimizer.step()
    assert all(map(torch.equal, weights, others))


def test_without_a_compiler_it_runs_in_torch_and_says_nothing(monkeypatch, tmp_path, recwarn):
    expected, found = start(), start()
    push(expected)
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    monkeypatch.setattr("lhopt_env.optim.native.library.toolchain", toolchain.__wrapped__)
    library.cache_clear()
    try:
        assert not is_native(push(found))
    finally:
        library.cache_clear()
    assert_same_moves(found, expected)
    assert not recwarn.list
