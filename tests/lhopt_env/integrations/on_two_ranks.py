"""FSDP2 through each framework, on two CPU ranks. Usage: on_two_ranks.py FOLDER SCENARIO..."""

import json
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning.pytorch as lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from lhopt_env import LHOpt
from lhopt_env.integrations import accelerate as with_accelerate
from lhopt_env.integrations import lightning as with_lightning
from lhopt_env.integrations import transformers as with_transformers

FOLDER = Path(sys.argv[1])
ROWS = torch.randn(32, 6, generator=torch.Generator().manual_seed(0))
BATCH, EPOCHS, STEPS = 4, 2, 8


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 2))

    def forward(self, x, return_loss=True):
        return {"loss": (self.layers(x) - x[:, :2].sin()).square().mean()}


def weights(model):
    parameters = (each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters())
    return torch.cat([each.detach().flatten() for each in parameters])


def check(model, optimizer):
    """The run was sharded, and equals one process's on the global batches."""
    alone = Network()
    expected = LHOpt(alone, STEPS)
    for batch in ROWS.split(2 * BATCH) * EPOCHS:
        alone(batch)["loss"].backward()
        expected.step()
        expected.zero_grad()
    assert all(isinstance(each, DTensor) for each in optimizer.param_groups[0]["params"])
    assert optimizer.steps == optimizer.total_steps == STEPS
    torch.testing.assert_close(weights(model), weights(alone), atol=1e-3, rtol=0)
    assert (weights(alone) - weights(Network())).abs().median() > 0.005


def fsdp_on_cpu():
    """Accelerate passes over its FSDP plugin on a CPU. This does what it does there on a GPU."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    PartialState(cpu=True)
    initialise = AcceleratorState.__init__

    def with_fsdp(state, *given, **named):
        initialise(state, *given, **named)
        if named.get("fsdp_plugin") is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, named["fsdp_plugin"]
            PartialState().distributed_type = DistributedType.FSDP

    return mock.patch.object(AcceleratorState, "__init__", with_fsdp)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = Network()

    def configure_model(self):
        for module in (self.network.layers[2], self.network):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.network(batch)["loss"]

    def validation_step(self, batch):
        self.log("val_loss", 10.0 - self.current_epoch + 2 * self.global_rank)

    def configure_optimizers(self):
        return with_lightning.use_lhopt(self, monitor="val_loss")


def check_lightning():
    def run(in_parts, resume=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=lightning.strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=in_parts),
            max_epochs=EPOCHS,
            callbacks=lightning.callbacks.ModelCheckpoint(FOLDER / f"{in_parts}", "{epoch}", save_top_k=-(not resume)),
            use_distributed_sampler=False,
            **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
        )
        loader = DataLoader(ROWS[dist.get_rank() :: 2], BATCH)
        trainer.fit(module := Module(), loader, [ROWS], ckpt_path=resume)
        module.network.reshard()
        check(module, trainer.optimizers[0])
        assert trainer.optimizers[0].history[-1]["validation"] == 11
        return weights(module)

    for in_parts in (True, False):
        assert torch.equal(run(in_parts), run(in_parts, FOLDER / f"{in_parts}" / "epoch=0.ckpt"))


def check_trainer():
    def run(resume=None):
        arguments = TrainingArguments(
            FOLDER / "trainer",
            use_cpu=True,
            fsdp=True,
            fsdp_config={"version": 2, "auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 30},
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=BATCH,
            train_sampling_strategy="sequential",
            eval_strategy="epoch",
            save_strategy="no" if resume else "epoch",
            disable_tqdm=True,
        )
        rows = [{"x": row} for row in ROWS]
        with fsdp_on_cpu():
            trainer = Trainer(Network(), arguments, train_dataset=rows, eval_dataset=rows[:8])
        optimizer = with_transformers.use_lhopt(trainer, monitor="eval_loss")
        trainer.train(resume)
        trainer.model.reshard()
        check(trainer.model, optimizer)
        first = next(entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
        assert optimizer.history[-1]["validation"] == first
        return weights(trainer.model)

    assert torch.equal(run(), run(str(FOLDER / "trainer" / "checkpoint-4")))


def sharding_accelerator(version=2):
    with fsdp_on_cpu():
        plugin = FullyShardedDataParallelPlugin(fsdp_version=version, state_dict_type="SHARDED_STATE_DICT")
        return Accelerator(cpu=True, fsdp_plugin=plugin)


def with_helper(accelerator):
    model, loader = accelerator.prepare(Network(), DataLoader(ROWS, BATCH))
    return model, with_accelerate.use_lhopt(accelerator, model, loader, EPOCHS), loader


def resume_accelerate(prepare):
    def run(resume):
        model, optimizer, loader = prepare(accelerator := sharding_accelerator())
        for epoch in range(EPOCHS):
            if epoch == 1:
                (accelerator.load_state if resume else accelerator.save_state)(str(FOLDER / prepare.__name__))
            for batch in loader if epoch or not resume else ():
                accelerator.backward(model(batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        check(model, optimizer.optimizer)
        return weights(model)

    assert torch.equal(run(resume=False), run(resume=True))


def together(accelerator):
    model = Network()
    return accelerator.prepare(model, LHOpt(model, STEPS), DataLoader(ROWS, BATCH))


def check_accelerate_without_the_helper():
    resume_accelerate(together)


def check_accelerate():
    resume_accelerate(with_helper)
    with pytest.raises(ValueError, match="not sharded yet"):
        with_accelerate.use_lhopt(sharding_accelerator(), Network())
    with pytest.raises(ValueError, match="FSDP version 1 flattens"):
        with_accelerate.use_lhopt(sharding_accelerator(version=1), Network())


def main(rank):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    # The frameworks look for these, but find the process group already there.
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    dist.init_process_group("gloo", (FOLDER / "store").as_uri(), timedelta(seconds=30), world_size=2, rank=rank)
    outcomes = {}
    for name in sys.argv[2:]:
        try:
            globals()[f"check_{name}"]()
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
        (FOLDER / f"{rank}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    # Forked, so that the frameworks are imported once.
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
