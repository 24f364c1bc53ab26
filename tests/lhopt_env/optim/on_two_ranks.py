"""The scenarios of test_distributed.py. Each of two processes runs them all: on_two_ranks.py RANK FOLDER [NAME...]"""

import copy
import gc
import json
import os
import runpy
import sys
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", (FOLDER / "store").as_uri(), timedelta(seconds=60), world_size=2, rank=RANK)
MESH = init_device_mesh("cpu", (2,))
# As in a training script that imports us late, after it has hidden its objects from the garbage collector.
EARLY = [DistributedDataParallel(nn.Linear(2, 2)) for _ in range(2)]
gc.freeze()

from lhopt_env import Guard, InvalidGradientError, LHOpt, Monitor  # noqa: E402
from lhopt_env.benchmarks.ranks import measure  # noqa: E402
from lhopt_env.observers.trackers import CARD_TRACKERS  # noqa: E402

STEPS = 24
HOWS = ("ddp", "fsdp", "tp")


class Attention(nn.Module):
    """Two heads share one bias on the scores. The head has one row, so that under FSDP one rank has none of it."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(5, 16), nn.Linear(16, 1)
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16, bias=name != "k") for name in "qkvo")
        self.bias = nn.Parameter(torch.randn(3, 3))
        self.experts = nn.Parameter(torch.randn(3, 16, 16) / 8)

    def forward(self, x):
        x = self.first(x)
        x = x + (x.transpose(0, 1) @ self.experts).transpose(0, 1)
        q, k, v = (layer(x).unflatten(2, (-1, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        bias = self.bias.to_local(grad_placements=[Partial()]) if isinstance(self.bias, DTensor) else self.bias
        mixed = (q @ k.mT + bias).softmax(-1) @ v
        return self.head((x + self.out(mixed.transpose(1, 2).flatten(2))).tanh())


class Steering:
    """Its moves depend on every observation, the loss's trend among them."""

    def __init__(self, **settings):
        self.settings = {"decisions": 4, "lr": 0.02} | settings

    def act(self, observation):
        return 0.3 * np.tanh(np.random.default_rng(0).normal(size=(3, len(observation))) @ observation / 10)


def build(how, dtype=torch.float64):
    torch.manual_seed(0)
    model = Attention().to(dtype)
    if how == "ddp":
        return DistributedDataParallel(model)
    if how == "fsdp":
        return fully_shard(model, mesh=MESH)
    if how == "tp":
        plan = {"q": ColwiseParallel(), "k": ColwiseParallel(), "v": ColwiseParallel(), "out": RowwiseParallel()}
        parallelize_module(model, MESH, plan)
        model.bias = nn.Parameter(distribute_tensor(model.bias.detach(), MESH, [Replicate()]))
    return model


def loss_of(model, how, step, poisoned=()):
    x = torch.randn(8, 3, 5, generator=torch.Generator().manual_seed(step)).to(next(model.parameters()).dtype)
    if step in poisoned:
        x[1] = torch.nan
    x = x[RANK::2] if how in ("ddp", "fsdp") else x
    return (model(x) - x[..., :1].roll(1, 1)).square().mean()


def train(model, optimizer, how, steps=range(STEPS), poisoned=(), no_sync=()):
    for step in steps:
        with model.no_sync() if step in no_sync else nullcontext():
            loss = loss_of(model, how, step, poisoned)
            loss.backward()
        optimizer.step(lambda loss=loss: loss)
        optimizer.zero_grad()
    return weights(model)


def weights(model):
    return torch.cat(
        [(p.full_tensor() if isinstance(p, DTensor) else p).detach().flatten() for p in model.parameters()]
    )


def on_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def run(how, settings, **loop):
    model = build(how)
    optimizer = LHOpt(model, loop.pop("total", STEPS), policy=Steering(**settings))
    return train(model, optimizer, how, **loop), optimizer


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours[0], theirs[0], atol=1e-5, rtol=0)
    assert len(ours[1].history) == 4
    for found, expected in zip(ours[1].history, theirs[1].history, strict=True):
        assert found["observation"] == pytest.approx(expected["observation"], abs=1e-4)
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    first, second = on_both((ours[0].tolist(), ours[1].history))
    assert first == second


@contextmanager
def counting():
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        yield spy.call_args_list


def check_the_ranks_count_passes_over_the_data_as_one_process_does():
    data, seen = torch.randn(32, 3, 5, generator=torch.Generator().manual_seed(0)).double(), []
    for how in ("alone", *HOWS):
        model, generator = build(how), torch.Generator().manual_seed(0)
        optimizer = LHOpt(model, STEPS, policy=None, decisions=4, observers=["log-passes", "log-weights-per-example"])
        for _ in range(STEPS // 4):
            for x in data[torch.randperm(32, generator=generator)].split(8):
                model(x[RANK::2] if how in ("ddp", "fsdp") else x).square().mean().backward()
                optimizer.step()
        seen.append(optimizer.history[-1]["observation"])
    assert seen[0]["log-passes"] > 1
    assert seen[1:] == seen[:1] * 3


def check_every_rule_equals_one_process():
    for settings in (
        {"rule": "adamw", "accumulation": 2, "grad_norm_clip": 0.8},
        {"rule": "muon", "grad_norm_clip": 0.8},
        {"rule": "shampoo", "observers": (*CARD_TRACKERS, "mean-update", "log-structure", "log-weight-growth")},
        {"rule": "sgd", "clipping": "value", "grad_norm_clip": 0.05},
    ):
        alone = run("alone", settings, poisoned=(7,))
        assert "grad_norm_clip" not in settings or any(d["observation"]["clipped-share"] for d in alone[1].history)
        for how in HOWS:
            together = run(how, settings, poisoned=(7,))
            assert_alike(together, alone)
            assert together[1].skips == alone[1].skips


@contextmanager
def as_if_large():
    """The statistics read sketches, a matrix has several blocks, and the ranks' work takes several rounds."""
    with (
        mock.patch.multiple("lhopt_env.optim.layout", SKETCH_OF_MODEL=200, SKETCH_OF_TENSOR=4),
        mock.patch("lhopt_env.optim.rules.sides.LARGEST_BLOCK", 6),
        mock.patch("lhopt_env.optim.distributed.division.ENOUGH_WORK", 256),
    ):
        yield


@as_if_large()
def check_a_large_model_equals_one_process_and_resumes_in_any_layout():
    settings = {"rule": "shampoo", "accumulation": 2}
    alone = run("alone", settings)
    assert all(state["previous"].numel() < p.numel() / 4 for p, state in alone[1].state.items() if p.numel() > 16)
    for how in HOWS:
        assert_alike(run(how, settings), alone)
    for before, after in (("fsdp", "tp"), ("alone", "fsdp")):
        # Step 8 is a sample, and reads the sketches that were saved.
        torch.testing.assert_close(*resumed(before, after, 7, settings), atol=1e-8, rtol=0)


def check_each_rank_does_half_of_the_work_and_a_shard_holds_half_of_the_state():
    size = (16, 4, 16, 2, 2)
    for rule in ("shampoo", "muon"):
        with mock.patch("lhopt_env.optim.grouping.divide", return_value=None):
            alone = measure("DDP", rule, size, 1)
        for layout, state in (("DDP", 1), ("FSDP2", 0.5)):
            assert measure(layout, rule, size, 1) == pytest.approx((alone.flops / 2, alone.state * state), rel=0.1)


def check_the_state_of_one_rank_resumes_ddp_exactly():
    model, other = build("ddp"), build("ddp")
    optimizer, second = (LHOpt(m, STEPS, policy=Steering(rule="shampoo")) for m in (model, other))
    train(model, optimizer, "ddp", range(7))
    kept, state = on_both((model.state_dict(), optimizer.state_dict()) if RANK == 0 else None)[0]
    other.load_state_dict(kept)
    second.load_state_dict(state)
    assert torch.equal(train(other, second, "ddp", range(7, 13)), train(model, optimizer, "ddp", range(7, 13)))


def check_a_sparse_table_stays_sparse_and_equals_one_process():
    results = []
    for how in ("alone", "ddp", "no_sync"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5000, 4, sparse=True), nn.Linear(4, 2)).double()
        table, model = model[0].weight, model if how == "alone" else DistributedDataParallel(model)
        optimizer = LHOpt(model, 40, policy=None, accumulation=4, decisions=1)
        for rows in torch.randint(30, (13, 4)):
            with model.no_sync() if how == "no_sync" else nullcontext():
                model(rows if how == "alone" else rows[RANK::2]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert optimizer.state[table]["accumulated"].is_sparse
        results.append(weights(model))
        torch.testing.assert_close(results[-1], results[0])


def check_a_wrapper_from_before_the_import_is_found():
    for wrapper, given in zip(EARLY, (EARLY[0], EARLY[1].parameters()), strict=True):
        optimizer = LHOpt(given, STEPS + RANK, policy=None)
        wrapper(torch.ones(2)).sum().backward()
        with pytest.raises(ValueError, match="Every rank needs the same total_steps"):
            optimizer.step()


def check_the_shared_bias_has_a_partial_gradient():
    model = build("tp")
    loss_of(model, "tp", 0).backward()
    assert model.bias.grad.placements == (Partial(),)


def check_a_nan_in_one_shard_is_skipped_and_raised_by_all():
    for how in ("fsdp", "tp"):
        for guarded in (False, True):
            model = build(how)
            optimizer = torch.optim.SGD(model.parameters()) if guarded else LHOpt(model, 99, policy=None)
            record, before = Guard(model, optimizer) if guarded else optimizer, weights(model)
            for step in range(11):
                loss_of(model, how, step).backward()
                if RANK == 1:
                    model.v.weight.grad.to_local()[0, 0] = torch.inf
                with pytest.raises(InvalidGradientError, match=r"not finite in v\.") if step == 10 else nullcontext():
                    optimizer.step()
                optimizer.zero_grad()
            assert record.skipped_steps == 11
            assert torch.equal(weights(model), before)


def check_debug_mode_names_the_rank():
    model = build("ddp")
    with pytest.raises(InvalidGradientError, match="NaN in the batch, on rank 1"):
        train(model, LHOpt(model, STEPS, policy=None, debug=True), "ddp", poisoned=(2,))


def check_ranks_agree_when_wrapped_later_and_the_policy_is_random():
    policy = Steering()
    policy.act = lambda observation: np.random.default_rng(RANK).normal(size=3) / 5
    model = build("alone")
    optimizer = LHOpt(model.parameters(), STEPS, policy=policy)
    first, second = on_both(train(DistributedDataParallel(model), optimizer, "ddp").tolist())
    assert first == second


def check_a_model_of_one_rank_needs_no_other():
    with counting() as calls:
        if RANK == 0:
            assert run("alone", {})[1].finished
    assert not calls


def check_statistics_cost_one_small_all_reduce_a_sample():
    for how in HOWS:
        model = build(how)
        # An accumulated gradient would need a norm of its own.
        policy = Steering(
            observers=("log-noise-scale", "cosine-gradient-update"), actions=("lr", "momentum", "adam-eps")
        )
        optimizer = LHOpt(model, STEPS, policy=policy)
        statistics = optimizer._core.statistics
        with counting() as calls, mock.patch.object(statistics, "sample", wraps=statistics.sample) as sample:
            train(model, optimizer, how)
        # Beside the samples: the history's loss at each decision, and where shards differ the norm at each step.
        assert len(calls) == 4 + (0 if how == "ddp" else STEPS + sample.call_count)
        assert max(call.args[0].numel() for call in calls) <= 13 * len(list(model.parameters()))


def check_no_sync_saves_all_reduces_and_changes_nothing():
    observers = tuple(name for name in CARD_TRACKERS if name != "gradient-trend")
    settings = {"rule": "muon", "accumulation": 12, "observers": observers}
    loop = {"total": 200, "steps": range(200), "poisoned": (5, 50, 199)}
    alone = run("alone", settings, **loop)
    with counting() as calls:
        assert_alike(run("ddp", settings, no_sync=range(200), **loop), alone)
    assert sum(call.args[0].shape == (16, 5) for call in calls) < 100
    # Where nothing accumulates, every tracker is the same.
    single = {"actions": ("lr", "momentum", "adam-eps")}
    assert_alike(run("ddp", single, no_sync=range(STEPS)), run("alone", single))
    settings["accumulation"] = 3
    assert_alike(run("ddp", settings, no_sync=range(0, STEPS, 2)), run("alone", settings))


def check_no_sync_with_a_branch_that_one_rank_takes():
    results = []
    for quiet in (False, True):
        torch.manual_seed(0)
        inner = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
        inner.forward = lambda x, inner=inner: inner[1](inner[0](x)) if RANK else inner[0](x)
        model = DistributedDataParallel(inner, find_unused_parameters=True)
        optimizer = LHOpt(model, 20, policy=None, accumulation=4, decisions=1)
        for _ in range(20):
            with model.no_sync() if quiet else nullcontext():
                model(torch.randn(4, 3).double()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(weights(model))
    torch.testing.assert_close(*results)


def check_a_state_saved_under_no_sync_warns_until_a_synchronised_step():
    model = build("ddp")
    optimizer = LHOpt(model, 200, policy=None, accumulation=20, decisions=1)
    train(model, optimizer, "ddp", range(3), no_sync=range(3))
    with pytest.warns(UserWarning, match="this rank's alone"):
        optimizer.state_dict()
    train(model, optimizer, "ddp", [3])
    first, second = on_both(optimizer.state_dict()["state"][1]["accumulated"].tolist())
    assert first == second


def check_each_ranks_own_state_from_under_no_sync_resumes_exactly():
    model, other = build("ddp"), build("ddp")
    optimizer, second = (LHOpt(m, 200, policy=None, accumulation=6, decisions=1) for m in (model, other))
    train(model, optimizer, "ddp", range(3), no_sync=range(3))
    second.load_state_dict(optimizer.state_dict())
    assert torch.equal(train(other, second, "ddp", range(3, 8)), train(model, optimizer, "ddp", range(3, 8)))


def check_a_sharded_run_resumes_after_freezing_and_with_a_torch_rule():
    for name, rule in (("shampoo", "shampoo"), ("torch", torch.optim.RMSprop)):
        model, other = build("fsdp"), build("fsdp")
        optimizer, second = (LHOpt(m, STEPS, policy=None, rule=rule) for m in (model, other))
        train(model, optimizer, "fsdp", range(3))
        for each in (model, other):
            each.out.requires_grad_(False)
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=FOLDER / name)
        state = dict(zip("mo", get_state_dict(other, second), strict=True))
        dcp.load(state, checkpoint_id=FOLDER / name)
        set_state_dict(other, second, model_state_dict=state["m"], optim_state_dict=state["o"])
        for each in (model, other):
            each.out.requires_grad_(True)
        assert torch.equal(train(other, second, "fsdp", range(3, 6)), train(model, optimizer, "fsdp", range(3, 6)))


def check_a_sharded_run_resumes_from_inside_the_average():
    model, other = build("fsdp"), build("fsdp")
    optimizer, second = (LHOpt(m) for m in (model, other))
    train(model, optimizer, "fsdp", range(9))
    with optimizer.averaged():
        kept, state = copy.deepcopy(get_state_dict(model, optimizer))
    set_state_dict(other, second, model_state_dict=kept, optim_state_dict=state)
    assert torch.equal(train(other, second, "fsdp", [9]), train(model, optimizer, "fsdp", [9]))


def check_a_state_that_only_the_first_rank_has_read_resumes():
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    model, other = build("ddp"), build("ddp")
    optimizer, second = (LHOpt(m, policy=None, rule=torch.optim.RMSprop) for m in (model, other))
    train(model, optimizer, "ddp", range(3))
    kept, state = copy.deepcopy(get_state_dict(model, optimizer)) if RANK == 0 else ({}, {})
    set_model_state_dict(other, kept, options=options)
    set_optimizer_state_dict(other, second, state, options=options)
    assert torch.equal(train(other, second, "ddp", range(3, 6)), train(model, optimizer, "ddp", range(3, 6)))


def resumed(before, after, stop, settings, dtype=torch.float64):
    """`alone` uses no process group for the checkpoint, so it stands for a run of one rank."""
    path = FOLDER / f"{before}-{after}-{stop}-{dtype}-{RANK if before == 'alone' else 0}"
    model = build(before, dtype)
    optimizer = LHOpt(model, STEPS, policy=Steering(**settings))
    train(model, optimizer, before, range(stop), poisoned=(4,))
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(saved, checkpoint_id=path, no_dist=before == "alone")
    expected = train(model, optimizer, before, range(stop, STEPS))
    model = build(after, dtype)
    second = LHOpt(model, STEPS, policy=Steering(**settings))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, second), strict=True))
    dcp.load(state, checkpoint_id=path, no_dist=after == "alone" or before == "alone")
    set_state_dict(model, second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    found = train(model, second, after, range(stop, STEPS))
    assert second.finished
    assert second.skipped_steps == optimizer.skipped_steps
    return found, expected


def check_checkpoints_resume_exactly():
    for how, stop, rule in (("ddp", 9, "adamw"), ("fsdp", 0, "muon"), ("fsdp", 1, "shampoo"), ("tp", 10, "shampoo")):
        assert torch.equal(*resumed(how, how, stop, {"rule": rule, "accumulation": 3}))
    assert torch.equal(*resumed("fsdp", "fsdp", 11, {"rule": "muon", "accumulation": 2}, torch.bfloat16))


def check_checkpoints_resume_on_another_number_of_ranks():
    for before, after, stop in (("fsdp", "alone", 9), ("alone", "fsdp", 10), ("tp", "alone", 11), ("ddp", "tp", 12)):
        found, expected = resumed(before, after, stop, {"rule": "shampoo", "accumulation": 3})
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def check_a_checkpoint_that_was_converted_to_one_file_resumes_sharded():
    settings, folder = {"rule": "shampoo"}, FOLDER / f"converted-{RANK}"
    model, other = build("alone"), build("fsdp")
    optimizer, second = (LHOpt(m, STEPS, policy=Steering(**settings)) for m in (model, other))
    train(model, optimizer, "alone", range(3))
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(saved, checkpoint_id=folder, no_dist=True)
    dcp_to_torch_save(folder, folder / "whole.pt")
    whole = torch.load(folder / "whole.pt")
    set_model_state_dict(other, whole["model"], options=StateDictOptions(full_state_dict=True))
    set_optimizer_state_dict(other, second, whole["optimizer"])
    torch.testing.assert_close(train(other, second, "fsdp", [3, 4]), train(model, optimizer, "alone", [3, 4]))


def check_a_full_state_dict_resumes():
    options, settings = StateDictOptions(full_state_dict=True), {"rule": "shampoo", "accumulation": 3}
    model, other = build("fsdp"), build("fsdp")
    optimizer, second = (LHOpt(m, STEPS, policy=Steering(**settings)) for m in (model, other))
    train(model, optimizer, "fsdp", range(10))
    kept, state = copy.deepcopy(get_state_dict(model, optimizer, options=options))
    set_state_dict(other, second, model_state_dict=kept, optim_state_dict=state, options=options)
    assert torch.equal(train(other, second, "fsdp", range(10, 16)), train(model, optimizer, "fsdp", range(10, 16)))


def check_a_grad_scaler_overflows_on_all_ranks_together():
    results = []
    for how in ("alone", "ddp", "fsdp"):
        model, scaler = build(how, torch.float32), torch.amp.GradScaler("cpu")
        optimizer = LHOpt(model, 12, policy=None, max_consecutive_invalid=0)
        for step in range(12):
            scaler.scale(loss_of(model, how, step, poisoned=(0, 1, 5))).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert (scaler.get_scale(), optimizer.skipped_steps) == (2**13, 3)
        results.append(weights(model))
        torch.testing.assert_close(results[-1], results[0], atol=1e-4, rtol=0)


def check_poisoned_runs_end_near_clean_ones():
    poisoned = set(np.random.default_rng(0).choice(160, 8, replace=False).tolist())
    valid = [step for step in range(160) if step not in poisoned]

    def final_loss(how, steps):
        model = build(how)
        train(model, LHOpt(model, len(steps), policy=None, lr=0.003), how, steps, poisoned)
        with torch.no_grad():
            return sum(on_both(sum(loss_of(model, how, step).item() for step in range(1000, 1020))))

    clean = final_loss("alone", valid)
    for how in HOWS:
        assert final_loss(how, range(160)) == pytest.approx(clean, rel=0.03)


def check_the_monitor_equals_one_process():
    samples = {}
    for how in ("alone", *HOWS):
        model = build(how)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        with Monitor(model, optimizer, FOLDER / "logs" / how, every=3) as monitor:
            train(model, optimizer, how, range(6))
        samples[how] = {name: value for name, value in monitor.latest().items() if name.count("/") == 1}
        assert samples[how] == pytest.approx(samples["alone"], rel=1e-6, abs=1e-9)
        assert "gradient-norm/bias" in samples[how]
    dist.barrier()
    assert len(list((FOLDER / "logs" / "ddp").iterdir())) == 1


def check_what_cannot_work_is_refused():
    def first_step(model, optimizer, message, context=nullcontext):
        with context():
            loss_of(model, "ddp", 0).backward()
        with pytest.raises(ValueError, match=message):
            optimizer.step()

    with pytest.raises(ValueError, match="quantiles, which do not add up"):
        LHOpt(build("fsdp"), STEPS, policy=None, observers=["weights"])
    model = build("ddp")
    first_step(model, LHOpt(model, STEPS + RANK, policy=None), "same total_steps, but rank 0 has 24 and rank 1 has 25")
    first_step(model, LHOpt(list(model.parameters())[RANK::2], STEPS, policy=None), "same parameters")
    outside = nn.Parameter(torch.ones(2))
    outside.grad = torch.ones(2)
    first_step(model, LHOpt([*model.parameters(), outside], STEPS, policy=None), "outside DistributedDataParallel")
    model = build("ddp")
    with model.join():
        first_step(model, LHOpt(model, STEPS, policy=None), "under join")

    model, scaler = build("ddp", torch.float32), torch.amp.GradScaler("cpu")
    with model.no_sync():
        scaler.scale(loss_of(model, "ddp", 0)).backward()
    with pytest.raises(ValueError, match="scales drift apart"):
        scaler.step(LHOpt(model, STEPS, policy=None))

    model = build("alone")
    optimizer = LHOpt(model, STEPS, policy=None)
    first_step(fully_shard(model, mesh=MESH), optimizer, "Shard the model first")
    own = DeviceMesh("cpu", [[0], [1]], mesh_dim_names=("stage", "shard"))["shard"]
    model = fully_shard(build("alone"), mesh=own)
    first_step(model, LHOpt(model, STEPS, policy=None), "spread over 1 of 2 ranks")
    model = FullyShardedDataParallel(build("alone"), device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="flatten the parameters"):
        LHOpt(model, STEPS, policy=None).step()


def check_validation_and_the_average_are_those_of_one_process():
    def validated(how):
        model, seen = build(how), []

        def validate():
            # The ranks see different losses, which rise as the model learns, so that the run goes back.
            seen.append(weights(model))
            return -loss_of(model, how, 99).item()

        optimizer = LHOpt(model, policy=Steering(decisions=None), validate=validate, validation_share=1)
        last = train(model, optimizer, how, range(12))
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.total_steps = 14
        final = train(model, optimizer, how, range(12, 14))
        assert any(torch.equal(final, scored) for scored in seen[:-2])
        return torch.cat([last, final])

    expected = validated("alone")
    for how in HOWS:
        torch.testing.assert_close(validated(how), expected, atol=1e-5, rtol=0)


def check_the_example_resumes_in_another_layout():
    os.chdir(FOLDER)
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "distributed.py"))
    losses = [sum(on_both(example["train"](how))) / 2 for how in HOWS]
    assert (FOLDER / "checkpoint" / ".metadata").exists()
    # The target's variance is 1.4.
    assert max(losses) < 0.5


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    outcomes = {}
    for name in sys.argv[3:]:
        try:
            globals()[f"check_{name}"]()
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
        (FOLDER / f"{RANK}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()
