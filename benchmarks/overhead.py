"""`LHOpt`'s time and state beside torch's optimisers, on a transformer: `python -m benchmarks.overhead`."""

import argparse
import time
from collections.abc import Callable

import torch
from tabulate import tabulate
from torch import nn

from lhopt_env import LHOpt
from lhopt_env.devices import gains_from_bfloat16, synchronize, usable
from lhopt_env.optim.params import model_params
from lhopt_env.tasks.models import TransformerLM, next_token_loss

# Steps 1 to 40 of so long a run hold two decisions, and are sampled more often than the rest of it.
BUDGET, STEPS = 10_000, 40
# By weights: the vocabulary, the length, the width, the depth and the heads.
SIZES = {"3M": (256, 64, 256, 4, 4), "100M": (8192, 512, 768, 12, 12)}


def _muon(model: nn.Module) -> list[torch.optim.Optimizer]:
    hidden, rest = (
        [s.weight for s in model_params(model) if (s.role == "hidden") == wanted] for wanted in (True, False)
    )
    return [torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(rest, fused=True)]


CONTESTANTS: dict[str, Callable[[nn.Module], list[torch.optim.Optimizer]]] = {
    "fused AdamW and clipping": lambda model: [torch.optim.AdamW(model.parameters(), fused=True)],
    "LHOpt, adamw": lambda model: [LHOpt(model, BUDGET, rule="adamw")],
    "LHOpt, shampoo": lambda model: [LHOpt(model, BUDGET, rule="shampoo")],
    "LHOpt, muon": lambda model: [LHOpt(model, BUDGET, rule="muon")],
    "torch.optim.Muon and clipping": _muon,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plain_device", nargs="?", metavar="DEVICE", help="the same as --device")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--weights", choices=SIZES, default="3M")
    options = parser.parse_args()
    device, size, warm_up = usable(options.plain_device or options.device), SIZES[options.weights], 1
    torch.set_num_threads(1)
    torch.manual_seed(0)
    models = {name: TransformerLM(*size).to(device) for name in CONTESTANTS}
    optimizers = {name: make(models[name]) for name, make in CONTESTANTS.items()}
    # Without the hardware, a CPU takes seconds over one step of torch's Muon.
    quick = gains_from_bfloat16(torch.empty(size[2], size[2], device=device))
    timed = {name: STEPS if quick or make is not _muon else 1 for name, make in CONTESTANTS.items()}
    seconds, state = dict.fromkeys(CONTESTANTS, 0.0), dict.fromkeys(CONTESTANTS, 0)
    for step in range(warm_up + STEPS):
        batch = [torch.randint(size[0], (8, size[1] + 1), device=device)]
        synchronize(device)
        for name in (name for name, steps in timed.items() if step < warm_up + steps):
            start = time.perf_counter()
            next_token_loss(models[name], batch).backward()
            if not name.startswith("LHOpt"):
                nn.utils.clip_grad_norm_(models[name].parameters(), 1.0)
            for optimizer in optimizers[name]:
                optimizer.step()
                optimizer.zero_grad()
            synchronize(device)
            seconds[name] += (time.perf_counter() - start) * (step >= warm_up) / timed[name]
            held = (t.nbytes for each in optimizers[name] for tensors in each.state.values() for t in tensors.values())
            state[name] = max(state[name], sum(held))
    print(f"{sum(weight.numel() for weight in models[name].parameters()):,} weights, {8 * size[1]:,} tokens a step\n")
    base = next(iter(CONTESTANTS))
    rows = [(name, 1000 * seconds[name], seconds[name] / seconds[base], state[name] / state[base]) for name in seconds]
    print(
        tabulate(rows, ("Optimiser", "ms a whole step", "over AdamW", "state over AdamW's"), "github", floatfmt=".2f")
    )


if __name__ == "__main__":
    main()
