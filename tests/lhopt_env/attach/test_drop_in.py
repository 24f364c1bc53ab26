"""`LHOpt` where a torch optimiser is expected, and the habits that come with one."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lhopt_env import LHOpt

RELATIVE_LR = LHOpt(nn.Linear(1, 1), policy=None).settings.relative_lr


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(dtype)


def train(model, optimizer, steps, after=lambda: None, sign=1):
    for step in steps:
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)).to(model[0].weight.dtype)
        (sign * (model(x) - x[:, :2].sin()).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        after()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("in_groups", [False, True])
@pytest.mark.parametrize("maximize", [False, True])
def test_torchs_options_mean_what_they_mean_to_adamw(maximize, in_groups):
    options = {"lr": 0.02, "betas": (0.7, 0.9), "eps": 0.03, "weight_decay": 0.2, "maximize": maximize}
    options |= {"amsgrad": False, "foreach": None, "fused": False}
    model, twin, plain = (
        network(),
        network(),
        {"policy": None, "rule": "adamw", "shape": "constant", "clipping": "none"},
    )
    if in_groups:
        optimizer = LHOpt([{"params": layer.parameters(), "name": "mine"} | options for layer in model[::2]], **plain)
    else:
        optimizer = LHOpt(model.parameters(), **options, **plain)
    expected = train(twin, torch.optim.AdamW(twin.parameters(), **options), range(10))
    torch.testing.assert_close(train(model, optimizer, range(10)), expected)


def test_maximising_is_minimising_the_negative_under_a_policy_too():
    model, twin = network(), network()
    ascended = train(model, LHOpt(model, 20, maximize=True), range(20), sign=-1)
    assert torch.equal(ascended, train(twin, LHOpt(twin, 20), range(20)))


@pytest.mark.parametrize(
    "option",
    [
        *({name: True} for name in ("amsgrad", "foreach", "fused", "capturable", "differentiable", "nesterov")),
        *({"decoupled_weight_decay": False}, {"dampening": 0.1}, {"betas": (0.9, 1.0)}, {"betas": 0.9}, {"eps": -1}),
    ],
    ids=str,
)
def test_other_options_are_refused_by_name(option):
    (name,), first, second = option, *({"params": layer.parameters()} for layer in network()[::2])
    with pytest.raises(ValueError, match=name):
        LHOpt(network(), **option)
    with pytest.raises(ValueError, match=name):
        LHOpt([first, second | option])


@pytest.mark.parametrize(
    "option", [{"betas": (0.5, 0.9)}, {"eps": 1e-3}, {"momentum": 0.1}, {"accumulation": 4}], ids=str
)
def test_a_group_cannot_have_its_own_value_of_what_all_share(option):
    model = network()
    optimizer = LHOpt(model[0].parameters())
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.* of its own"):
        optimizer.add_param_group({"params": model[2].parameters()} | option)
    optimizer.add_param_group(optimizer.param_groups[0] | {"params": model[2].parameters()})
    assert len(optimizer.param_groups) == 2


SCHEDULERS = {
    "ChainedScheduler": lambda o: ([lr_scheduler.StepLR(o, 2), lr_scheduler.ConstantLR(o)],),
    "SequentialLR": lambda o: (o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [3]),
    "ConstantLR": lambda o: (o,),
    "CosineAnnealingLR": lambda o: (o, 9),
    "CosineAnnealingWarmRestarts": lambda o: (o, 4),
    "CyclicLR": lambda o: (o, 0.1, 0.5),
    "ExponentialLR": lambda o: (o, 0.5),
    "LambdaLR": lambda o: (o, lambda step: 1 / (2 + step)),
    "LinearLR": lambda o: (o,),
    "MultiStepLR": lambda o: (o, [3]),
    "MultiplicativeLR": lambda o: (o, lambda step: 0.5),
    "OneCycleLR": lambda o: (o, 0.5, 9),
    "PolynomialLR": lambda o: (o,),
    "ReduceLROnPlateau": lambda o: (o, "min", 0.1, 1),
    "StepLR": lambda o: (o, 2),
}


@pytest.mark.parametrize("name", sorted(set(lr_scheduler.__all__) - {"LRScheduler"}))
def test_every_scheduler_is_ignored_with_one_warning(name):
    model, twin = network(), network()
    optimizer = LHOpt(model, 8, policy=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler = getattr(lr_scheduler, name)(*SCHEDULERS[name](optimizer))
        found = train(model, optimizer, range(8), lambda: scheduler.step(*[1.0] * ("Plateau" in name)))
    assert ["ignores" in str(each.message) for each in caught] == [True]
    assert torch.equal(found, train(twin, LHOpt(twin, 8, policy=None), range(8)))


@pytest.mark.parametrize(("key", "value"), [("weight_decay", 0.1), ("eps", 1e-3), ("maximize", True)])
def test_an_option_that_is_written_later_is_not_ignored_in_silence(key, value):
    optimizer = LHOpt(model := network())
    optimizer.param_groups[0][key] = value
    with pytest.warns(UserWarning, match=f"ignores.*{key}"):
        train(model, optimizer, range(1))


def test_a_group_shows_the_rate_of_its_hidden_matrices():
    model = nn.Sequential(nn.Embedding(99, 8), nn.Linear(8, 8), nn.Linear(8, 99))
    optimizer = LHOpt(model, policy=None, shape="constant")
    assert optimizer.param_groups[0]["lr"] == pytest.approx(RELATIVE_LR * model[1].weight.square().mean().sqrt().item())


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("as_model", [True, False])
def test_a_new_head_is_named_and_can_be_added(before, as_model):
    model = network()
    optimizer = LHOpt(model if as_model else model.parameters(), 500)
    train(model, optimizer, range(before))
    model[2] = nn.Linear(8, 2)
    first = model[2].weight.clone()
    with pytest.raises(ValueError, match=r"2\.weight, 2\.bias would not train"):
        train(model, optimizer, range(1))
    optimizer.add_param_group({"params": model[2].parameters()})
    train(model, optimizer, range(9))
    assert not torch.equal(model[2].weight, first)


def test_a_weight_that_is_replaced_or_resized_before_the_first_step_is_named():
    model = network()
    optimizer = LHOpt(model.parameters())
    model[0].weight = model[0].weight
    train(model, optimizer, range(1))
    model[0].weight = nn.Parameter(torch.randn(8, 4))
    with pytest.raises(ValueError, match="weight would not train"):
        train(model, optimizer, range(1))
    optimizer = LHOpt(table := nn.Embedding(32, 16))
    table.weight.data = torch.randn(40, 16)
    with pytest.raises(ValueError, match="weight was resized"):
        optimizer.step()


def test_resized_and_added_parameters_are_named():
    optimizer = LHOpt(model := network(), 50)
    train(model, optimizer, range(3))
    model.append(nn.Linear(2, 2))
    with pytest.warns(UserWarning, match=r"does not train 3\.weight, 3\.bias") as caught:
        train(model, optimizer, range(6))
    assert len(caught) == 1
    model[2].bias.data = torch.zeros(1)
    with pytest.raises(ValueError, match=r"2\.bias was resized from \(2,\) to \(1,\)"):
        train(model, optimizer, range(1))


@pytest.mark.parametrize("way", ["add_param_group", "assigned", "appended"])
def test_a_run_resumes_after_layers_were_unfrozen(way):
    def thaw(model, optimizer):
        if way == "add_param_group":
            optimizer.add_param_group({"params": model[0].parameters()})
        elif way == "assigned":
            optimizer.param_groups = [*optimizer.param_groups, {"params": list(model[0].parameters()), "lr": 0.01}]
        else:
            optimizer.param_groups[0]["params"][:0] = model[0].parameters()

    model, other = network(), network()
    optimizer, second = (LHOpt(each[2].parameters(), 30) for each in (model, other))
    train(model, optimizer, range(4))
    model.zero_grad()
    thaw(model, optimizer)
    train(model, optimizer, range(4, 9))
    assert not torch.equal(model[0].weight, other[0].weight)
    state = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="must be added again"):
        second.load_state_dict(state)
    thaw(other, second)
    other.load_state_dict(model.state_dict())
    second.load_state_dict(state)
    assert torch.equal(train(other, second, range(9, 15)), train(model, optimizer, range(9, 15)))


@pytest.mark.parametrize("second", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("backwards", [False, True])
def test_a_run_resumes_in_another_float_width(second, backwards):
    model, other = (network(dtype) for dtype in (torch.float32, second)[:: -1 if backwards else 1])
    optimizer, resumed = LHOpt(model, lr=0.003), LHOpt(other)
    train(model, optimizer, range(9))
    optimizer.report(1.0)
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    for pair in ((model, optimizer), (other, resumed)):
        train(*pair, range(9, 12))
    with optimizer.averaged(), resumed.averaged():
        torch.testing.assert_close(*(train(each, None, ()).float() for each in (model, other)), atol=0.02, rtol=0)


def test_hydra_builds_it():
    from hydra.utils import instantiate

    config = {"_target_": "lhopt_env.LHOpt", "lr": 0.01, "betas": [0.8, 0.95], "eps": 1e-8, "rule": "muon"}
    model, twin = network(), network()
    expected = train(twin, LHOpt(twin.parameters(), lr=0.01, betas=(0.8, 0.95), eps=1e-8, rule="muon"), range(4))
    assert torch.equal(train(model, instantiate(config, model.parameters()), range(4)), expected)


def test_stable_baselines3_trains_with_it():
    from stable_baselines3 import A2C

    agent = A2C("MlpPolicy", "CartPole-v1", seed=0, policy_kwargs={"optimizer_class": LHOpt, "net_arch": [8]})
    before = copy.deepcopy(agent.policy.state_dict())
    with pytest.warns(UserWarning, match="ignores") as caught:
        agent.learn(60)
    assert len(caught) == 1
    assert agent.policy.optimizer.history
    assert not any(torch.equal(now, before[name]) for name, now in agent.policy.state_dict().items())


def test_lightnings_command_line_builds_it(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos import BoringModel

    monkeypatch.setattr("sys.argv", ["fit"])
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    flags = ["--optimizer=lhopt_env.LHOpt", "--optimizer.lr=0.01", "--optimizer.betas=[0.8, 0.95]"]
    trainer = quiet | {"max_steps": 5, "default_root_dir": str(tmp_path), "limit_val_batches": 0}
    cli = LightningCLI(BoringModel, args=flags, trainer_defaults=trainer, run=False, seed_everything_default=False)
    cli.trainer.fit(cli.model)
    (optimizer,) = cli.trainer.optimizers
    assert (optimizer.settings.lr, optimizer.settings.adam_beta_two) == (0.01, 0.95)
    assert optimizer.history


@pytest.mark.filterwarnings("error")
def test_the_gan_learns_its_distribution(run_example):
    samples = run_example("gan.py")["samples"]
    torch.testing.assert_close(samples.mean(0), torch.tensor([2.0, -1.0]), atol=0.25, rtol=0)
    torch.testing.assert_close(samples.std(0), torch.tensor([0.5, 0.5]), atol=0.3, rtol=0)


@pytest.mark.filterwarnings("error")
def test_two_backward_passes_a_step_are_not_taken_for_accumulation(run_example):
    assert run_example("sharpness_aware.py")["final"] < 0.4


def test_a_loop_that_accumulates_is_told_unless_it_has_no_budget():
    for steps, expected in ((9, 1), (None, 0)):
        optimizer = LHOpt(model := network(), steps, policy=None)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for step in range(3):
                model(torch.ones(4)).sum().backward()
                train(model, optimizer, [step])
        assert sum("accumulates 2" in str(each.message) for each in caught) == expected


def test_step_hooks_run_once_and_the_profiler_sees_the_step():
    model, calls = nn.Linear(2, 1), []
    optimizer = LHOpt(model, 20)
    model(torch.ones(2)).sum().backward()
    registers = (optimizer.register_step_pre_hook, optimizer.register_step_post_hook)
    for number, register in enumerate(
        (*registers, register_optimizer_step_pre_hook, register_optimizer_step_post_hook)
    ):
        with register(lambda *_, number=number: calls.append(number)):
            optimizer.step()
        optimizer.step()
    assert calls == [0, 1, 2, 3]
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#LHOpt.step" in {event.name for event in profile.events()}
