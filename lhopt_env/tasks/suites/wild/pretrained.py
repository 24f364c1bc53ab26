"""Jobs that build on a small network, which is pretrained when the task is built."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks import models
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites import data
from lhopt_env.tasks.suites.wild.shared import generator
from lhopt_env.tasks.task import Task

LENGTH, PROMPT, WIDTH = 16, 6, 32


def _pretrain(task: Task) -> Any:
    """The trained model, frozen. It is trained in float64, so that every CPU arrives at nearly the same weights."""
    job = Job(task, seed=0)
    optimizer = torch.optim.Adam(job.model.double().parameters(), 1e-2, eps=1e-5, fused=True)
    with job.randomness, torch.enable_grad():
        for step in range(task.steps):
            optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / task.steps)
            job.loss([part.double() if part.is_floating_point() else part for part in job.next_batch()]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return job.model.float().requires_grad_(False)


def _on_text(model: Callable[[], nn.Module], text: bytes, batch_size: int, steps: int, length: int = LENGTH) -> Task:
    rows = data.characters(text[:600_000], length)
    return on_rows(model, rows, held=256, batch_size=batch_size, steps=steps, loss=models.next_token_loss)


@cache
def _language_model() -> models.TransformerLM:
    model = partial(models.TransformerLM, data.CHARACTERS, LENGTH, WIDTH, depth=1, expansion=2)
    return _pretrain(_on_text(model, data.fortunes(), batch_size=16, steps=150))


class LoRA(nn.Module):
    """Hu et al. (2022): adds a product of rank 4 to a frozen layer. One factor starts at zero."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.lora_A, self.lora_B = nn.Linear(base.in_features, 4, False), nn.Linear(4, base.out_features, False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * self.lora_B(self.lora_A(x))


def _with_adapters(base: models.TransformerLM) -> nn.Module:
    model = copy.deepcopy(base)
    for name, layer in list(model.blocks.named_modules()):
        if isinstance(layer, nn.Linear):
            model.blocks.set_submodule(name, LoRA(layer))
    return model


def lora() -> Task:
    return _on_text(partial(_with_adapters, _language_model()), data.foldoc(), batch_size=8, steps=160)


class Prompted(nn.Module):
    """Lester et al. (2021): learns only some vectors that precede the text. They start as tokens' embeddings."""

    def __init__(self, base: models.TransformerLM) -> None:
        super().__init__()
        self.base = copy.deepcopy(base)
        self.prompt = nn.Parameter(base.embedding.weight[torch.randint(data.CHARACTERS, (PROMPT,))])

    def forward(self, tokens: Tensor) -> Tensor:
        base = self.base
        x = torch.cat([self.prompt.expand(len(tokens), -1, -1), base.embedding(tokens)], dim=1) + base.position.weight
        return base.head(base.norm(base.blocks(x)[:, PROMPT:]))


def prompt() -> Task:
    dates = generator(8).randint([1900, 1, 1], [2030, 13, 29], (8000, 3))
    text = " ".join(f"{year}-{month:02}-{day:02}" for year, month, day in dates).encode()
    return _on_text(partial(Prompted, _language_model()), text, batch_size=8, steps=200, length=LENGTH - PROMPT)


class Distillation(nn.Module):
    """Hinton et al. (2015): a student learns mostly from a frozen teacher's logits, at a temperature of 4."""

    def __init__(self, teacher: nn.Module) -> None:
        super().__init__()
        self.teacher, self.student = copy.deepcopy(teacher), models.mlp([196, 24, 24, 10])

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        logits, soft = self.student(images), (self.teacher(images) / 4).softmax(1)
        imitation = F.kl_div((logits / 4).log_softmax(1), soft, reduction="batchmean")
        return 0.9 * 4**2 * imitation + 0.1 * F.cross_entropy(logits, labels)


def distillation() -> Task:
    images, labels = data.fashion("train")
    on_fashion = partial(on_rows, held=2048, batch_size=64)
    network, loss = partial(models.mlp, [196, 96, 10], nn.GELU), models.classification_loss
    teacher = _pretrain(on_fashion(network, images.flatten(1), labels, steps=200, loss=loss))
    return on_fashion(partial(Distillation, teacher), images.flatten(1), labels, steps=280)
