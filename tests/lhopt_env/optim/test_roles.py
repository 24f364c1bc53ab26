"""Every set of roles trains, whether the others are missing or frozen."""

from itertools import combinations, product

import pytest
import torch
from torch import nn

from lhopt_env import LHOpt

ROLES = ("hidden", "embedding", "head", "vector")
SUBSETS = [subset for size in range(1, 5) for subset in combinations(ROLES, size)]
STEPS = 80


class Parts(nn.Module):
    """Each role is a linear fit to a target of its own, so the best loss is zero whichever are there."""

    def __init__(self, roles, zeros):
        super().__init__()
        shapes = {"embedding": (12, 8), "hidden": (10, 8), "head": (6, 8), "vector": (8,)}
        self.targets = {}
        for role in roles:
            size = 1 if role == "embedding" and not zeros else 0.2
            start = torch.randn(shapes[role]) * size * (not zeros)
            self.targets[role] = start + torch.randn(shapes[role]) * size / 2
            self.add_module(role, nn.Embedding(12, 8) if role == "embedding" else nn.Module())
            self.get_submodule(role).weight = nn.Parameter(start)
        if "hidden" in roles and "head" not in roles:
            # With no head, the last matrix would count as one.
            self.head = nn.Linear(8, 6, bias=False).requires_grad_(False)

    def errors(self, roles, x):
        return [((self.get_submodule(role).weight - self.targets[role]) @ x).square().mean() for role in roles]


def left_after_training(rule, learning, present, zeros=False):
    torch.manual_seed(0)
    model = Parts(present, zeros)
    for role in set(present) - set(learning):
        model.get_submodule(role).requires_grad_(False)
    first, optimizer = sum(model.errors(learning, torch.eye(8))).item(), LHOpt(model, STEPS, rule=rule)
    for x in torch.randn(STEPS, 8, 16):
        sum(model.errors(learning, x)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return sum(model.errors(learning, torch.eye(8))).item() / first


def cases():
    """With the other rules, the sets of two and three roles are left to the slow tests."""
    for rule, roles in product(("shampoo", "muon", "adamw"), SUBSETS):
        marks = [pytest.mark.slow] * (rule != "shampoo" and len(roles) in (2, 3))
        yield pytest.param(rule, roles, marks=marks, id=f"{'+'.join(roles)}-{rule}")


@pytest.mark.parametrize(("rule", "roles"), list(cases()))
def test_every_set_of_roles_trains(rule, roles):
    assert left_after_training(rule, roles, present=roles) < 0.05
    assert left_after_training(rule, roles, present=ROLES) < 0.05
    assert left_after_training(rule, roles, present=roles, zeros=True) < 0.05
