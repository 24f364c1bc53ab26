"""Reads the momentum m and the last step's direction u from the state of an optimiser of `torch.optim`.

Each reader is given the parameter's group and state, its gradient at the last step, its weights, and the number of
updates so far where the monitor has seen them all.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Reader = Callable[[dict[str, Any], dict[str, Any], Tensor, Tensor, float], tuple[Tensor, Tensor]]


def _adam(group: dict[str, Any], state: dict[str, Any], p: Tensor, w: Tensor, updates: float) -> tuple[Tensor, Tensor]:
    first, second = (1 - float(beta) ** float(state["step"]) for beta in group["betas"])
    momentum = state["exp_avg"] / first
    variance = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
    return momentum, momentum / variance.sqrt().div_(math.sqrt(second)).add_(group["eps"])


def _sgd(group: dict[str, Any], state: dict[str, Any], p: Tensor, w: Tensor, updates: float) -> tuple[Tensor, Tensor]:
    beta, decay, buffer = group["momentum"], float(group["weight_decay"]), state.get("momentum_buffer")
    # The last step added the decay of the weights before it, which are w + lr u.
    plain = (p + decay * w) / (1 - float(group["lr"]) * decay)
    if not beta or buffer is None:
        return plain, plain
    # The buffer is a weighted sum of gradients, in which the first is not damped.
    first = beta ** (updates - 1)
    total = first + (1 - group["dampening"]) * ((1 - first) / (1 - beta) if beta != 1 else updates - 1)
    return buffer / total, plain + buffer * (beta / (1 - float(group["lr"]) * decay)) if group["nesterov"] else buffer


def _muon(group: dict[str, Any], state: dict[str, Any], p: Tensor, w: Tensor, updates: float) -> tuple[Tensor, Tensor]:
    # Muon does not keep its direction. Its own functions give the same one again, bfloat16 rounding included.
    from torch.optim._muon import _adjust_lr, _zeropower_via_newtonschulz

    beta, buffer = group["momentum"], state["momentum_buffer"]
    ahead = p.lerp(buffer, beta) if group["nesterov"] else buffer.clone()
    direction = _zeropower_via_newtonschulz(ahead, group["ns_coefficients"], group["ns_steps"], group["eps"])
    return buffer / (1 - beta**updates), direction.to(p.dtype) * _adjust_lr(1.0, group["adjust_lr_fn"], w.shape)


def reader_for(optimizer: torch.optim.Optimizer) -> Reader:
    readers = {torch.optim.Adam: _adam, torch.optim.AdamW: _adam, torch.optim.SGD: _sgd, torch.optim.Muon: _muon}
    for kind, reader in readers.items():
        if isinstance(optimizer, kind):
            return reader
    raise TypeError(f"Monitor can read Adam, AdamW, SGD and Muon from torch.optim, not {type(optimizer).__name__}.")
