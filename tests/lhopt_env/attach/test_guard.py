import math

import pytest
import torch
from torch import nn

from lhopt_env import Guard, InvalidGradientError, LHOpt

OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.01),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 0.01, fused=True),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1),
    "muon": lambda model: torch.optim.Muon([model[0].weight], 0.01),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))


def train(model, optimizer, steps, poisoned=(), how="plain"):
    scaler = torch.amp.GradScaler("cpu", enabled=how in ("scaler", "unscaled"))
    for step in steps:

        def closure(step=step):
            model.zero_grad()
            x = torch.randn(8, 6, generator=torch.Generator().manual_seed(step)) * (math.nan if step in poisoned else 1)
            scaler.scale((model(x) - x[:, :1]).square().mean()).backward()

        if how == "closure":
            optimizer.step(closure)
            continue
        closure()
        if how == "unscaled":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    state = [value for entries in optimizer.state.values() for value in entries.values()]
    return torch.cat([tensor.flatten() for tensor in (*model.state_dict().values(), *state)])


@pytest.mark.parametrize("how", ["plain", "closure", "scaler", "unscaled"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_guarded_run_equals_one_that_never_met_the_bad_batches(name, how):
    poisoned, model, clean = (0, 4, 5), network(), network()
    optimizer = OPTIMIZERS[name](model)
    guard = Guard(model, optimizer)
    expected = train(clean, OPTIMIZERS[name](clean), [step for step in range(10) if step not in poisoned])
    assert torch.equal(train(model, optimizer, range(10), poisoned, how), expected)
    assert [skip.step for skip in guard.skips] == [1, 5, 6]


def test_patience_starts_again_at_a_valid_step_and_at_an_epoch_and_removal_ends_the_guard():
    model = network()
    optimizer = OPTIMIZERS["adamw"](model)
    with Guard(model, optimizer, max_consecutive_invalid=2) as guard:
        train(model, optimizer, range(5), (0, 1, 3, 4))
        guard.start_epoch()
        train(model, optimizer, range(2), (0, 1))
        with pytest.raises(InvalidGradientError, match="3 steps in a row"):
            train(model, optimizer, [0], [0])
    assert train(model, optimizer, [0], how="scaler").isfinite().all()
    assert train(model, optimizer, [0], [0]).isnan().any()


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float16, 6e4), (torch.bfloat16, 1e30)])
def test_large_sparse_and_complex_gradients_are_valid(dtype, size):
    model = nn.ParameterList([torch.zeros(4, dtype=dtype), torch.zeros(4), torch.zeros(4, dtype=torch.cfloat)])
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    guard = Guard(model, optimizer)
    model[0].grad, model[1].grad = torch.full((4,), size, dtype=dtype), torch.ones(4).to_sparse()
    model[2].grad = torch.ones(4, dtype=torch.cfloat)
    optimizer.step()
    assert guard.skipped_steps == 0
    assert model[0][0].item() == pytest.approx(-size / 2, rel=0.01)


def test_bad_arguments():
    model = network()
    optimizer = OPTIMIZERS["sgd"](model)
    with pytest.raises(TypeError, match="LBFGS"):
        Guard(model, torch.optim.LBFGS(model.parameters()))
    with pytest.raises(TypeError, match="LHOpt needs no Guard"):
        Guard(model, LHOpt(model, 10, policy=None))
    with pytest.raises(TypeError, match="not a SGD and a Sequential"):
        Guard(optimizer, model)
    with pytest.raises(ValueError, match="None of the optimiser's parameters"):
        Guard(network(), optimizer)
    with pytest.raises(ValueError, match="not -1"):
        Guard(model, optimizer, max_consecutive_invalid=-1)
