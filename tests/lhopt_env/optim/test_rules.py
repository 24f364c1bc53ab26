"""Each rule against its twin in torch.optim."""

import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.params import Param
from lhopt_env.optim.rules.muon import orthogonalise
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.policy.settings import RULE_NAMES
from lhopt_env.tasks.job import Job

SAME = {"lr": 0.01, "weight_decay": 0.1}
TWIN = {"shape": "constant", "scale_free": False, "adam_eps": 1e-8, "momentum": 0.9, "adam_beta_two": 0.99, **SAME}
CLIPPERS = {
    "none": lambda parameters: None,
    "norm": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.05),
    "value": lambda parameters: nn.utils.clip_grad_value_(parameters, 0.05),
}


def twins(rule, model):
    if rule == "sgd":
        return [torch.optim.SGD(model.parameters(), momentum=0.9, **SAME)]
    hidden = [model[0].weight, model[2].weight] if rule == "muon" else []
    rest = [p for p in model.parameters() if all(p is not h for h in hidden)]
    muon = [torch.optim.Muon(hidden, momentum=0.9, adjust_lr_fn="match_rms_adamw", **SAME)] if hidden else []
    return [torch.optim.AdamW(rest, betas=(0.9, 0.99), **SAME), *muon]


def weights(job):
    return nn.utils.parameters_to_vector(job.model.parameters()).detach()


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("clipping", CLIPPERS)
@pytest.mark.parametrize("rule", ["adamw", "sgd", "muon"])
def test_a_rule_follows_its_twin(make_task, rule, clipping, accumulation):
    ours, theirs, steps = Job(make_task(), 0), Job(make_task(), 0), 20
    start, stock = weights(ours), twins(rule, theirs.model)
    settings = {"clipping": clipping, "grad_norm_clip": 0.05, "accumulation": accumulation, "muon_dtype": "bfloat16"}
    optimizer = LHOpt(ours.model, steps, policy=None, rule=rule, **settings, **TWIN)
    for _ in range(steps):
        ours.loss(ours.next_batch()).backward()
        optimizer.step()
        optimizer.zero_grad()
    for done in range(0, steps, accumulation):
        count = min(accumulation, steps - done)
        for _ in range(count):
            (theirs.loss(theirs.next_batch()) / count).backward()
        CLIPPERS[clipping](theirs.model.parameters())
        for twin in stock:
            twin.step()
            twin.zero_grad()
    # In bfloat16 one last-bit difference in a gradient changes an update by a percent.
    tolerance = 0.02 if rule == "muon" else 1e-4
    assert (weights(ours) - weights(theirs)).norm() < tolerance * (weights(theirs) - start).norm()


@pytest.mark.parametrize("members", [1, 2])
def test_adam_stays_unbiased_when_its_betas_move(members):
    """One member takes the fused kernel, and two take the plain path."""
    param = Param(torch.zeros(members, 5), (5,), "vector")
    settings = OptimSettings(
        actions=("momentum", "adam-beta-two"), tensor_actions=(), clipping="none", **TWIN | {"weight_decay": 0.0}
    )
    optimizer, every = InnerOptimizer([param], members, 100, settings), np.ones(members, dtype=bool)
    optimizer.start(every)
    for step in range(10):
        optimizer.step([torch.full((members, 5), 3.0)], None, every)
        optimizer.decide(np.full((members, 2), 0.25 if step < 6 else -0.25), every)
    # Under a constant gradient, correct averages make every step exactly the rate.
    torch.testing.assert_close(param.weight, torch.full((members, 5), -0.1))


def test_relative_clipping_caps_a_spike_at_a_multiple_of_the_running_norm():
    weight = nn.Parameter(torch.zeros(4))
    settings = TWIN | {"momentum": 0.0, "weight_decay": 0.0, "lr": 1.0}
    optimizer = LHOpt([weight], 100, policy=None, rule="sgd", grad_norm_clip=1.5, **settings)
    for size in (1.0, 1.0, 1.0, 1e30):
        weight.grad = torch.full((4,), size)
        optimizer.step()
    assert optimizer.skipped_steps == 0
    torch.testing.assert_close(weight.detach(), torch.full((4,), -4.5))


@pytest.mark.parametrize("shape", [(8, 20), (20, 8)])
def test_orthogonalising_keeps_singular_vectors_and_evens_the_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    inner = left.T @ orthogonalise(matrix[None], None)[0] @ right.T
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-4, rtol=0)
    assert inner.diag().min() > 0.6
    assert inner.diag().max() < 1.25


@pytest.mark.parametrize("rule", RULE_NAMES)
def test_a_member_that_does_not_update_is_untouched_bit_for_bit(rule):
    generator = torch.Generator().manual_seed(0)
    params = [Param(torch.randn(2, 24, generator=generator), (4, 6), role) for role in ("hidden", "head", "vector")]
    optimizer, every = InnerOptimizer(params, 2, 1000, OptimSettings(rule=rule)), np.ones(2, dtype=bool)
    optimizer.start(every)

    def gradients():
        return [torch.randn(2, 24, generator=generator) for _ in params]

    def row(member):
        return torch.cat([t[member].flatten() for s in params for t in (s.weight, *s.state.values())])

    for _ in range(4):
        optimizer.step(gradients(), None, every)
    before, bad = (row(0), row(1), optimizer.statistics.sampler.state.sums[1].copy()), gradients()
    bad[1][1, 3] = float("inf")
    assert optimizer.step(bad, None, every).tolist() == [True, False]
    assert not torch.equal(row(0), before[0])
    assert torch.equal(row(1), before[1])
    assert np.array_equal(optimizer.statistics.sampler.state.sums[1], before[2])
