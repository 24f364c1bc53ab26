"""The optimisers that a policy is compared with, each its makers' own code, behind one interface."""

import re
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lhopt_env.attach.modes import evaluated
from lhopt_env.devices import gains_from_bfloat16

# The recipes are part of each run's key, so that a change here invalidates the cached runs.
SCHEDULE = {"warmup": 0.05, "clip": 1.0}
ADAM = {**SCHEDULE, "beta1": 0.9, "beta2": 0.99, "decay": 0.01}
RECIPES: dict[str, dict[str, Any]] = {
    "adamw": ADAM,
    "muon": {**ADAM, "momentum": 0.95},
    "soap": {**ADAM, "frequency": 10, "longest_side": 1024},
    "sgd": {**SCHEDULE, "momentum": 0.9},
    "schedule-free": ADAM,
    "prodigy": {**ADAM, "lr": 1.0},
}
OUTPUT_LAYER = re.compile(r"(^|\.)(\w*heads?|classifier|embed_out)(\.|$)")


def optional(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError as error:
        raise ImportError(f"This method needs the package {package}: pip install 'lhopt-env[bench]'.") from error


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """A linear warm-up, then a linear decay that would reach zero one step after the last."""
    rising = max(1, round(warmup * steps))
    return (step + 1) / rising if step < rising else (steps - step) / (steps - rising + 1)


class Peer:
    """Clips, schedules and steps torch optimisers."""

    def __init__(self, model: nn.Module, steps: int, settings: dict[str, Any]) -> None:
        self.steps, self.settings = steps, settings
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizers = self.build(model)

    def build(self, model: nn.Module) -> list[Any]:
        raise NotImplementedError

    @property
    def adam(self) -> dict[str, Any]:
        settings = self.settings
        betas = (settings["beta1"], settings["beta2"])
        return {"lr": settings["lr"], "betas": betas, "weight_decay": settings["decay"]}

    def step(self, step: int) -> bool:
        """Updates the weights and clears the gradients. Returns False, with no update, if a gradient is not finite."""
        for weight in self.weights:
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.to_dense()
        valid = bool(nn.utils.clip_grad_norm_(self.weights, self.settings["clip"], foreach=True).isfinite())
        if valid:
            self.update(step)
        for weight in self.weights:
            weight.grad = None
        return valid

    def update(self, step: int) -> None:
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = self.settings["lr"] * rate_factor(
                step, self.steps, self.settings["warmup"]
            )
            optimizer.step()

    def finish(self, forward: Callable[[], object]) -> None:
        """Readies the model for validation. `forward` passes one more training batch through it."""


class AdamW(Peer):
    def build(self, model: nn.Module) -> list[Any]:
        return [torch.optim.AdamW(self.weights, **self.adam, fused=True)]


class SGD(Peer):
    def build(self, model: nn.Module) -> list[Any]:
        return [torch.optim.SGD(self.weights, self.settings["lr"], self.settings["momentum"], foreach=True)]


class Prodigy(Peer):
    def build(self, model: nn.Module) -> list[Any]:
        # Its makers advise the safeguard whenever there is a warm-up. Its constructor prints a line.
        with redirect_stdout(None):
            return [optional("prodigyopt").Prodigy(self.weights, **self.adam, safeguard_warmup=True)]


class SOAP(Peer):
    """Vyas et al. (2024), as pytorch-optimizer has it. A side that is too long, a vocabulary's, is not rotated."""

    def build(self, model: nn.Module) -> list[Any]:
        every, longest = self.settings["frequency"], self.settings["longest_side"]
        soap = optional("pytorch_optimizer").SOAP
        return [soap(self.weights, **self.adam, precondition_frequency=every, max_precondition_dim=longest)]


class ScheduleFree(Peer):
    def build(self, model: nn.Module) -> list[Any]:
        warmup = round(self.settings["warmup"] * self.steps)
        optimizer = optional("schedulefree").AdamWScheduleFree(self.weights, **self.adam, warmup_steps=warmup)
        optimizer.train()
        self.has_buffers = any(getattr(module, "track_running_stats", False) for module in model.modules())
        return [optimizer]

    def update(self, step: int) -> None:
        self.optimizers[0].step()

    def finish(self, forward: Callable[[], object]) -> None:
        self.optimizers[0].eval()
        # Batch norm's statistics belong to the training weights. Its makers renew them with 50 batches.
        for _ in range(50 if self.has_buffers else 0):
            evaluated(forward)


class WideProducts(TorchFunctionMode):
    """Multiplies bfloat16 matrices in float32 and rounds the product, which is what bfloat16 hardware does.

    It does so only where torch's own kernel is the slower one, since there Muon's time would say nothing of Muon.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func in (torch.addmm, Tensor.matmul, Tensor.__matmul__) and args[0].dtype == torch.bfloat16
        if is_product and not gains_from_bfloat16(args[0]):
            return func(*(matrix.float() for matrix in args), **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))


def hidden_matrices(model: nn.Module) -> list[nn.Parameter]:
    """The matrices and kernels that are neither embeddings nor an output layer (by its name, or else the last)."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    outputs = [layer for name, layer in layers.items() if OUTPUT_LAYER.search(name)] or list(layers.values())[-1:]
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    outer = {id(module.weight) for module in (*outputs, *embeddings)}
    return [w for w in model.parameters() if w.requires_grad and w.ndim > 1 and w.numel() and id(w) not in outer]


class Muon(Peer):
    """`torch.optim.Muon` on the hidden matrices and AdamW on the rest, at one rate."""

    def build(self, model: nn.Module) -> list[Any]:
        # Muon takes only matrices, so it is given each kernel as a view `[outputs, all else]` of the same memory.
        self.matrices = {weight: weight.detach().view(len(weight), -1) for weight in hidden_matrices(model)}
        rest = [weight for weight in self.weights if weight not in self.matrices]
        optimizers: list[Any] = [torch.optim.AdamW(rest, **self.adam, fused=True)] if rest else []
        if self.matrices:
            lr, decay, momentum = (self.settings[name] for name in ("lr", "decay", "momentum"))
            optimizers.append(
                torch.optim.Muon(list(self.matrices.values()), lr, decay, momentum, adjust_lr_fn="match_rms_adamw")
            )
        return optimizers

    def update(self, step: int) -> None:
        for weight, matrix in self.matrices.items():
            matrix.grad = None if weight.grad is None else weight.grad.reshape(matrix.shape)
        with WideProducts():
            super().update(step)


PEERS: dict[str, type[Peer]] = {
    "adamw": AdamW,
    "muon": Muon,
    "soap": SOAP,
    "sgd": SGD,
    "schedule-free": ScheduleFree,
    "prodigy": Prodigy,
}
