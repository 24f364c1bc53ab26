import math

import pytest
import torch
from torch import nn

from lhopt_env.tasks.job import Job
from lhopt_env.tasks.suites import SUITE_TASKS, WILD_DEVELOPMENT, WILD_TEST
from lhopt_env.tasks.suites.wild import fields, reinforcement

# One process then reads the data and pretrains the networks once.
pytestmark = pytest.mark.xdist_group("wild")


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr("urllib.request.urlopen", lambda url, **_: pytest.skip(f"{url} is not installed"))

    def job(name):
        try:
            return Job(SUITE_TASKS[name](), 0)
        except FileNotFoundError as error:
            pytest.skip(str(error))

    return job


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
