"""What a run did, in a few lines of text."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from lhopt_env.attach import signs
from lhopt_env.attach.attribution import Attribution, Reason
from lhopt_env.attach.health import trouble
from lhopt_env.attach.history import Entry, rates, schedule_now, tensor_names, window_loss
from lhopt_env.attach.losses import Losses
from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.heuristics.choice import repeats_of
from lhopt_env.optim.invalid.guard import Skip
from lhopt_env.policy.agent import Agent

MOST_MODULES, MOST_MOVED, MOST_NAMES = 12, 3, 4
SMALLEST_MOVE = math.log(1.25)
# What a low and a high value of a reading mean.
_MEANINGS = {
    "log-rate-over-weights": ("the rate was small beside the weights", "the rate was large beside the weights"),
    "log-rate-over-shape": ("the rate was small for the tensor's shape", "the rate was large for the tensor's shape"),
    "log-update-rms": ("the rule's updates were small", "the rule's updates were large"),
    "root-cosine-gradient-update": ("its updates overshot", "its updates fell short"),
    "root-cosine-gradient-weights": ("the loss wanted it larger", "the loss wanted it smaller"),
    "cosine-consecutive-gradients": ("its gradients changed direction", "its gradients kept their direction"),
    "log-momentum-gradient-ratio": ("its gradients were steady", "its gradients were mostly noise"),
    "log-straightness": ("its path wandered", "its path was straight"),
    "cosine-consecutive-moves": ("it went back and forth", "it kept going one way"),
    "cosine-move-weights": ("it was hardly growing", "it was growing"),
    "fall-share": ("it mattered little to the loss", "it mattered much to the loss"),
    "log-fall-per-weight": ("it mattered little for its size", "it mattered much for its size"),
    "gradient-trend": ("the gradient was shrinking", "the gradient was growing"),
    "gradient-drop": ("the gradient was near its peak", "the gradient was far below its peak"),
    "log-steps": ("the run was still short", "the run had grown long"),
    "log-planned-passes": ("the data hardly repeated", "the data repeated often"),
    "log-weights-per-example": ("there was much data for the model", "there was little data for the model"),
    "early": ("the start was over", "the run had just begun"),
    "progress": ("most of the run lay ahead", "the run was well under way"),
}


def explain(
    core: InnerOptimizer,
    history: Sequence[Entry],
    skips: Sequence[Skip],
    validation: Losses,
    agent: Agent | None,
    ascending: bool = False,
    frozen: Collection[int] = (),
) -> str:
    """`frozen` holds the indices of the parameters that take no gradient now."""
    if not core.clock.state.steps[0]:
        return "No step has been taken yet."
    parts = (
        [_progress(core, history)],
        _rates_in_force(core, frozen),
        _moved_most(core, history, agent),
        _skipped(int(core.invalid.state.skipped[0]), skips),
        _signs(core, history, validation, agent, ascending),
    )
    return "\n\n".join("\n".join(map(_printable, lines)) for lines in parts if lines)


def _printable(line: str) -> str:
    """Modules have the names that the user gave them."""
    return "".join(letter if letter.isprintable() else " " for letter in line)


def _number(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g}"


def _listed(names: Iterable[object]) -> str:
    shown = list(map(str, names))
    return ", ".join(shown[:MOST_NAMES]) + (f" and {more} more" if (more := len(shown) - MOST_NAMES) > 0 else "")


def _progress(core: InnerOptimizer, history: Sequence[Entry]) -> str:
    clock = core.clock
    budget = ", with no end set" if clock.open_ended else f" of {clock.budget:,}"
    text = f"Step {clock.state.steps[0]:,.0f}{budget}, after {len(history)} decision{'s' * (len(history) != 1)}."
    first = next((entry["loss"] for entry in history if entry["loss"] is not None), None)
    if first is not None:
        text += f" The training loss went from {first:.3g} to {window_loss(core):.3g}."
    if (accumulation := core.hyper.accumulation[0]) > 1:
        text += f" Each update takes {accumulation:.0f} batches."
    return text


def _rates_in_force(core: InnerOptimizer, frozen: Collection[int]) -> list[str]:
    names, updated = tensor_names(core), rates(core, factor=(factor := schedule_now(core).item()))
    stopped = {names[index] for index in frozen}
    in_force = {name: rate for name, rate in updated.items() if name not in stopped}
    modules: dict[str, list[float]] = {}
    # As deep into the model as the lines allow.
    for depth in range(max((name.count(".") for name in in_force), default=0) + 1, 0, -1):
        modules = {}
        for name, rate in in_force.items():
            modules.setdefault(".".join(name.split(".")[:-1][:depth]) or name, []).append(rate)
        if len(modules) <= MOST_MODULES:
            break
    if not modules:
        return ["No weight is being updated."]
    title = "Rates at the last step" if core.clock.finished[0] else "Rates in force"
    lines = [title + (f", with the schedule at {_number(100 * factor)}% of its peak:" if factor < 0.995 else ":")]
    shown = list(modules.items())[:MOST_MODULES]
    for module, own in shown:
        span = " to ".join(dict.fromkeys(f"{rate:.1e}" for rate in (min(own), max(own))))
        lines.append(f"  {module:{max(len(name) for name, _ in shown)}}  {span}")
    if rest := [rate for own in list(modules.values())[MOST_MODULES:] for rate in own]:
        lines.append(f"  and {len(modules) - MOST_MODULES} more modules, at {min(rest):.1e} to {max(rest):.1e}")
    trained = (name for name, param in zip(names, core.params, strict=True) if param.size and name not in stopped)
    if idle := [name for name in trained if name not in updated]:
        lines.append(f"No gradient has reached {_listed(idle)}.")
    if since := [name for name in updated if name in stopped]:
        lines.append(f"Frozen on the way: {_listed(since)}.")
    return lines


def _because(reason: Reason) -> str:
    reading = f"{reason.reading} was {'high' if reason.high else 'low'}"
    return f"{_MEANINGS[reason.reading][reason.high]} ({reading})" if reason.reading in _MEANINGS else reading


def _moved_most(core: InnerOptimizer, history: Sequence[Entry], agent: Agent | None) -> list[str]:
    if agent is None:
        return ["There is no policy, so only the schedule moves the rates."]
    hyper, names = core.hyper, tensor_names(core)
    logs = hyper.log_rate_moves[0] * (core.updater.state.count[0] > 0)
    if not (moved := [i for i in np.argsort(-np.abs(logs), kind="stable").tolist() if abs(logs[i]) >= SMALLEST_MOVE]):
        return ["Every rate is within a quarter of where it began, before the schedule."]
    together = len(moved) == np.count_nonzero(core.updater.state.count[0]) > 1 and np.ptp(logs[moved]) < 1e-9
    attribution, lines = Attribution(core, history, agent), ["Moved most since the start, before the schedule:"]
    for index in moved[: 1 if together else MOST_MOVED]:
        move = f"{'raised' if logs[index] > 0 else 'lowered'} by a factor of {_number(math.exp(abs(logs[index])))}"
        reasons = " and ".join(map(_because, attribution.reasons(index, logs[index])))
        lines.append(f"  {'all tensors' if together else names[index]}: {move}{f', as {reasons}' if reasons else ''}.")
    return lines


def _skipped(count: int, skips: Sequence[Skip]) -> list[str]:
    if not count:
        return ["No step was skipped."]
    latest = f" Of the latest {len(skips)}:" if 0 < len(skips) < count else ""
    lines = [f"{count:,} {'step was' if count == 1 else 'steps were'} skipped.{latest}"]
    if overflows := [skip.step for skip in skips if skip.overflow]:
        lines.append(f"  Float16 overflowed at step {_listed(overflows)}, while the loss scale fell. That is harmless.")
    if invalid := [skip for skip in skips if not skip.overflow]:
        modules = [name for name, _ in Counter(name for skip in invalid for name in skip.modules).most_common()]
        cause = invalid[-1].cause
        lines.append(
            f"  The gradient was not finite at step {_listed(skip.step for skip in invalid)}"
            + (f", in the module{'s' * (len(modules) > 1)} {_listed(modules)}. " if modules else ". ")
            + (f"First bad value: {cause}." if cause else "Pass debug=True to find the first bad value.")
        )
    return lines


def _signs(
    core: InnerOptimizer, history: Sequence[Entry], validation: Losses, agent: Agent | None, ascending: bool
) -> list[str]:
    validated, repeats = validation.latest is not None, repeats_of(core)
    if validated:
        fitting = signs.overfitting(validation, history)
    else:
        fitting = None if repeats is None else signs.repetition(repeats.readings(core.clock))
    # The last window of a finished run has no decision.
    so_far = [*history, *[{"step": core.clock.state.steps[0], "loss": window_loss(core)}] * core.clock.first_finished]
    found = [fitting, signs.setback(so_far, ascending) or signs.stall(history, ascending)]
    # Those have looked at the loss.
    if fault := trouble([entry | {"loss": None} for entry in history], agent, ascending):
        found.append(f"Trouble: {fault}.")
    unseen = [] if window_loss(core) is not None else ["A stall would go unseen: pass the loss, as step(loss=loss)."]
    unseen += [] if validated or fitting else ["Overfitting would go unseen: pass validate=."]
    seen = ["a stall"] * (window_loss(core) is not None) + ["overfitting"] * validated
    clear = [f"There is no sign of {' or of '.join(seen)}."] if seen else []
    return ([line for line in found if line] or clear) + unseen
