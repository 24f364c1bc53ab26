"""The update rules, and which of them each parameter gets."""

import math

import torch

from lhopt_env.optim.params import Param
from lhopt_env.optim.rules.adam import Adam
from lhopt_env.optim.rules.base import Rule
from lhopt_env.optim.rules.muon import Muon
from lhopt_env.optim.rules.sgd import PlainSgd, Sgd
from lhopt_env.optim.rules.shampoo import Shampoo
from lhopt_env.optim.settings import OptimSettings

# The most rows that Shampoo whitens. Most rows of a larger table have no gradient at a step, and a larger head has
# large gradients in few of its rows, which a fixed RMS would push far too hard.
MOST_ROWS = {"embedding": 256, "head": 4096}
# From this many weights on, Shampoo's state is no larger than AdamW's. Below, it spends a few MB to be better.
COMPACT_FROM = 250_000
# From this many on, whitening is most of a step's time, and some of its gain in steps is given up for that.
LARGE_MODEL = 2_000_000


def rule_for(param: Param, settings: OptimSettings, weights: int, whitened: bool | None = None) -> Rule:
    """For a parameter of a model with so many `weights`. `whitened` overrules what its shape would get."""
    if settings.rule == "sgd":
        return Sgd() if settings.scale_free else PlainSgd()
    if settings.rule == "muon" and param.role == "hidden":
        return Muon(getattr(torch, settings.muon_dtype) if settings.muon_dtype else None)
    if settings.rule == "shampoo" and param.role != "vector" and min(param.matrix) >= 2:
        usual = param.matrix[0] <= MOST_ROWS.get(param.role, math.inf)
        if usual if whitened is None else whitened:
            return Shampoo.of(param.matrix, weights >= COMPACT_FROM, weights >= LARGE_MODEL)
    return Adam()
