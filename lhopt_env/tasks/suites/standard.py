"""The tasks of the `standard` suite. A change to one of them invalidates its stored peer results."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from lhopt_env.tasks import models
from lhopt_env.tasks.examples import Examples, held_out
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites import data, networks
from lhopt_env.tasks.suites.data import CHARACTERS
from lhopt_env.tasks.suites.networks import Alternating
from lhopt_env.tasks.task import Task

LENGTH = 32


def classify_fashion(network: Callable[[], nn.Module], batch_size: int, steps: int, white: float = 1.0) -> Task:
    (images, labels), (held_images, held_labels) = data.fashion("train"), data.fashion("t10k")
    return Task(
        lambda: nn.Sequential(networks.RandomShift(), network()),
        models.classification_loss,
        Examples((white * images, labels), batch_size),
        held_out(white * held_images[:5000], held_labels[:5000], batch_size=250),
        steps=steps,
    )


def predict_characters(text: bytes, network: Callable[[], nn.Module], **options: Any) -> Task:
    """The options are those of `on_rows`."""
    usual: dict[str, Any] = {"held": 1024, "held_batch_size": 64, "loss": models.next_token_loss}
    return on_rows(network, data.characters(text, LENGTH), **usual | options)


def on_pixels(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    return nn.Sequential(nn.Flatten(), models.mlp([196, *widths, 10], activation))


def fashion_mlp() -> Task:
    # Pixels from 0 to 255 saturate a tanh, so this task wants a far lower rate than the others.
    return classify_fashion(partial(on_pixels, 96, 64, 64, activation=nn.Tanh), batch_size=128, steps=1400, white=255.0)


def fashion_autoencoder() -> Task:
    train, validation = (data.fashion(part)[0].flatten(1) for part in ("train", "t10k"))
    network = partial(models.mlp, [196, 96, 48, 24, 48, 96, 196], nn.ELU)
    return Task(network, models.regression_loss, Examples((train,), 128), held_out(validation), steps=1200)


def fashion_convnet() -> Task:
    return classify_fashion(partial(models.convnet, [1, 16, 32, 48], 14, 10), 32, steps=750)


def fashion_resnet() -> Task:
    network = partial(networks.resnet, [12, 12, 24, 24], [1, 2, 1], 10, pre_activation=False)
    return classify_fashion(network, batch_size=16, steps=400)


def fashion_wideresnet() -> Task:
    network = partial(networks.resnet, [8, 24, 48], [2, 2], 10, pre_activation=True)
    return classify_fashion(network, batch_size=24, steps=450)


def fortunes_gru() -> Task:
    network = partial(models.RecurrentLM, CHARACTERS, 24, 64, nn.GRU)
    return predict_characters(data.fortunes(), network, batch_size=16, steps=320)


def foldoc_lstm() -> Task:
    network = partial(models.RecurrentLM, CHARACTERS, 24, 80, nn.LSTM)
    return predict_characters(data.foldoc(), network, batch_size=16, steps=450)


def foldoc_transformer() -> Task:
    network = partial(models.TransformerLM, CHARACTERS, LENGTH, width=32, depth=2)
    return predict_characters(data.foldoc(), network, batch_size=16, steps=420)


def wordnet_tied() -> Task:
    network = partial(models.TransformerLM, CHARACTERS, LENGTH, width=48, depth=2, expansion=2, tied=True)
    return predict_characters(data.wordnet(), network, batch_size=8, steps=500)


def wordnet_postnorm() -> Task:
    network = partial(models.TransformerLM, CHARACTERS, LENGTH, width=32, depth=3, expansion=2, pre_norm=False)
    return predict_characters(data.wordnet(), network, batch_size=8, steps=420)


def fortunes_experts() -> Task:
    network = partial(networks.ExpertLM, CHARACTERS, LENGTH, width=32, hidden=96, experts=4)
    return predict_characters(data.fortunes(), network, batch_size=16, steps=380, loss=models.own_loss)


def text_multitask() -> Task:
    held = 512
    definitions, labels = data.glosses()
    openings = data.encode("".join(text[:LENGTH].ljust(LENGTH) for text in definitions).encode("latin-1"))
    columns = {
        "glosses": (openings.view(-1, LENGTH), labels),
        "fortunes": (data.characters(data.fortunes(), LENGTH),),
        "foldoc": (data.characters(data.foldoc(), LENGTH),),
    }
    outputs = {"glosses": data.GLOSS_CLASSES, "fortunes": CHARACTERS, "foldoc": CHARACTERS}
    return Task(
        lambda: networks.SharedTrunk(networks.CausalConvolutions(CHARACTERS, 48, depth=3), 48, outputs),
        models.own_loss,
        Alternating({name: Examples(tuple(c[held:] for c in own), 16) for name, own in columns.items()}),
        Alternating({name: held_out(*(c[:held] for c in own), batch_size=64) for name, own in columns.items()}),
        steps=420,
    )
