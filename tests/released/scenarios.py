"""Small runs through the public interface. Run as a script under a release, this stores what that release gives.

    python tests/released/scenarios.py FOLDER

FOLDER must hold the release's shipped policies. Its files are never made again.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lhopt_env import LHOpt, Policy

RULES = ("adamw", "sgd", "muon", "shampoo")
# Releases clipped so unasked.
CLIPPING = {"clipping": "relative"}
STEPS, STOP = 60, 29
ACTIONS = ["lr", "lr-head", "momentum", "weight-decay", "gradient-accumulation"]


class Net(nn.Module):
    """Has every role, a matrix shape that occurs twice, and a buffer. Its weights come from NumPy's stable stream."""

    def __init__(self, kind="new"):
        super().__init__()
        # Frozen weights count towards the size from which Shampoo's state is compact.
        self.unused = nn.Parameter(torch.zeros(250_000 * (kind == "large")), requires_grad=False)
        layers = [nn.Embedding(9, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16)]
        self.layers = nn.Sequential(*layers, nn.Tanh(), nn.Linear(16, 9))
        rng = np.random.RandomState(0)
        for weight in self.layers.parameters():
            values = rng.normal(0, 0.3, weight.shape)
            if kind == "pretrained" and weight.shape == (16, 16):
                values += 0.3 * np.outer(*rng.normal(size=(2, 16)))
            weight.data = torch.from_numpy(values).float()

    def forward(self, tokens):
        return self.layers(tokens)


def batch(step):
    rng = np.random.RandomState(step)
    tokens = rng.randint(9, size=32)
    return [torch.from_numpy(tokens), torch.from_numpy(tokens * rng.randint(2, 4, 32) % 9)]


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


class Steering:
    """Its moves depend on every observation."""

    def __init__(self, rule):
        self.settings = {"rule": rule, "actions": ACTIONS, "decisions": 8} | CLIPPING

    def act(self, observation):
        return 0.3 * np.tanh(np.random.RandomState(0).normal(size=(5, len(observation))) @ observation / 10)


LOOPS = {rule: (rule, "new") for rule in RULES} | {
    f"shipped-{rule}-{kind}": (rule, kind)
    for rule, kind in (
        ("adamw", "new"),
        ("adamw", "pretrained"),
        ("muon", "new"),
        ("shampoo", "new"),
        ("shampoo", "large"),
    )
}


def begin(name, folder):
    rule, kind = LOOPS[name]
    model = Net(kind).double()
    if name in RULES:
        return model, LHOpt(model, STEPS, policy=Steering(rule), accumulation=3, lr=0.01)
    return model, LHOpt(model, STEPS, policy=Policy.load(folder / f"{rule}.safetensors"))


def train(model, optimizer, steps):
    for step in steps:
        loss = loss_of(model, batch(step)) * (math.nan if step % 17 == 7 else 1)
        loss.backward()
        optimizer.step(loss=loss)
        optimizer.zero_grad()
    return {
        "weights": nn.utils.parameters_to_vector(model.layers.parameters()).tolist(),
        "observations": [list(entry["observation"].values()) for entry in optimizer.history],
        "hyperparameters": [list(entry["hyperparameters"].values()) for entry in optimizer.history],
        "counts": [optimizer.skipped_steps, *(entry["step"] for entry in optimizer.history)],
    }


def resume(model, optimizer, saved):
    model.layers.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    for parameter, entries in zip(model.parameters(), map(saved["optimizer"]["state"].get, range(99)), strict=False):
        for name in {"momentum", "variance", "left_gram", "left_root", "right_gram", "right_root"} & {*(entries or ())}:
            if torch.is_tensor(entries[name]):
                assert torch.equal(optimizer.state[parameter][name], entries[name]), name
    return train(model, optimizer, range(STOP, STEPS))


def assert_ends_near(weights, released, saved):
    """Shampoo has since come to discount chance correlations, and so takes somewhat other steps."""
    model = Net()
    model.layers.load_state_dict(saved["model"])
    start = nn.utils.parameters_to_vector(model.layers.parameters()).detach().numpy()
    assert np.linalg.norm(weights - released) < 0.3 * np.linalg.norm(released - start)


if __name__ == "__main__":
    from lhopt_env.cli import main

    folder, found = Path(sys.argv[1]), {}
    for name in LOOPS:
        model, optimizer = begin(name, folder)
        train(model, optimizer, range(STOP))
        torch.save({"model": model.layers.state_dict(), "optimizer": optimizer.state_dict()}, folder / f"{name}.pt")
        found |= {f"loop/{name}/{key}": v for key, v in train(model, optimizer, range(STOP, STEPS)).items()}
    np.savez_compressed(folder / "trajectories.npz", **{key: np.float32(v) for key, v in found.items()})
    flags = "--task diabetes-mlp --steps 20 --layers 4 --cohort-size 3 --cohorts 1 --episodes 15 --workers 1"
    main(["train", *flags.split(), "--observers", "progress", "loss-trend", "--out", str(folder / "training")])
    main(["bench", "--task", "digits-conv", "--methods", "policy", "adamw", "--seeds", "1", "--out", str(folder)])
    print(json.loads((folder / "results.json").read_text())["made_with"])
