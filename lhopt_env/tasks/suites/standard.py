"""The tasks of the `standard` suite. A change to one of them invalidates its stored peer results."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from lhopt_env.tasks import models
from lhopt_env.tasks.examples import Examples, held_out
from lhopt_env.tasks.suites import data, networks
from lhopt_env.tasks.suites.data import CHARACTERS
from lhopt_env.tasks.task import Task

LENGTH = 32


def classify_fashion(
    name: str, network: Callable[[], nn.Module], batch_size: int, steps: int, white: float = 1.0
) -> Task:
    (images, labels), (held_images, held_labels) = data.fashion("train"), data.fashion("t10k")
    return Task(
        lambda: nn.Sequential(networks.RandomShift(), network()),
        models.classification_loss,
        Examples((white * images, labels), batch_size),
        held_out(white * held_images[:5000], held_labels[:5000], batch_size=250),
        steps=steps,
        name=name,
    )


def characters(text: bytes, held: int = 1024) -> tuple[Tensor, Tensor]:
    return data.passages(data.encode(data.squeeze(text)), LENGTH, held)


def predict_characters(name: str, text: bytes, network: Callable[[], nn.Module], batch_size: int, steps: int) -> Task:
    train, validation = characters(text)
    return Task(
        network,
        models.next_token_loss,
        Examples((train,), batch_size),
        held_out(validation, batch_size=64),
        steps=steps,
        name=name,
    )


def fashion_mlp() -> Task:
    # Pixels from 0 to 255 saturate a tanh, so this task wants a far lower rate than the others.
    def network() -> nn.Module:
        return nn.Sequential(nn.Flatten(), models.mlp([196, 96, 64, 64, 10], nn.Tanh))

    return classify_fashion("fashion-mlp", network, batch_size=128, steps=1400, white=255.0)


def fashion_autoencoder() -> Task:
    train, validation = (data.fashion(part)[0].flatten(1) for part in ("train", "t10k"))
    return Task(
        partial(models.mlp, [196, 96, 48, 24, 48, 96, 196], nn.ELU),
        models.regression_loss,
        Examples((train,), 128),
        held_out(validation),
        steps=1200,
        name="fashion-autoencoder",
    )


def fashion_convnet() -> Task:
    return classify_fashion("fashion-convnet", partial(models.convnet, [1, 16, 32, 48], 14, 10), 32, steps=750)


def fashion_resnet() -> Task:
    network = partial(networks.resnet, [12, 12, 24, 24], [1, 2, 1], 10, pre_activation=False)
    return classify_fashion("fashion-resnet", network, batch_size=16, steps=400)


def fashion_wideresnet() -> Task:
    network = partial(networks.resnet, [8, 24, 48], [2, 2], 10, pre_activation=True)
    return classify_fashion("fashion-wideresnet", network, batch_size=24, steps=450)


def fortunes_gru() -> Task:
    network = partial(models.RecurrentLM, CHARACTERS, 24, 64, nn.GRU)
    return predict_characters("fortunes-gru", data.fortunes(), network, batch_size=16, steps=320)


def foldoc_lstm() -> Task:
    network = partial(models.RecurrentLM, CHARACTERS, 24, 80, nn.LSTM)
    return predict_characters("foldoc-lstm", data.foldoc(), network, batch_size=16, steps=450)


def foldoc_transformer() -> Task:
    network = partial(models.TransformerLM, CHARACTERS, LENGTH, width=32, depth=2)
    return predict_characters("foldoc-transformer", data.foldoc(), network, batch_size=16, steps=420)


def wordnet_tied() -> Task:
    network = partial(models.TransformerLM, CHARACTERS, LENGTH, width=48, depth=2, expansion=2, tied=True)
    return predict_characters("wordnet-tied", data.wordnet(), network, batch_size=8, steps=500)


def wordnet_postnorm() -> Task:
    network = partial(models.TransformerLM, CHARACTERS, LENGTH, width=32, depth=3, expansion=2, pre_norm=False)
    return predict_characters("wordnet-postnorm", data.wordnet(), network, batch_size=8, steps=420)


def fortunes_experts() -> Task:
    train, validation = characters(data.fortunes())
    return Task(
        partial(networks.ExpertLM, CHARACTERS, LENGTH, width=32, hidden=96, experts=4),
        models.own_loss,
        Examples((train,), 16),
        held_out(validation, batch_size=64),
        steps=380,
        name="fortunes-experts",
    )


def text_multitask() -> Task:
    held = 512
    definitions, labels = data.glosses()
    openings = data.encode("".join(text[:LENGTH].ljust(LENGTH) for text in definitions).encode("latin-1"))
    openings = openings.view(-1, LENGTH)
    train: dict[str, tuple[Tensor, ...]] = {"glosses": (openings[held:], labels[held:])}
    validation: dict[str, tuple[Tensor, ...]] = {"glosses": (openings[:held], labels[:held])}
    for name, text in (("fortunes", data.fortunes()), ("foldoc", data.foldoc())):
        rows, held_rows = characters(text, held)
        train[name], validation[name] = (rows,), (held_rows,)
    outputs = {"glosses": data.GLOSS_CLASSES, "fortunes": CHARACTERS, "foldoc": CHARACTERS}
    return Task(
        lambda: networks.SharedTrunk(networks.CausalConvolutions(CHARACTERS, 48, depth=3), 48, outputs),
        models.own_loss,
        networks.Alternating({name: Examples(tensors, 16) for name, tensors in train.items()}),
        networks.Alternating({name: held_out(*tensors, batch_size=64) for name, tensors in validation.items()}),
        steps=420,
        name="text-multitask",
    )
