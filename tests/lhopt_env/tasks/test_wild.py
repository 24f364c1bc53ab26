import math

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline
from torch import nn

from lhopt_env.tasks.job import Job
from lhopt_env.tasks.suites import WILD_DEVELOPMENT, WILD_TEST
from lhopt_env.tasks.suites.wild import fields, geometric, probabilistic, reinforcement, scientific, sequences

# One process then reads the data and pretrains the networks once.
pytestmark = pytest.mark.xdist_group("wild")


@pytest.fixture
def start(suite_task):
    return lambda name: Job(suite_task(name), 0)


@pytest.mark.parametrize("name", [*WILD_DEVELOPMENT, *WILD_TEST])
def test_a_few_steps_lower_a_positive_and_repeatable_validation_loss(name, start):
    before = torch.get_rng_state()
    job = start(name)
    optimizer, first = torch.optim.Adam(job.model.parameters(), 2e-3), job.validate()
    with job.randomness:
        for _ in range(16):
            job.loss(job.next_batch()).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert job.task.name == name
    assert 0 < job.validate() == job.validate() < first < math.inf
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("name", "part"), [("wild-lora", ".lora_"), ("wild-prompt", "prompt"), ("wild-distillation", "student.")]
)
def test_the_pretrained_network_is_frozen(name, part, start):
    weights = dict(start(name).model.named_parameters())
    assert all(weight.requires_grad == (part in key) for key, weight in weights.items())


def test_the_physics_loss_is_zero_for_a_known_solution_of_burgers_equation():
    class Front(nn.Module):
        def forward(self, points):
            return 0.5 - 0.3 * torch.tanh(0.3 * 5 * (points[:, :1] - 0.5 * points[:, 1:]))

    model, points = fields.Burgers(), torch.rand(50, 2, generator=torch.Generator().manual_seed(0))
    model.solution = Front()
    assert model(points, points, Front()(points)) < 1e-12


def test_the_policy_gradient_is_zero_for_no_advantage_and_its_loss_is_the_mean_cost(monkeypatch):
    torch.manual_seed(0)
    model = reinforcement.Reinforce()
    states, actions, costs = model.roll_out(torch.randn(64, 4))
    torch.testing.assert_close(costs[:-1], states[1:].norm(dim=2))
    monkeypatch.setattr(model, "roll_out", lambda _: [states, actions, torch.full_like(costs, 3.0)])
    (loss := model(states[0])).backward()
    assert loss == 3
    assert not any(weight.grad.any() for weight in model.parameters())


def test_the_halves_have_their_sizes():
    assert (len(WILD_DEVELOPMENT), len(WILD_TEST), len({*WILD_DEVELOPMENT, *WILD_TEST})) == (33, 12, 45)


def test_the_long_job_never_repeats_a_row_in_its_budget_sweep(start):
    task = start("wild-long").task
    assert len(task.train) >= 8 * task.steps == 240_000


def shaken(model):
    """In float64 and away from its start, where zeros and identities would hide a mistake."""
    for weight in model.double().parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.fixture
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def test_a_flows_step_reports_the_log_determinant_of_its_jacobian(seeded):
    step, x = shaken(probabilistic.GlowStep(torch.randn(32, 5))), torch.randn(1, 5).double()
    jacobian = torch.autograd.functional.jacobian(lambda x: step(x)[0], x).view(5, 5)
    torch.testing.assert_close(step(x)[1][0], jacobian.slogdet().logabsdet)


def test_the_gaussian_process_bound_is_the_exact_evidence_at_the_exact_posterior(seeded):
    x, y, scale = 2 * torch.randn(6, 2), torch.randn(6), math.log(2)
    model = probabilistic.SparseGP(x, size=6).requires_grad_(False)
    prior, noise = scale * torch.exp(-torch.cdist(x / scale, x / scale).square() / 2), scale + 1e-4
    factor = torch.linalg.cholesky(prior)
    covariance = (torch.eye(6) + factor.T @ factor / noise).inverse()
    model.variational_mean.copy_(covariance @ factor.T @ y / noise)
    model.variational_root.copy_(torch.linalg.cholesky(covariance))
    evidence = torch.distributions.MultivariateNormal(torch.zeros(6), prior + noise * torch.eye(6)).log_prob(y)
    assert model(x, y).item() == pytest.approx(-evidence.item() / 6, rel=1e-3)
    model.inducing_points.fill_(math.nan)
    assert model(x, y).isnan()


def test_the_cox_loss_compares_each_event_with_those_still_at_risk():
    hazards, durations, events = torch.tensor([[1.0, 2, 3, 4], [2, 4, 1, 3], [1, 1, 1, 0]])
    expected = -math.log(3 / 10 * 1 / 7 * 2 / 2) / 3
    assert probabilistic.cox_loss(hazards.log(), durations, events).item() == pytest.approx(expected)


def test_splats_are_blended_from_front_to_back(seeded):
    model, point = shaken(geometric.Splats()).requires_grad_(False), torch.tensor([0.1, -0.3]).double()
    colour, clear = 0, 1
    for mean, log_scales, angle, opacity, own in zip(*model.parameters(), strict=True):
        turn = torch.tensor([[angle.cos(), -angle.sin()], [angle.sin(), angle.cos()]])
        covariance = turn @ (2 * log_scales).exp().diag() @ turn.T
        alpha = 0.99 * opacity.sigmoid() * (-(point - mean) @ covariance.inverse() @ (point - mean) / 2).exp()
        colour, clear = colour + clear * alpha * own.sigmoid(), clear * (1 - alpha)
    torch.testing.assert_close(model.render(point[None])[0], colour)


def test_the_state_space_layer_equals_its_recurrence(seeded):
    layer, x = shaken(sequences.S4D(3, 4)), torch.randn(2, 3, 9).double()
    poles, state, outputs = torch.complex(-layer.log_A_real.exp(), layer.A_imag), 0, []
    decay = (poles * layer.log_dt.exp()[:, None]).exp()
    for now in x.unbind(2):
        state = decay * state + (decay - 1) / poles * now[:, :, None]
        outputs.append(2 * (torch.view_as_complex(layer.C) * state).sum(2).real + layer.D * now)
    torch.testing.assert_close(layer(x), torch.stack(outputs, dim=2))


def test_a_spike_is_a_step_with_a_surrogate_slope():
    excess = torch.tensor([-0.04, 0, 0.12], requires_grad=True)
    (spikes := sequences.Spike.apply(excess)).sum().backward()
    assert spikes.tolist() == [0, 0, 1]
    assert excess.grad.tolist() == pytest.approx([1 / 4, 1, 1 / 16])


def test_runge_kutta_has_the_first_five_terms_of_the_exponential():
    assert scientific.runge_kutta(lambda x: x, 1.0, 0.5) == pytest.approx(1 + 1 / 2 + 1 / 8 + 1 / 48 + 1 / 384)


def test_the_operators_targets_solve_burgers_equation():
    angles = np.linspace(0, 2 * np.pi, 512, endpoint=False)
    start = (np.sin(angles) + 0.3 * np.cos(2 * angles))[None]
    first, before, u, after = (scientific.solve_burgers(start, 0.15, time)[0] for time in (0, 0.499, 0.5, 0.501))
    left, right, step = np.roll(u, 1), np.roll(u, -1), angles[1]
    change = 0.15 * (left - 2 * u + right) / step**2 - u * (right - left) / (2 * step)
    np.testing.assert_allclose(first, start[0], atol=1e-8)
    np.testing.assert_allclose((after - before) / 0.002, change, atol=2e-3)


def test_the_forces_in_the_data_are_minus_the_gradient_of_its_energies():
    rng = np.random.default_rng(0)
    species, (positions, move) = rng.integers(3, size=(4, 5)), rng.normal(size=(2, 4, 5, 3))
    ahead, behind = (scientific.morse(species, positions + sign * 1e-6 * move)[0] for sign in (1, -1))
    work = (scientific.morse(species, positions)[1] * move).sum((1, 2))
    np.testing.assert_allclose((behind - ahead) / 2e-6, work, rtol=1e-5)


def test_the_splines_are_scipys():
    layer, x = scientific.KANLayer(1, 1), torch.linspace(-0.999, 0.999, 41)
    expected = BSpline.design_matrix(x.numpy(), layer.knots.numpy(), 3).toarray()
    np.testing.assert_allclose(layer.splines(x[:, None])[:, 0], expected, atol=1e-5)
