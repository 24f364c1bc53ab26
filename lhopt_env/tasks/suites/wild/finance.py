"""Models of markets, on simulated orders and prices."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks import models
from lhopt_env.tasks.rows import on_rows
from lhopt_env.tasks.suites.wild.shared import generator, recorded
from lhopt_env.tasks.task import Task

KINDS = 160
SHARES, DATES, SPOT = 4, 6, 100.0


class Hawkes(nn.Module):
    """Hawkes (1971), with an exponential kernel for each pair of kinds of event. What is positive is kept as its log.

    The loss is minus the log likelihood per event.
    """

    def __init__(self) -> None:
        super().__init__()
        self.log_base = nn.Parameter(torch.full((KINDS,), 0.1 / KINDS).log())
        self.log_branching = nn.Parameter(torch.empty(KINDS, KINDS).uniform_(0.1 / KINDS, 1 / KINDS).log())
        self.log_decay = nn.Parameter(torch.zeros(KINDS, KINDS))

    def forward(self, times: Tensor, kinds: Tensor) -> Tensor:
        """Both are `[examples, events]`. An example is watched from time zero until its last event."""
        base = self.log_base.exp()
        branching, decay = (F.embedding(kinds, table).exp() for table in (self.log_branching, self.log_decay))
        # Entry `[example, i, j]` is about the effect of event i on event j. A tail is cut off before it is slow.
        targets, waits = kinds[:, None].expand(-1, kinds.shape[1], -1), times[:, None] - times[:, :, None]
        rates = decay.gather(2, targets)
        kicks = (branching.gather(2, targets) * rates * (-(rates * waits).clamp(0, 30)).exp()).triu(1)
        offspring = branching * (1 - (-(decay * waits[:, :, -1:]).clamp(max=30)).exp())
        expected = base.sum() * times[:, -1].sum() + offspring.sum()
        return (expected - (base[kinds] + kicks.sum(1)).log().sum()) / kinds.numel()


def hawkes() -> Task:
    """One stream of orders, drawn a generation at a time and cut into pieces. Each kind sets off a few others."""
    rng, size, events, links = generator(22), 16_000, 16, 6
    targets, delays = rng.randint(KINDS, size=(KINDS, links)), np.exp(rng.uniform(-2, 1.5, (KINDS, links)))
    fertility, popularity, founders = rng.uniform(0.5, 0.9, KINDS), np.arange(1, KINDS + 1) ** -0.5, size * events // 2
    times = [rng.uniform(0, 8 * founders, founders)]
    kinds = [rng.choice(KINDS, founders, p=popularity / popularity.sum())]
    while len(times[-1]):
        parents = np.arange(len(times[-1])).repeat(rng.poisson(fertility[kinds[-1]]))
        link = kinds[-1][parents], rng.randint(links, size=len(parents))
        times.append(times[-1][parents] + rng.exponential(delays[link]))
        kinds.append(targets[link])
    order = np.concatenate(times).argsort()[: size * (events + 1)].reshape(size, -1)[rng.permutation(size)]
    when, what = np.concatenate(times)[order], np.concatenate(kinds)[order]
    return on_rows(Hawkes, recorded(when[:, 1:] - when[:, :1]), what[:, 1:], held=1536, batch_size=8, steps=320)


class Hedger(nn.Module):
    """Deep hedging (Buehler et al. 2019) of a call on the best of several shares, with a fee on each trade.

    The call was sold at about its fair price. The loss is the mean of the worst fifth of the costs, in Rockafellar's
    and Uryasev's (2000) form, which learns the threshold of that fifth.
    """

    PREMIUM, FEE, TAIL = 6.4, 0.001, 0.2

    def __init__(self) -> None:
        super().__init__()
        self.strategy, self.threshold = models.mlp([3 * SHARES + 1, 32, 32, SHARES]), nn.Parameter(torch.zeros(()))

    def forward(self, prices: Tensor, volatilities: Tensor) -> Tensor:
        """`prices` is `[paths, dates + 1, shares]`, and `volatilities` is `[paths, dates, shares]`."""
        left = torch.linspace(1, 1 / DATES, DATES, device=prices.device)[:, None].expand(len(prices), -1, -1)
        holdings = [torch.zeros_like(prices[:, 0])]
        for market in torch.cat([10 * (prices[:, :-1] / SPOT).log(), volatilities, left], dim=2).unbind(1):
            holdings.append(self.strategy(torch.cat([market, holdings[-1]], dim=1)))
        held = torch.stack(holdings, dim=1)
        trading = self.FEE * prices[:, :-1] * held.diff(dim=1).abs() - held[:, 1:] * prices.diff(dim=1)
        costs = (prices[:, -1].amax(1) - SPOT).relu() - self.PREMIUM + trading.sum((1, 2))
        return self.threshold + (costs - self.threshold).relu().mean() / self.TAIL


def hedging() -> Task:
    """Weekly prices with no drift, under Heston's (1993) model, in which the variance rises as the price falls."""
    rng, shape, week = generator(23), (60_000, SHARES), 1 / 52
    prices, variances = [np.full(shape, SPOT)], [np.full(shape, 0.04)]
    for own, other in rng.randn(DATES, 2, *shape):
        variance, deviation = variances[-1], np.sqrt(variances[-1] * week)
        prices.append(prices[-1] * np.exp(deviation * own - deviation**2 / 2))
        variances.append(np.abs(variance + 2 * (0.04 - variance) * week + 0.6 * deviation * (0.6 * other - 0.8 * own)))
    columns = recorded(np.stack(prices, axis=1)), recorded(np.sqrt(np.stack(variances[:-1], axis=1)))
    return on_rows(Hedger, *columns, held=8192, batch_size=64, steps=210, held_batch_size=4096)
