"""The tasks of the `far` suite, each outside the range that policies are trained on."""

import copy
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks import models
from lhopt_env.tasks.examples import Examples, held_out
from lhopt_env.tasks.suites import data, standard
from lhopt_env.tasks.task import Task

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "EleutherAI/pythia-14m"


def far_large() -> Task:
    train, validation = standard.characters(data.foldoc(), held=256)
    return Task(
        partial(models.TransformerLM, data.CHARACTERS, standard.LENGTH, width=256, depth=4, heads=4),
        models.next_token_loss,
        Examples((train,), 8),
        held_out(validation, batch_size=64),
        steps=250,
        name="far-large",
    )


def far_long() -> Task:
    def network() -> nn.Module:
        return nn.Sequential(nn.Flatten(), models.mlp([196, 48, 32, 10]))

    return standard.classify_fashion("far-long", network, batch_size=32, steps=30_000)


def far_small_data() -> Task:
    images, labels = data.fashion("train")
    return Task(
        lambda: nn.Sequential(nn.Flatten(), models.mlp([196, 64, 64, 10])),
        models.classification_loss,
        Examples((images[:2048], labels[:2048]), 64),
        held_out(*data.fashion("t10k")),
        steps=200 * 2048 // 64,
        name="far-small-data",
    )


def _transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("The fine-tuning tasks need transformers: pip install 'lhopt-env[bench]'.") from error
    return transformers


class MeanPooled(nn.Module):
    """A pretrained encoder, with a new linear head on the mean of its tokens. Returns its loss."""

    def __init__(self, encoder: Any, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = copy.deepcopy(encoder), nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        features = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return F.cross_entropy(self.head((features * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)), labels)


def far_encoder() -> Task:
    transformers = _transformers()
    encoder = transformers.AutoModel.from_pretrained(ENCODER, dtype=torch.float32)
    encoder.pooler = None
    definitions, labels = data.glosses()
    held, used = 512, 4608
    encoded = transformers.AutoTokenizer.from_pretrained(ENCODER)(
        definitions[:used], padding="max_length", truncation=True, max_length=12, return_tensors="pt"
    )
    tensors = (encoded["input_ids"], encoded["attention_mask"], labels[:used])
    return Task(
        partial(MeanPooled, encoder, data.GLOSS_CLASSES),
        models.own_loss,
        Examples(tuple(tensor[held:] for tensor in tensors), 16),
        held_out(*(tensor[:held] for tensor in tensors), batch_size=64),
        steps=80,
        name="far-encoder",
    )


def _causal_loss(model: Any, batch: Sequence[Tensor]) -> Tensor:
    return model(batch[0], labels=batch[0]).loss


def far_language_model() -> Task:
    transformers = _transformers()
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32, use_cache=False)
    text = data.wordnet()[:200_000].decode("latin-1")
    tokens = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(text)["input_ids"]
    train, validation = data.passages(torch.tensor(tokens), 32, held=96)
    return Task(
        partial(copy.deepcopy, model),
        _causal_loss,
        Examples((train,), 4),
        held_out(validation, batch_size=8),
        steps=80,
        name="far-language-model",
    )
