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
# Each is the function `module.name` of the package `wild`, and is called `wild-name`.
_WILD_DEVELOPMENT = {
    "fields.siren": "A sine network fitted to a signal, in one whole batch.",
    "discrete.graph": "A graph convolutional network: one whole batch, few labels.",
    "discrete.factorisation": "Matrix factorisation of ratings.",
    "supervised.noisy": "An MLP on 160 digits, with fresh noise on each pass.",
    "unlabelled.vae": "A variational autoencoder on Fashion-MNIST.",
    "supervised.forecast": "N-BEATS, which forecasts seasonal series under an absolute loss.",
    "pretrained.lora": "LoRA adapters on a small frozen language model.",
    "discrete.fasttext": "A fastText classifier of WordNet's definitions.",
    "supervised.logistic": "Logistic regression from zeros on Fashion-MNIST.",
    "supervised.short": "24 steps of a ConvNet on Fashion-MNIST.",
    "unlabelled.diffusion": "A denoising diffusion model of digits.",
    "unlabelled.contrastive": "SimCLR on Fashion-MNIST.",
    "fields.grid_field": "Feature grids with a small decoder, fitted to an image.",
    "fields.pinn": "A physics-informed network for Burgers' equation.",
    "discrete.two_towers": "A two-tower recommender with in-batch negatives.",
    "supervised.table": "An MLP on a table whose columns and target are not scaled.",
    "supervised.augmented": "A ConvNet on 256 Fashion-MNIST images, shifted and flipped.",
    "pretrained.distillation": "A small MLP that learns from a frozen teacher.",
    "reinforcement.policy_gradient": "REINFORCE on a vectorised control problem.",
    "pretrained.prompt": "Prompt tuning of a small frozen language model.",
    "supervised.long": "30,000 steps of a small MLP, on small batches of fresh data.",
    "probabilistic.flow": "A normalising flow of Fashion-MNIST.",
    "geometric.knowledge_graph": "Knowledge-graph embeddings.",
    "geometric.splatting": "2D Gaussian splatting of an image.",
    "scientific.neural_ode": "A neural ODE fitted to trajectories.",
    "sequences.state_space": "A diagonal state-space model (S4D) that classifies sequences.",
    "sequences.ctc": "Recognition of unaligned strings of digits, under the CTC loss.",
    "sequences.spiking": "A spiking network with surrogate gradients.",
    "scientific.neural_operator": "A Fourier neural operator.",
    "probabilistic.gaussian_process": "A sparse variational Gaussian process.",
    "probabilistic.survival": "Cox survival analysis.",
    "scientific.potential": "An interatomic potential, trained on energies and forces.",
    "scientific.kan": "A Kolmogorov-Arnold network.",
}
_WILD_TEST = {
    "structured.crf": "An LSTM under a conditional random field, which splits text into words.",
    "structured.ranking": "Learning to rank with LambdaRank.",
    "finance.hawkes": "A Hawkes process fitted to a stream of events.",
    "finance.hedging": "Deep hedging of an option, under a measure of tail risk.",
    "quantum.wave_function": "Variational Monte Carlo for a ring of spins.",
    "vision.bundle_adjustment": "Bundle adjustment of cameras and points.",
    "vision.segmentation": "A U-Net that segments pictures of cells.",
    "units.capsules": "A capsule network with routing by agreement.",
    "units.quantised": "Quantisation-aware training at two bits, with learned steps.",
    "unrolled.cellular_automaton": "A neural cellular automaton that grows a picture.",
    "unrolled.meta_learning": "MAML on sine waves, with second derivatives.",
    "audio.synthesiser": "A differentiable synthesiser (DDSP) under a spectral loss.",
}


def _wild_name(place: str) -> str:
    return "wild-" + place.partition(".")[2].replace("_", "-")


def _lazy(place: str, summary: str) -> Callable[[], Task]:
    def build() -> Task:
        module, _, function = f"{__name__}.{place}".replace("-", "_").rpartition(".")
        return getattr(import_module(module), function)()

    build.__doc__ = summary
    return build


WILD_DEVELOPMENT, WILD_TEST = (tuple(map(_wild_name, half)) for half in (_WILD_DEVELOPMENT, _WILD_TEST))
SUITE_TASKS: dict[str, Callable[[], Task]] = {
    name: _lazy(f"{module}.{name}", summary)
    for module, summaries in (("standard", DEVELOPMENT | TEST), ("far", FAR))
    for name, summary in summaries.items()
} | {_wild_name(place): _lazy(f"wild.{place}", summary) for place, summary in (_WILD_DEVELOPMENT | _WILD_TEST).items()}
