"""What only a real GPU has: cuDNN, mixed precision, NCCL and the frameworks' own placement."""

import io
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

from lhopt_env import LHOpt
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.named import NAMED_TASKS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def train(job, optimizer, steps, dtype=None, forward=None):
    scaler = torch.amp.GradScaler(enabled=dtype is torch.float16)
    with job.randomness:
        for _ in range(steps):
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                loss = job.task.loss(forward or job.model, job.next_batch())
            scaler.scale(loss).backward()
            scaler.step(optimizer, loss=loss)
            scaler.update()
            optimizer.zero_grad()
    return job.validate()


def final_loss(name, device, **options):
    job = Job(NAMED_TASKS[name](), 0, device)
    return train(job, LHOpt(job.model, 150), 150, **options)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["digits-conv", "docs-gru", "docs-transformer"])
def test_cuda_ends_near_the_cpu(name, dtype):
    assert final_loss(name, "cuda", dtype=dtype) == pytest.approx(final_loss(name, "cpu"), abs=0.08)


def test_cuda_resumes_exactly_from_a_file_read_to_the_cpu():
    whole, parts = (Job(NAMED_TASKS["digits-mlp"](), 0, "cuda") for _ in range(2))
    first, file = LHOpt(parts.model, 80), io.BytesIO()
    train(parts, first, 37)
    torch.save(first.state_dict(), file)
    second = LHOpt(parts.model, 80)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True))
    assert train(parts, second, 43) == train(whole, LHOpt(whole.model, 80), 80)


def test_cuda_takes_sparse_tables_and_weights_in_bfloat16():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(500, 16, sparse=True), nn.Linear(16, 160), nn.GELU(), nn.Linear(160, 160))
    model.to("cuda", torch.bfloat16)
    optimizer, losses = LHOpt(model, 200), []
    for tokens in torch.randint(500, (200, 128), device="cuda"):
        losses.append(nn.functional.cross_entropy(model(tokens).float(), tokens % 160))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.1 * math.log(160)


@pytest.fixture
def nccl(tmp_path):
    distributed.init_process_group("nccl", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("nccl")
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_cuda_trains_under_nccl_on_one_rank(wrapper):
    from torch.distributed.fsdp import fully_shard

    job = Job(NAMED_TASKS["digits-mlp"](), 0, "cuda")
    wrapped = nn.parallel.DistributedDataParallel(job.model) if wrapper == "ddp" else fully_shard(job.model)
    assert train(job, LHOpt(wrapped, 150), 150, forward=wrapped) < 0.2


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_cuda_under_lightning_which_moves_the_model_itself(precision):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

        def training_step(self, x, _):
            return (self.network(x) - x[:, :2].sum(1, keepdim=True)).square().mean()

        def configure_optimizers(self):
            return LHOpt(self, 120)

    torch.manual_seed(0)
    module, x = Module(), torch.randn(120 * 32, 8)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cuda", devices=1, max_epochs=1, precision=precision, **options)
    trainer.fit(module, DataLoader(x, 32))
    assert module.training_step(x, 0) < 0.01


@pytest.mark.parametrize("name", NAMED_TASKS)
def test_cuda_populations_of_the_latest_version_follow_the_cpu(name):
    def losses(device):
        envs = gym.make_vec("LHOpt-v2", 4, task=name, steps=30, decisions=2, device=device, compile=device == "cuda")
        envs.reset(seed=0)
        return envs.step(np.zeros(envs.action_space.shape))[4]["loss"]

    np.testing.assert_allclose(losses("cuda"), losses("cpu"), rtol=0.03)
