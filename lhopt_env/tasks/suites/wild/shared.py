"""What several `wild` tasks use."""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from lhopt_env.tasks import rows
from lhopt_env.tasks.suites import data


def generator(seed: int) -> np.random.RandomState:
    """NumPy never changes these streams. Data computed from them in float64 rounds to the same float32 on any CPU."""
    return np.random.RandomState(seed)


def recorded(values: np.ndarray) -> np.ndarray:
    """To three decimals. Of millions of float64 values, one may lie so near a float32 tie that CPUs disagree on it."""
    return values.round(3) + 0.0  # Adding zero drops the sign of a zero, which a hash of the bytes would see.


def digits() -> tuple[np.ndarray, np.ndarray]:
    """The handwritten digits and their labels, in a fixed random order."""
    images, labels = rows.digits()
    order = data.fixed_order(len(images)).numpy()
    return images[order], labels[order]


def pixels_of(picture: Tensor, side: int) -> tuple[np.ndarray, Tensor]:
    """The places and the colours of `[1, channels, height, width]`, enlarged to `side`, in a fixed random order."""
    colours = F.interpolate(picture.double(), size=side, mode="bilinear").view(-1, side**2).T
    # Whole levels, as an image file holds, away from the ties that the rounding of a CPU could decide.
    colours = (255 * colours + 0.4321).floor() / 255
    points = np.stack(np.meshgrid(*[np.linspace(-1, 1, side)] * 2), axis=-1).reshape(-1, 2)
    order = data.fixed_order(side**2).numpy()
    return points[order], colours[order]


def thumbnails() -> tuple[Tensor, Tensor]:
    """Fashion-MNIST at a side of 7: `[examples, 49]` whole grey levels from 0 to 255, and labels."""
    images, labels = data.fashion("train")
    sums = (4 * 255 * images).round().long().view(-1, 7, 2, 7, 2).sum((2, 4))
    return sums.flatten(1) // 16, labels
