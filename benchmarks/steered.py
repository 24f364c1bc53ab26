"""Runs that an agent steers: `LHOpt` in a plain loop, and hand-made agents in the environment."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from lhopt_env import InvalidGradientError, LHOpt
from lhopt_env.agents.rollout import play
from lhopt_env.benchmarks.runs import Outcome, Run
from lhopt_env.benchmarks.training import curve, finite_or_none, rounded
from lhopt_env.devices import synchronize
from lhopt_env.policy.actions import parse_action
from lhopt_env.policy.agent import Agent
from lhopt_env.policy.settings import PolicySettings
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.task import Task


class Replay(Agent):
    """Makes given moves, `[decisions, actions]`, whatever it observes."""

    def __init__(self, settings: Mapping[str, Any], moves: np.ndarray) -> None:
        self.settings, self._moves, self._made = dict(settings), moves, 0

    def act(self, observation: np.ndarray) -> Any:
        self._made += 1
        # No move at all is an empty answer by name, which fits any number of actions.
        return self._moves[self._made - 1] if self._made <= len(self._moves) else {}


def average_moves(outcomes: Sequence[Outcome], like: Outcome, policy: Agent) -> np.ndarray:
    """`[decisions, actions]`, for the decisions and tensors of `like`: they follow the mean of the log multipliers.

    Models differ in their tensors, so each tensor gets the mean of the moves of all tensors.
    """
    if not like.decisions:
        return np.zeros((0, 0))
    own, each = len(action_names(policy)), len(policy.settings.get("tensor_actions", ()))
    progress = [decision["progress"] for decision in like.decisions]
    total = np.zeros((len(progress), len(like.decisions[0]["moves"])))
    for outcome in outcomes:
        if outcome.decisions:
            made_at = [decision["progress"] for decision in outcome.decisions]
            sums = np.cumsum([decision["moves"] for decision in outcome.decisions], axis=0)
            reached = np.stack([np.interp(progress, made_at, column, left=0) for column in sums.T], axis=1)
            total[:, :own] += reached[:, :own]
            for column in range(own, own + each):
                total[:, column::each] += reached[:, column::each].mean(axis=1, keepdims=True)
    return np.diff(total / len(outcomes), axis=0, prepend=0)


class FixedAccumulation(Agent):
    """A policy whose moves of the accumulation are dropped."""

    def __init__(self, policy: Agent) -> None:
        self.policy, self.settings = policy, dict(policy.settings)

    def act(self, observation: np.ndarray) -> np.ndarray:
        moves = np.array(self.policy.act(observation), dtype=float)
        for index, name in enumerate(action_names(self.policy)):
            if parse_action(name).prefix.name == "gradient-accumulation":
                moves[index] = 0
        return moves


def action_names(policy: Agent) -> tuple[Any, ...]:
    return policy.settings.get("actions", PolicySettings.model_fields["actions"].default)


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, batch: Any) -> Tensor:
        return self.task.loss(self.model, batch)


def in_unit(task: Task, scale: float) -> Task:
    """The same task, with every weight stored `scale` times as large as the model uses it."""

    def model() -> nn.Module:
        built = task.model()
        with torch.no_grad():
            for weight in built.parameters():
                weight.mul_(scale)
        return built

    def loss(built: nn.Module, batch: Any) -> Tensor:
        used = {f"model.{name}": weight / scale for name, weight in built.named_parameters()}
        return torch.func.functional_call(_WithLoss(built, task), used, (batch,))

    return replace(task, model=model, loss=loss)


def _decision(progress: float, hyperparameters: dict[str, float], **more: Any) -> dict[str, Any]:
    values = {name: rounded(value) for name, value in hyperparameters.items()}
    return {"progress": rounded(progress), "hyperparameters": values, **more}


def train_lhopt(task: Task, run: Run) -> tuple[Outcome, float]:
    """The outcome, and the seconds that a step took."""
    settings = run.settings
    if "weight_scale" in settings:
        task = in_unit(task, settings["weight_scale"])
    job = Job(replace(task, fault_rate=settings.get("fault_rate", task.fault_rate)), run.seed, run.device)
    keywords = {name: value for name, value in settings.items() if name in ("lr", "update_cost", "accumulation")}
    if settings.get("validate"):
        # At every decision, since a share of the time would make the run depend on the machine's load.
        keywords |= {"validate": job.validate, "validation_share": 1}
    # The run is planned for this share of its steps, or else is open-ended, until it is told its end.
    steps, planned = max(1, round(task.steps * run.budget)), settings.get("planned", 1)
    told_at = max(1, round(settings["told_at"] * steps)) if "told_at" in settings else None
    budget = None if planned is None else max(1, round(planned * steps))
    optimizer = LHOpt(job.model, budget, **cloudpickle.loads(run.keywords) | keywords)
    losses, diverged, start = list[float](), False, time.perf_counter()
    with job.randomness:
        while len(losses) < steps and not (optimizer.finished or diverged):
            loss = job.loss(job.next_batch())
            loss.backward()
            losses.append(loss.item())
            try:
                optimizer.step(loss=loss if settings.get("pass_loss", True) else None)
            except InvalidGradientError:
                diverged = True
            optimizer.zero_grad()
            if len(losses) == told_at:
                optimizer.total_steps = steps
    synchronize(job.device)
    seconds = (time.perf_counter() - start) / len(losses)
    decisions = [
        _decision(made["progress"], made["hyperparameters"], moves=[rounded(move) for move in made["moves"]])
        for made in optimizer.history
    ]
    if diverged:
        return Outcome(None, curve(losses, len(losses) / steps), decisions), seconds
    with optimizer.averaged() if budget is None else nullcontext():
        return Outcome(finite_or_none(job.validate()), curve(losses), decisions), seconds


def play_agent(task: Task, run: Run) -> tuple[Outcome, float]:
    """The outcome, and the seconds that a step took."""
    start = time.perf_counter()
    episode = play(task, run.settings["agent"], run.seed, device=run.device)
    seconds = (time.perf_counter() - start) / episode.infos[-1]["steps"]
    points = [[rounded(info["steps"] / task.steps), rounded(info["loss"])] for info in episode.infos]
    # An info reports the window that has just ended, whose values were decided at the end of the one before.
    decisions = [
        _decision(start["steps"] / task.steps, end["hyperparameters"]) for start, end in pairwise(episode.infos)
    ]
    return Outcome(None if episode.diverged else finite_or_none(episode.validation_loss), points, decisions), seconds
