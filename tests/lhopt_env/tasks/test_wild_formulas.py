"""The held-out `wild` jobs against plain versions of their formulas. Nothing here trains them."""

import math
from itertools import pairwise, permutations, product

import pytest
import torch
from scipy.integrate import quad
from scipy.spatial.transform import Rotation
from torch.nn import functional as F

from lhopt_env.tasks.suites.wild import audio, finance, quantum, structured, units, unrolled, vision


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def test_the_crfs_chances_are_the_softmax_of_all_paths_scores():
    model, emissions = structured.ChainCRF().requires_grad_(False), torch.randn(1, 3, 4)
    paths = list(product(range(4), repeat=3))
    scores = [
        model.first[path[0]]
        + emissions[0, range(3), path].sum()
        + sum(model.transitions[pair] for pair in pairwise(path))
        + model.last[path[-1]]
        for path in paths
    ]
    losses = torch.stack([model(emissions, torch.tensor([path])) for path in paths])
    torch.testing.assert_close(-3 * losses, torch.stack(scores).log_softmax(0))


def test_a_pair_of_documents_counts_by_the_ndcg_that_a_swap_would_change():
    def dcg(scores):
        return sum((2 ** grades[d] - 1) / math.log2(2 + rank) for rank, d in enumerate(scores.argsort(descending=True)))

    scores, grades, expected = torch.randn(5), torch.tensor([0.0, 3, 1, 0, 2]), 0
    for better, worse in permutations(range(5), 2):
        if grades[better] > grades[worse]:
            swapped = scores.clone()
            swapped[[better, worse]] = scores[[worse, better]]
            expected += abs(dcg(swapped) - dcg(scores)) / dcg(grades) * F.softplus(scores[worse] - scores[better])
    torch.testing.assert_close(structured.lambda_loss(scores[None], grades[None]), expected)


def test_the_hawkes_loss_integrates_the_intensity():
    def intensity(now):
        past = [(time, kind) for time, kind in zip(times, kinds, strict=True) if time < now]
        return base + sum(branching[kind] * decay[kind] * (decay[kind] * (time - now)).exp() for time, kind in past)

    model, times, kinds = finance.Hawkes().double().requires_grad_(False), [0.3, 0.5, 1.7, 2.0], [2, 0, 2, 5]
    model.log_decay.normal_(std=0.5)
    base, branching, decay = (weight.exp() for weight in model.parameters())
    expected = quad(lambda now: intensity(now).sum().item(), 0, times[-1], points=times)[0]
    expected -= sum(intensity(time)[kind].log().item() for time, kind in zip(times, kinds, strict=True))
    assert model(torch.tensor([times]).double(), torch.tensor([kinds])).item() == pytest.approx(expected / 4)


def test_the_hedgers_loss_at_its_best_threshold_is_the_mean_of_the_worst_costs():
    model = finance.Hedger().requires_grad_(False)
    prices = finance.SPOT + 5 * torch.randn(10, finance.DATES + 1, finance.SHARES)
    model.strategy[-1].weight.zero_()
    model.strategy[-1].bias.fill_(0.25)
    gains = 0.25 * (prices[:, -1] - (1 + model.FEE) * prices[:, 0]).sum(1)
    worst = ((prices[:, -1].amax(1) - finance.SPOT).relu() - model.PREMIUM - gains).topk(2).values
    model.threshold.copy_(worst[1])
    torch.testing.assert_close(model(prices, torch.rand_like(prices[:, 1:])), worst.mean())


def test_the_wave_functions_loss_and_gradient_are_those_of_its_energy(monkeypatch):
    monkeypatch.setattr(quantum, "SPINS", 4)
    monkeypatch.setattr(quantum, "GROUND_ENERGY", -2 / math.sin(math.pi / 8))
    model = quantum.BoltzmannState().double()
    spins = model.spins
    hamiltonian = -(spins * spins.roll(1, 1)).sum(1).diag() - ((spins[:, None] != spins).sum(2) == 1).double()
    state = F.normalize(model.log_amplitude(spins).exp(), dim=0)
    excess = state @ hamiltonian @ state - torch.linalg.eigvalsh(hamiltonian)[0]
    loss = model(torch.linspace(0, 1, 20_000).double())
    torch.testing.assert_close(loss, excess)
    found, expected = (torch.autograd.grad(value, list(model.parameters())) for value in (loss, excess))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


def test_a_camera_turns_points_as_scipy_does():
    quaternions, translations, points = torch.randn(5, 4), torch.randn(5, 3) + 6, torch.randn(5, 3)
    seen = torch.from_numpy(Rotation.from_quat(quaternions.numpy()).apply(points.numpy())).float() + translations
    found = vision.Reconstruction(quaternions, translations, points).project(torch.arange(5), torch.arange(5))
    torch.testing.assert_close(found / vision.FOCAL_LENGTH, seen[:, :2] / seen[:, 2:])


def test_routing_favours_the_class_whose_votes_agree():
    votes = torch.zeros(1, 2, 3, 2)
    votes[0, 0, :, 0], votes[0, 1, :, 0] = torch.tensor([1.0, 1, 1]), torch.tensor([1.0, 1, -1])
    assert units.CapsuleNet().route(votes)[0, 0, 0] > units.squash(votes.sum(2) / 2)[0, 0, 0]


def test_the_quantiser_passes_gradients_to_its_step_and_to_values_in_range():
    quantiser, x = units.Quantiser(-2, 1, magnitude=0.25, count=4), torch.tensor([-3, -0.4, 0.2, 2], requires_grad=True)
    (rounded := quantiser(x)).sum().backward()
    assert rounded.tolist() == [-1, -0.5, 0, 0.5]
    assert x.grad.tolist() == [0, 1, 1, 0]
    assert quantiser.step.grad.item() == pytest.approx((-2 + (-1 + 0.8) + (0 - 0.4) + 1) / 2)


def test_a_cell_sees_itself_and_its_sobel_gradients():
    state, sobel = torch.randn(1, 49, 1), torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]]) / 8
    kernels = torch.stack([F.pad(torch.ones(1, 1), [1] * 4), sobel, sobel.T])[:, None]
    expected = F.conv2d(state.view(1, 1, 7, 7), kernels, padding=1).flatten(2).mT
    torch.testing.assert_close(unrolled.Automaton(torch.zeros(49)).perceive(state), expected)


def test_maml_differentiates_through_each_waves_own_step():
    def error(weights, x, y):
        first, second, last = (weights[index : index + 2] for index in (0, 2, 4))
        return F.mse_loss(F.linear(F.linear(F.linear(x, *first).relu(), *second).relu(), *last), y)

    model, (x, y), expected = unrolled.MAML(), torch.randn(2, 3, 20, 1), 0
    weights = list(model.parameters())
    for inputs, targets in zip(x, y, strict=True):
        slopes = torch.autograd.grad(error(weights, inputs[:10], targets[:10]), weights, create_graph=True)
        adapted = [weight - 0.01 * slope for weight, slope in zip(weights, slopes, strict=True)]
        expected += error(adapted, inputs[10:], targets[10:]) / 3
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (model(x, y), expected)))


def test_the_synthesiser_plays_the_pitch_that_it_is_given():
    model, cycles = audio.Synthesiser().requires_grad_(False), 8
    model.decoder[-1].bias[1] = 10
    model.decoder[-1].bias[2:] = -10
    sound = model.play(torch.tensor([[math.log2(cycles / audio.SAMPLES / audio.LOWEST), 0.5]]))
    assert torch.fft.rfft(sound).abs().argmax() == cycles
    assert audio.spectral_loss(sound, -sound) == 0
