"""Stacked parameters, stacks of matrices, sparse tables and quantised weights."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lhopt_env import LHOpt

RULES = ["adamw", "muon", "shampoo"]


def push(parameters, rule, gradients, steps=14, **settings):
    optimizer, generator = LHOpt(parameters, 66, policy=None, rule=rule, lr=0.01, **settings), torch.Generator()
    for step in range(steps):
        for parameter, gradient in zip(parameters, gradients(step, generator.manual_seed(step)), strict=True):
            parameter.grad = gradient
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("rule", RULES)
def test_stacking_changes_no_update_even_where_a_gradient_is_missing(rule, monkeypatch):
    def gradients(step, generator):
        return [None if step % 3 == index else torch.randn(6, 5, generator=generator) for index in range(5)]

    results = []
    for most in (10**6, 1):
        monkeypatch.setattr("lhopt_env.optim.layout.MOST_WEIGHTS", most)
        weights = [nn.Parameter(torch.full((6, 5), 0.1)) for _ in range(5)]
        results.append((weights, push(weights, rule, gradients).history[-1]["observation"]))
    torch.testing.assert_close(results[0][0], results[1][0])
    assert results[0][1] == pytest.approx(results[1][1], abs=1e-4)


@pytest.mark.parametrize("rule", RULES)
def test_a_stack_of_experts_trains_as_separate_matrices_do(rule):
    start = torch.randn(3, 16, 24, generator=torch.Generator().manual_seed(0)) / 5
    stacked, apart, head = [nn.Parameter(start.clone())], [nn.Parameter(w.clone()) for w in start], torch.ones(2, 2)
    # A decay that follows the size of the weights takes a stack's as a whole.
    decay = {"weight_decay": 0.05}
    push(
        [*stacked, nn.Parameter(head.clone())], rule, lambda _, g: [torch.randn(3, 16, 24, generator=g), None], **decay
    )
    push([*apart, nn.Parameter(head.clone())], rule, lambda _, g: [*torch.randn(3, 16, 24, generator=g), None], **decay)
    torch.testing.assert_close(stacked[0], torch.stack(apart), atol=1e-4, rtol=0)


class Touched(TorchDispatchMode):
    """The most values that one operator made, and the number of operators."""

    largest = count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, self.count = function(*args, **(kwargs or {})), self.count + 1
        if isinstance(result, torch.Tensor) and not result.is_sparse and "index_copy" not in str(function):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_sparse_table_follows_sparse_adam_and_only_its_rows_are_touched(accumulation):
    torch.manual_seed(0)
    ours = nn.Embedding(5000, 4, sparse=True)
    theirs = nn.Embedding.from_pretrained(ours.weight.detach().clone(), freeze=False, sparse=True)
    settings = {"shape": "constant", "clipping": "none", "scale_free": False, "adam_eps": 1e-12, "weight_decay": 0}
    # At a decision, the trackers of net moves read a sketch of the whole table.
    settings |= {"tensor_observers": ["cosine-gradient-weights"]}
    optimizer = LHOpt(ours, 60, policy=None, rule="shampoo", lr=0.01, accumulation=accumulation, **settings)
    twin, touched = torch.optim.SparseAdam(theirs.parameters(), 0.01, (0.9, 0.99), 1e-12), Touched()
    for step, rows in enumerate(torch.randint(30, (18, 8))):
        for table in (ours, theirs):
            table(rows).square().sum().backward()
        with touched if step else Touched():
            optimizer.step()
        optimizer.zero_grad()
        if step == 7:
            optimizer.load_state_dict(optimizer.state_dict())
            touched, before = Touched(), touched
        if step == 8:
            touched = before
        if (step + 1) % accumulation == 0:
            twin.step()
            twin.zero_grad()
    torch.testing.assert_close(ours.weight, theirs.weight)
    assert touched.largest < 1000
    assert optimizer.history[-1]["observation"]["tensor-0/cosine-gradient-weights"] > 0.3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_operations_of_a_step_do_not_grow_with_the_depth(dtype):
    counts = []
    for depth in (2, 16):
        blocks = (part for _ in range(depth) for part in (nn.Linear(8, 8), nn.BatchNorm1d(8)))
        model, touched = nn.Sequential(*blocks, nn.Linear(8, 2)).to(dtype), Touched()
        optimizer = LHOpt(model, 2000)
        for step in range(24):
            model(torch.randn(4, 8).to(dtype)).square().mean().backward()
            with touched if step else Touched():
                optimizer.step()
        counts.append(touched.count)
    assert counts[1] < 1.05 * counts[0]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("as_model", [False, True])
def test_frozen_quantised_parameters_are_left_alone(dtype, as_model):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 2))
    model[1].packed = nn.Parameter(torch.ones(32, 32).to(dtype), requires_grad=False)
    optimizer, before = LHOpt(model if as_model else model.parameters(), 20), model[0].weight.clone()
    for _ in range(5):
        optimizer.load_state_dict(optimizer.state_dict())
        model(torch.randn(4, 32)).square().mean().backward()
        optimizer.step()
    assert not torch.equal(model[0].weight, before)
    assert model[1].packed.dtype == dtype
    assert torch.equal(model[1].packed.float(), torch.ones(32, 32))


@pytest.mark.parametrize("rule", RULES)
def test_autocast_around_the_step_changes_nothing(rule):
    results = []
    for enabled in (False, True):
        weights = [nn.Parameter(torch.full((6, 5), 0.1)) for _ in range(2)]
        with torch.autocast("cpu", torch.bfloat16, enabled):
            history = push(weights, rule, lambda _, generator: torch.randn(2, 6, 5, generator=generator)).history
        results.append((torch.stack(weights).tolist(), history))
    assert results[0] == results[1]


@pytest.mark.parametrize("rule", RULES)
def test_a_tensor_that_is_too_large_to_keep_a_workspace_for_takes_the_same_steps(rule, monkeypatch):
    results = []
    monkeypatch.setattr("lhopt_env.optim.grouping.SMALL_MODEL", 0)
    for most in (10**6, 10):
        for module in ("layout", "grouping"):
            monkeypatch.setattr(f"lhopt_env.optim.{module}.MOST_WEIGHTS", most)
        weights = [nn.Parameter(torch.full(shape, 0.1)) for shape in ((6, 5), (2, 2), (3, 2))]
        optimizer = push(weights, rule, lambda _, g, ws=weights: [torch.randn(w.shape, generator=g) for w in ws])
        results.append(weights)
    torch.testing.assert_close(*results)
    assert min(bucket.u.untyped_storage().nbytes() for bucket in optimizer._core.updater.buckets) == 0


@pytest.mark.parametrize("added", [(190, 500), (500, 500)], ids=["other sketches", "other blocks too"])
def test_a_group_that_changes_the_layout_of_the_state_is_added_and_resumes(added):
    def fit(weights, optimizer, steps):
        for step in steps:
            torch.manual_seed(step)
            for weight in weights:
                weight.grad = weight.detach() + 0.01 * torch.randn_like(weight)
            optimizer.step()

    weights = [nn.Parameter(torch.full(shape, 0.1)) for shape in ((140, 140), (300, 300), added)]
    optimizer = LHOpt(weights[:2], 40)
    fit(weights[:2], optimizer, range(7))
    optimizer.add_param_group({"params": weights[2:]})
    sizes = [weight.norm() for weight in weights]
    fit(weights, optimizer, range(7, 12))
    assert all(weight.norm() < size for weight, size in zip(weights, sizes, strict=True))
    others = [nn.Parameter(weight.detach().clone()) for weight in weights]
    resumed = LHOpt([{"params": others[:2]}, {"params": others[2:]}], 40)
    resumed.load_state_dict(optimizer.state_dict())
    fit(weights, optimizer, range(12, 15)), fit(others, resumed, range(12, 15))
    assert all(map(torch.equal, weights, others))


def test_a_model_may_be_cast_to_16_bits_and_back_on_the_way():
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 1))
        optimizer = LHOpt(model, 60, policy=None, lr=0.01)
        for step, x in enumerate(torch.randn(40, 32, 6)):
            x = x.to(dtype if 10 <= step < 25 else torch.float32)
            (model.to(x.dtype)(x) - x[:, :1]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        found.append(nn.utils.parameters_to_vector(model.parameters()))
    torch.testing.assert_close(*found, atol=0.01, rtol=0)


def test_a_sketch_reads_the_cosines_of_a_large_model():
    weight, steady = nn.Parameter(torch.randn(1000, 400)), torch.randn(1000, 400)
    noisy = lambda _, generator: [steady + torch.randn(1000, 400, generator=generator)]  # noqa: E731
    optimizer = push([weight], "adamw", noisy, 4, observers=["cosine-consecutive-gradients"], scopes=["all"])
    assert optimizer.state[weight]["previous"].numel() < weight.numel() / 3
    assert optimizer.history[-1]["observation"]["cosine-consecutive-gradients/all"] == pytest.approx(0.5, abs=0.02)
