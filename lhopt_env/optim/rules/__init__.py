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

# A larger head has large gradients in few of its rows, which a fixed RMS would push far too hard.
LARGEST_HEAD = 4096
# From this many weights on, Shampoo's state is no larger than AdamW's. Below, it spends a few MB to be better.
COMPACT_FROM = 250_000


def rule_for(param: Param, settings: OptimSettings, weights: int) -> Rule:
    """For a parameter of a model with so many `weights`."""
    if settings.rule == "sgd":
        return Sgd() if settings.scale_free else PlainSgd()
    if settings.rule == "muon" and param.role == "hidden":
        return Muon(param.matrix, getattr(torch, settings.muon_dtype) if settings.muon_dtype else None)
    vocabulary = param.matrix[0] > {"embedding": settings.largest_vocabulary, "head": LARGEST_HEAD}.get(
        param.role, math.inf
    )
    if settings.rule == "shampoo" and param.role != "vector" and min(param.matrix) >= 2 and not vocabulary:
        options = (settings.shrinkage, settings.refresh_steps, settings.fade_below)
        return Shampoo.of(param.matrix, param.matrices, weights >= COMPACT_FROM, *options)
    return Adam()
