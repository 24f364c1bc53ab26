import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.optim.control.clock import LONGEST_WINDOW, Clock, Windows
from lhopt_env.optim.heuristics.pretrained import structure
from lhopt_env.optim.params import model_params
from lhopt_env.optim.settings import OptimSettings
from lhopt_env.policy.actions import ALIASES, PREFIXES
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.models import TransformerLM


def with_dropout():
    return nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.1), nn.Tanh(), nn.Linear(12, 2), nn.Dropout(0.1))


class Always:
    def __init__(self, move, **settings):
        self.settings, self.move = settings, move

    def act(self, observation):
        return np.array([self.move])


@pytest.mark.parametrize("scope", ["", "-hidden", "-head"])
@pytest.mark.parametrize("prefix", sorted({*PREFIXES, *ALIASES} - {"gradient-accumulation"}))
def test_each_prefix_moves_its_value_and_changes_the_run(make_task, play, prefix, scope):
    name = prefix + scope
    settings = {"actions": [name], "decisions": 3, "grad_norm_clip": 0.5, "adam_eps": 0.1, "weight_decay": 0.1}
    env = gym.make("LHOpt-v0", task=make_task(model=with_dropout, steps=16), lr=0.01, **settings)
    neutral, moved = play(env)[2], play(env, actions=lambda _: env.unwrapped.neutral_action + 1)[2]
    first, second = (info["hyperparameters"][name] for info in moved[:2])
    if "momentum" in prefix or "beta" in prefix:
        first, second = 1 - first, 1 - second
    factors = {"lr": 1.5 if scope else 1.25, "adam-eps": 4, "weight-decay": 1.5}
    assert second / first == pytest.approx(factors.get(prefix, 4 / 3))
    assert neutral[-1]["hyperparameters"] == neutral[0]["hyperparameters"]
    assert moved[-1]["validation_loss"] != neutral[-1]["validation_loss"]


@pytest.mark.parametrize(("scope", "inside"), [("hidden", [0, 2]), ("head", [4]), ("vector", [1, 3, 5]), ("2", [2, 3])])
def test_a_scoped_rate_moves_its_scope_alone(make_task, scope, inside):
    changes = []
    for move in (0.0, np.log(1.5)):
        job = Job(make_task(), 0)
        optimizer = LHOpt(job.model, 66, policy=Always(move, actions=[f"lr-{scope}"]), lr=0.01)
        for _ in range(3):
            before = [p.detach().clone() for p in job.model.parameters()]
            optimizer.zero_grad()
            job.loss(job.next_batch()).backward()
            optimizer.step()
        changes.append([(p - b).norm().item() for p, b in zip(job.model.parameters(), before, strict=True)])
    np.testing.assert_allclose(np.divide(*changes[::-1]), [1.5 if i in inside else 1 for i in range(6)], rtol=1e-3)


def test_accumulation_stays_between_1_and_64_and_answers_at_once_from_its_bounds(make_task, play):
    env = gym.make("LHOpt-v0", task=make_task(steps=200), actions=["gradient-accumulation"], decisions=12)
    infos = play(env, actions=lambda k: [0 if k < 2 or k == 11 else 2])[2]
    assert [i["hyperparameters"]["gradient-accumulation"] for i in infos] == [
        1,
        1,
        1,
        2,
        4,
        8,
        16,
        32,
        64,
        64,
        64,
        64,
        32,
    ]


@pytest.mark.parametrize(("accumulation", "steps", "updates"), [(1, 20, 20), (4, 49, 13), (7, 64, 10)])
def test_updates_use_up_the_budget(make_task, play, accumulation, steps, updates):
    env = gym.make("LHOpt-v2", task=make_task(steps=100), update_cost=4, accumulation=accumulation, decisions=5)
    infos = play(env)[2]
    assert (len(infos), infos[-1]["steps"], infos[-1]["updates"]) == (6, steps, updates)


def test_the_clock_covers_any_budget():
    rng = np.random.default_rng(0)
    for budget in (2, 3, 33, 34, 66, *np.exp(rng.uniform(4, 14, 40)).astype(int)):
        clock = Windows(budget, OptimSettings(clock="quadratic"))
        lengths = np.diff(clock.ends, prepend=0)
        assert clock.ends[-1] == budget
        assert 1 <= lengths.min() <= lengths.max() <= LONGEST_WINDOW
        assert clock.decisions >= min(32, budget - 1)
        assert Windows(budget, OptimSettings(decisions=7)).decisions == min(7, budget - 1)
    assert Windows(10_000, OptimSettings(clock="quadratic")).ends[5] < 0.04 * 10_000


def test_the_base_shape():
    clock = Clock(6, 1000, OptimSettings(warmup=0.02, decay=0.8))
    clock.state.steps[:] = [1, 10, 20, 201, 601, 1000]
    factors = clock.schedule()
    np.testing.assert_allclose(factors, [0.05, 0.5, 1, 1, 0.5, 1 / 800])


@pytest.mark.parametrize("tied", [False, True])
def test_roles_in_a_transformer(tied):
    roles = {param.names[0]: param.role for param in model_params(TransformerLM(20, 4, 8, 1, tied=tied))}
    assert roles["embedding.weight"] == roles["position.weight"] == "embedding"
    assert roles["blocks.0.qkv.weight"] == roles["blocks.0.feed.2.weight"] == "hidden"
    assert roles["norm.weight"] == roles["blocks.0.qkv.bias"] == "vector"
    assert roles.get("head.weight") == (None if tied else "head")


def test_structure_is_one_for_random_matrices_and_follows_the_singular_values():
    generator = torch.Generator().manual_seed(0)
    assert structure(torch.rand(1, 100, 300, generator=generator)) == pytest.approx(1, abs=0.03)
    matrix = torch.randn(40, 4, generator=generator) @ torch.randn(4, 60, generator=generator)
    values = np.linalg.svd((matrix - matrix.mean()).numpy(), compute_uv=False)
    assert structure(matrix[None]) == pytest.approx((values**4).sum() / (values**2).sum() ** 2 * 2400 / 101, rel=1e-4)


@pytest.mark.parametrize("trained", [False, True])
def test_no_policy_can_raise_a_pretrained_models_rate_past_the_ceiling(trained):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1))
    if trained:
        model[0].weight.data += 0.02 * torch.randn(64, 4) @ torch.randn(4, 64)
    rms = model[0].weight.square().mean().sqrt().item()
    optimizer = LHOpt(model, 66, policy=Always(0.5, actions=["lr"], protect_pretrained=True))
    for _ in range(20):
        optimizer.zero_grad()
        model(torch.randn(4, 64)).square().mean().backward()
        optimizer.step()
    assert (optimizer.hyperparameters["lr"] < rms / 20) == trained


def test_in_a_pretrained_model_new_parts_start_higher_and_trained_ones_keep_their_decay():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 256), nn.Linear(256, 32), nn.Linear(32, 16)).double()
    for layer in model[:2]:
        layer.weight.data = 0.02 * (torch.randn(len(layer.weight), 4) @ torch.randn(4, 64)).double()
    policy = Always(0.4, actions=["weight-decay"], protect_pretrained=True, shape="constant")
    optimizer = LHOpt(model, 66, policy=policy)
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.randint(64, (4,))).square().mean().backward()
        optimizer.step()
    # With next to no gradient and no momentum, an update is the decay alone.
    before = [layer.weight.detach().clone() for layer in model]
    for parameter in model.parameters():
        parameter.grad.fill_(1e-30)
        optimizer.state[parameter]["momentum"].zero_()
    optimizer.step()
    table, trained, adapter, head = (
        1 - (m.weight.norm() / w.norm()).item() for m, w in zip(model, before, strict=True)
    )
    raised = np.exp(0.4 * 5)
    assert [table / trained, adapter / trained, head / trained] == pytest.approx(
        [1 / 4, 8 * raised, 32 * raised], rel=0.01
    )


def test_a_head_inside_a_part_is_found_before_the_last_matrix():
    model = nn.ModuleDict({"net": nn.ModuleDict({"head": nn.Linear(4, 4)}), "expert": nn.Linear(4, 4)})
    assert [param.role for param in model_params(model)][::2] == ["head", "hidden"]


def test_a_random_looking_matrix_is_new_only_as_an_adapter_or_after_the_trained_ones():
    torch.manual_seed(0)
    shapes = {"value": (64, 64), "adapter": (64, 8), "trained": (64, 256), "new": (64, 64), "head": (64, 1)}
    model = nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
    model.trained.weight.data = 0.02 * torch.randn(256, 4) @ torch.randn(4, 64)

    def starts(steps):
        return LHOpt(model, steps, policy=None, protect_pretrained=True)._core.hyper.values["lr"][0]

    def highest(steps):
        return LHOpt(model, steps, policy=None, protect_pretrained=True)._core.states["pretrained"].ceilings[0, 0]

    ceiling = highest(100)
    assert starts(100) / starts(100)[0] == pytest.approx([1, 8, 1, 8, 8])
    assert highest(1600) == pytest.approx(highest(100) / 2)
    # Small weights of its own hold a new matrix back.
    nn.init.constant_(model.head.weight, 8 * ceiling)
    assert starts(100)[-1] / starts(100)[0] == pytest.approx(2)


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ({}, 1),
        ({"update_cost": 0.3}, 1),
        ({"update_cost": 4}, 4),
        ({"update_cost": 500}, 64),
        ({"update_cost": 4, "accumulation": 1}, 1),
    ],
)
def test_the_accumulation_starts_at_the_cost_of_an_update(settings, start):
    weight = nn.Parameter(torch.ones(3))
    optimizer, moved = LHOpt([weight], 10_000, policy=None, **settings), []
    for _ in range(start):
        weight.grad = torch.ones(3)
        optimizer.step()
        moved.append(bool(weight[0] != 1))
    assert moved == [False] * (start - 1) + [True]
