"""The settings that a policy is trained under, and the observation that they make."""

from typing import Any, Literal

from pydantic import Field, field_validator

from lhopt_env.names import unknown
from lhopt_env.observers.summaries import FIELDS
from lhopt_env.observers.trackers import DEFAULT_TRACKERS, TRACKERS, Observation, Tracker
from lhopt_env.policy.actions import parse_action
from lhopt_env.settings import Settings

RULE_NAMES = ("adamw", "sgd", "muon", "shampoo")
ROLES = ("hidden", "embedding", "head", "vector")


class PolicySettings(Settings):
    """What a policy is trained under. Its file stores these, and sets them wherever it is used."""

    rule: str = "adamw"
    """The update rule: adamw, sgd, muon or shampoo."""
    actions: tuple[str, ...] = Field(("lr", "momentum", "gradient-accumulation"), min_length=1)
    """What the agent moves: each a prefix, or a prefix and a scope, such as lr-hidden."""
    observers: tuple[str, ...] = Field(DEFAULT_TRACKERS, min_length=1)
    """The trackers that make up the observation."""
    scopes: tuple[str, ...] = Field(ROLES, min_length=1)
    """The scopes that trackers report on: roles, modules or "all"."""
    stand_ins: bool = False
    """Where no hidden matrix learns, the scope hidden reads the role that does. Weights of zero get a usual size."""
    statistics_memory: float = Field(0.5, ge=0, le=1)
    """The weight that earlier samples keep at each decision. More is smoother, and slower to react."""
    variance_threshold: float = Field(1e-6, ge=0)
    """For the tracker gradient-variance-fraction."""
    summaries: Literal["latest", "window"] = "latest"
    """Whether tensor summaries are those of the latest sample, or their mean over the window."""
    skip_statistics: tuple[str, ...] = ()
    """Fields to drop from tensor summaries."""
    decisions: int | None = Field(None, ge=1, le=1_000_000)
    """Decisions per run. By default 32, and more where a window would pass 500 steps."""
    shape: Literal["trapezoid", "constant"] = "trapezoid"
    """The base schedule that the agent's rate multiplies."""
    warmup: float = Field(0.02, ge=0, le=1)
    """The share of the budget over which the trapezoid rises."""
    decay: float = Field(0.8, ge=0, le=1)
    """The share of the budget over which the trapezoid falls to zero."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """The starting momentum, Adam's beta one."""
    adam_beta_two: float = Field(0.99, ge=0, lt=1)
    """The starting beta two."""
    adam_eps: float = Field(1e-4, gt=0)
    """The starting epsilon. Less lets Adam blow the rounding errors of a zero gradient up into steps."""
    scale_free: bool = True
    """Measure epsilon and SGD's step in running gradient sizes, so that the unit of the loss does not matter."""
    relative_decay: float = Field(1e-3, ge=0)
    """Unless weight_decay is given, matrices decay by this over the starting RMS of the hidden weights."""
    most_decay: float | None = Field(None, ge=1)
    """The most that actions multiply the decay by. With it, a raise also counts for less in a long run."""
    clipping: Literal["relative", "norm", "value", "none"] = "relative"
    """Clip the global norm relative to its running value, the global norm, each value, or nothing."""
    grad_norm_clip: float = Field(1.5, gt=0)
    """The starting limit for clipping."""
    balance_embeddings: bool = False
    """Start an embedding's rate higher by the root of its RMS over the hidden weights'."""
    damp_dominant: bool = False
    """Slow a hidden matrix that outweighs all others in |g| |w|, as a first layer on unscaled inputs does."""
    protect_pretrained: bool = False
    """When the starting weights look trained, keep the rate low unless the gradients keep asking for more."""

    @property
    def module_scopes(self) -> set[str]:
        """The scopes of actions and trackers that name a module, and so need a given model."""
        scopes = {*self.scopes, *(parse_action(name).scope or "all" for name in self.actions)}
        return scopes - {"all", *ROLES}

    @field_validator("rule")
    @classmethod
    def _rule(cls, rule: str) -> str:
        if rule not in RULE_NAMES:
            raise unknown("rule", rule, RULE_NAMES)
        return rule

    @field_validator("actions")
    @classmethod
    def _actions(cls, actions: tuple[str, ...]) -> tuple[str, ...]:
        if len({(action.prefix, action.scope) for action in map(parse_action, actions)}) < len(actions):
            raise ValueError(f"Two of the actions {actions} move the same hyperparameter. Name each once.")
        return actions

    @field_validator("observers")
    @classmethod
    def _observers(cls, observers: tuple[Any, ...]) -> tuple[Any, ...]:
        for observer in observers:
            as_tracker(observer)
        return observers

    @field_validator("skip_statistics")
    @classmethod
    def _skipped(cls, skipped: tuple[str, ...]) -> tuple[str, ...]:
        for field in skipped:
            if field not in FIELDS:
                raise unknown("summary field", field, FIELDS)
        if set(skipped) == set(FIELDS):
            raise ValueError("skip_statistics drops every field. Remove the summaries from `observers` instead.")
        return skipped


def as_tracker(observer: Any) -> Tracker:
    if isinstance(observer, Tracker):
        return observer
    if callable(observer):
        return Tracker(getattr(observer, "__name__", type(observer).__name__), observer)
    if observer not in TRACKERS:
        raise unknown("tracker", observer, TRACKERS)
    return TRACKERS[observer]


def summary_fields(settings: PolicySettings) -> tuple[str, ...]:
    return tuple(field for field in FIELDS if field not in settings.skip_statistics)


def observation_layout(settings: PolicySettings) -> Observation:
    # The global rate has the weights' unit. An agent sees it as the update size instead.
    shown = [name for name in settings.actions if name != "lr"]
    labels = {"scopes": settings.scopes, "actions": shown, "fields": summary_fields(settings)}
    return Observation([as_tracker(observer) for observer in settings.observers], dict(labels))
