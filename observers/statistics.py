"""Scalar statistics. Each maps `Sums` to `[members, scopes]`, and is zero where the scope has no data."""

import numpy as np

from lhopt_env.observers.sums import Sums

# Beyond this many micro-batches the signal is smaller than the error of its estimate.
LARGEST_NOISE_SCALE = 1e3


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros(top.shape), where=bottom > 0)


def log_ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    quotient = ratio(top, bottom)
    return np.log(quotient, out=np.zeros(quotient.shape), where=quotient > 0)


def log_noise_scale(s: Sums) -> np.ndarray:
    """log tr(Cov g) / |E g|^2, in micro-batches: B_simple of McCandlish et al. 2018.

    For independent g and p, E g.p = |E g|^2 and E |g - p|^2 / 2 = tr(Cov g). At a high rate consecutive gradients
    oppose each other and g.p goes negative, hence the clamp.
    """
    noise = (s.gg + s.pp) / 2 - s.gp
    signal = np.maximum(s.gp, noise / LARGEST_NOISE_SCALE)
    return log_ratio(np.maximum(noise, signal / LARGEST_NOISE_SCALE), signal)


def trust_ratio(s: Sums) -> np.ndarray:
    """|w| / |u|, from LAMB (You et al. 2020)."""
    return np.sqrt(ratio(s.ww, s.uu))


def log_trust_ratio(s: Sums) -> np.ndarray:
    """log(1 + |w| / |u|)."""
    return np.log1p(trust_ratio(s))


def momentum_gradient_ratio(s: Sums) -> np.ndarray:
    """|g| / |m|."""
    return np.sqrt(ratio(s.gg, s.mm))


def log_momentum_gradient_ratio(s: Sums) -> np.ndarray:
    """log |g| / |m|."""
    return log_ratio(s.gg, s.mm) / 2


def cosine_gradient_momentum(s: Sums) -> np.ndarray:
    """g.m / |g| |m|."""
    return ratio(s.gm, np.sqrt(s.gg * s.mm))


def cosine_gradient_update(s: Sums) -> np.ndarray:
    """g.u / |g| |u|. Positive where a longer last step would have lowered the loss further."""
    return ratio(s.gu, np.sqrt(s.gg * s.uu))


def cosine_gradient_weights(s: Sums) -> np.ndarray:
    """g.w / |g| |w|."""
    return ratio(s.gw, np.sqrt(s.gg * s.ww))


def cosine_consecutive_gradients(s: Sums) -> np.ndarray:
    """g.p / |g| |p|. It goes on where the noise scale is clamped."""
    return ratio(s.gp, np.sqrt(s.gg * s.pp))


def mean_update(s: Sums) -> np.ndarray:
    """The mean of |u| over the coordinates."""
    return ratio(s.u_abs, s.size)


def log_update_rms(s: Sums) -> np.ndarray:
    """The log of the root mean square of u."""
    return log_ratio(s.uu, s.size) / 2


def gradient_variance_fraction(s: Sums) -> np.ndarray:
    """The share of coordinates whose variance, estimated as (g - p)^2 / 2, is over the threshold."""
    return ratio(s.varying, s.size)


def log_second_over_sixth_moment(s: Sums) -> np.ndarray:
    """log sum g^2 - log sum g^6, which libinephany 0.19 calls the log noise scale.

    For comparison only: it measures no noise, and changes with the loss's unit.
    """
    return log_ratio(s.g_second, s.g_sixth)
