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
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites import data, standard
from lhopt_env.tasks.task import Task

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "EleutherAI/pythia-14m"


def far_large() -> Task:
    network = partial(models.TransformerLM, data.CHARACTERS, standard.LENGTH, width=256, depth=4, heads=4)
    return standard.predict_characters(data.foldoc(), network, held=256, batch_size=8, steps=250)


def far_long() -> Task:
    return standard.classify_fashion(partial(standard.on_pixels, 48, 32), batch_size=32, steps=30_000)


def far_small_data() -> Task:
    (images, labels), network = data.fashion("train"), partial(standard.on_pixels, 64, 64)
    train, validation = Examples((images[:2048], labels[:2048]), 64), held_out(*data.fashion("t10k"))
    return Task(network, models.classification_loss, train, validation, steps=200 * len(train))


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
    used = 4608
    encoded = transformers.AutoTokenizer.from_pretrained(ENCODER)(
        definitions[:used], padding="max_length", truncation=True, max_length=12, return_tensors="pt"
    )
    tensors = (encoded["input_ids"], encoded["attention_mask"], labels[:used])
    model = partial(MeanPooled, encoder, data.GLOSS_CLASSES)
    return on_rows(model, *tensors, held=512, batch_size=16, steps=80, held_batch_size=64)


def _causal_loss(model: Any, batch: Sequence[Tensor]) -> Tensor:
    return model(batch[0], labels=batch[0]).loss


def far_language_model() -> Task:
    transformers = _transformers()
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32, use_cache=False)
    text = data.wordnet()[:200_000].decode("latin-1")
    tokens = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(text)["input_ids"]
    rows, build = data.passages(torch.tensor(tokens), 32), partial(copy.deepcopy, model)
    return on_rows(build, rows, held=96, batch_size=4, steps=80, loss=_causal_loss, held_batch_size=8)
