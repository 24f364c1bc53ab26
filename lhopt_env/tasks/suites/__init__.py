"""The benchmark suites' tasks on real data. Nothing is imported or read until a task is built."""

from collections.abc import Callable
from importlib import import_module

from lhopt_env.tasks.task import Task

DEVELOPMENT = {
    "fashion-mlp": "A tanh MLP that classifies Fashion-MNIST from unscaled pixels.",
    "fashion-autoencoder": "A deep autoencoder on Fashion-MNIST.",
    "fashion-convnet": "A ConvNet without normalisation on Fashion-MNIST.",
    "fashion-resnet": "A ResNet with batch norm on Fashion-MNIST.",
    "fortunes-gru": "A GRU language model on the characters of fortune cookies.",
    "foldoc-transformer": "A pre-norm transformer on the characters of a computing dictionary.",
    "wordnet-tied": "A pre-norm transformer with tied weights on the characters of WordNet's definitions.",
    "fortunes-experts": "A mixture of experts with its balancing loss on the characters of fortune cookies.",
}
TEST = {
    "fashion-wideresnet": "A WideResNet with batch norm on Fashion-MNIST.",
    "foldoc-lstm": "An LSTM language model on the characters of a computing dictionary.",
    "wordnet-postnorm": "A post-norm transformer on the characters of WordNet's definitions.",
    "text-multitask": "Two language models and a classifier that take turns on one convolutional trunk.",
}
FAR = {
    "far-large": "A transformer with 3.2 million weights on the characters of a computing dictionary.",
    "far-long": "30,000 steps of an MLP on Fashion-MNIST.",
    "far-small-data": "200 epochs of an MLP on 2,048 Fashion-MNIST images.",
    "far-encoder": "Fine-tunes the pretrained MiniLM encoder to classify WordNet's definitions.",
    "far-language-model": "Fine-tunes the pretrained Pythia-14M on WordNet's definitions.",
}


def _lazy(module: str, name: str, summary: str) -> Callable[[], Task]:
    def build() -> Task:
        return getattr(import_module(f"{__name__}.{module}"), name.replace("-", "_"))()

    build.__doc__ = summary
    return build


SUITE_TASKS: dict[str, Callable[[], Task]] = {
    name: _lazy(module, name, summary)
    for module, summaries in (("standard", DEVELOPMENT | TEST), ("far", FAR))
    for name, summary in summaries.items()
}
