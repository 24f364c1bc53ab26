"""The settings that a policy is trained under, and the observation that they make."""

import re
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator

from lhopt_env.names import unknown
from lhopt_env.observers.summaries import FIELDS
from lhopt_env.observers.trackers import BY_TENSOR, RUN_TRACKERS, TENSOR_TRACKERS, TRACKERS, Observation, Tracker
from lhopt_env.policy.actions import PREFIXES, Action, parse_action
from lhopt_env.settings import Settings

RULE_NAMES = ("adamw", "sgd", "muon", "shampoo")
ROLES = ("hidden", "embedding", "head", "vector")
TENSOR_SCOPE = re.compile(r"tensor-(\d+)")
MOST_TENSORS = 100_000


class PolicySettings(Settings):
    """What a policy is trained under. Its file stores these, and sets them wherever it is used."""

    rule: Any = "shampoo"
    """The update rule: adamw, sgd, muon, shampoo, or a torch optimiser's class or factory."""
    actions: tuple[Any, ...] = Field(("lr", "momentum", "weight-decay", "gradient-accumulation"), min_length=1)
    """What the agent moves: each a prefix, or a prefix and a scope, such as lr-hidden; or a `Hyperparameter`."""
    observers: tuple[Any, ...] = Field(RUN_TRACKERS, min_length=1)
    """The trackers that make up the observation: names, `Tracker`s, or functions of a `Snapshot`."""
    scopes: tuple[str, ...] = Field(("all",), min_length=1)
    """The scopes that trackers report on: roles, modules or "all"."""
    tensor_observers: tuple[Any, ...] = TENSOR_TRACKERS
    """Trackers to report for each tensor too, after the rest of the observation."""
    tensor_actions: tuple[str, ...] = ("lr",)
    """Prefixes to move for each tensor too, after the other actions."""
    tensors: int | None = Field(None, ge=1, le=MOST_TENSORS)
    """The rows of those two. By default one for each tensor that trains; any further rows are empty."""
    largest_tensor_move: float = Field(4.0, gt=1, le=100)
    """The largest factor by which one decision moves a tensor's own rate."""
    fallback_roles: bool = False
    """Where no hidden matrix learns, the scope hidden reads the role that does. Weights of zero get a usual size."""
    variance_threshold: float = Field(1e-6, ge=0)
    """For the tracker gradient-variance-fraction."""
    summaries: Literal["latest", "window"] = "latest"
    """Whether tensor summaries are those of the latest sample, or their mean over the window."""
    skip_statistics: tuple[str, ...] = ()
    """Fields to drop from tensor summaries."""
    decisions: int | None = Field(None, ge=1, le=1_000_000)
    """Decisions per run, in windows that grow quadratically. By default they follow from `clock`."""
    clock: Literal["geometric", "quadratic"] = "geometric"
    """Windows grow by a quarter each, up to a twentieth of the budget, and moves fade with the schedule. Or
    there are 32 decisions, and more where a window would pass 500 steps."""
    shape: Literal["trapezoid", "constant"] = "trapezoid"
    """The base schedule that the agent's rate multiplies."""
    warmup: float = Field(0.0, ge=0, le=1)
    """The share of the budget over which the trapezoid rises."""
    decay: float = Field(0.8, ge=0, le=1)
    """The share of the budget over which the trapezoid falls to zero."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """The starting momentum, Adam's beta one."""
    adam_beta_two: float = Field(0.99, ge=0, lt=1)
    """The starting beta two."""
    adam_eps: float = Field(1e-4, gt=0)
    """The starting epsilon. Less lets Adam blow the rounding errors of a zero gradient up into steps."""
    relative_lr: float = Field(0.05, gt=0)
    """Unless lr is given, the starting rate is this times the size of the weights."""
    relative_to: Literal["tensor", "model"] = "tensor"
    """Whose size relative_lr and relative_decay refer to: each tensor's own, or the hidden weights' starting RMS."""
    scale_free: bool = True
    """Measure epsilon and SGD's step in running gradient sizes, so that the unit of the loss does not matter."""
    relative_decay: float = Field(0.1, ge=0)
    """Unless weight_decay is given, matrices decay by this over the size of the weights. With relative_to="tensor"
    it is divided by the root of the number of distinct batches too."""
    clipping: Literal["outliers", "relative", "normalise", "norm", "value", "none"] | None = None
    """Cut only outliers; or clip the norm relative to its running value, that from both sides, the norm itself, each
    value, or nothing. By default outliers, or relative if grad_norm_clip is given or is an action."""
    grad_norm_clip: float | None = Field(None, gt=0)
    """The starting limit for clipping. By default 1.5."""
    protect_pretrained: bool = True
    """When the starting weights look trained, keep the rate low unless the gradients keep asking for more."""

    @property
    def rule_name(self) -> str:
        rule = getattr(self.rule, "func", self.rule)
        return rule if isinstance(rule, str) else getattr(rule, "__name__", type(rule).__name__)

    @property
    def clipping_kind(self) -> str:
        return self.clipping or ("relative" if self.grad_norm_clip or "grad-norm-clip" in self.moved else "outliers")

    @property
    def ignores_scale(self) -> bool:
        """Whether the rule takes the same steps if all gradients are multiplied by one number."""
        return isinstance(self.rule, str) and (self.rule != "sgd" or self.scale_free)

    @property
    def per_tensor(self) -> bool:
        return bool(self.tensor_observers or self.tensor_actions)

    @property
    def run_actions(self) -> list[Action]:
        return [parse_action(action) for action in self.actions]

    @property
    def row_actions(self) -> list[Action]:
        """Those of each tensor."""
        rate = replace(PREFIXES["lr"], factors=(1 / self.largest_tensor_move, 1, self.largest_tensor_move))
        return [Action(name, rate if name == "lr" else PREFIXES[name], None) for name in self.tensor_actions]

    @property
    def moved(self) -> set[str]:
        """The prefixes of all actions."""
        return {*self.tensor_actions, *(action.prefix.name for action in self.run_actions)}

    @property
    def needs(self) -> set[str]:
        """What the trackers read beyond the usual sums."""
        trackers = map(as_tracker, (*self.observers, *self.tensor_observers))
        return {tracker.needs for tracker in trackers if tracker.needs}

    @property
    def module_scopes(self) -> set[str]:
        """The scopes of actions and trackers that name a module or a tensor, and so depend on the model."""
        return {*self.scopes, *(action.scope or "all" for action in self.run_actions)} - {"all", *ROLES}

    @property
    def stackable(self) -> bool:
        """Whether a stack of members can run these. Users' own rules and actions need a model each."""
        return isinstance(self.rule, str) and all(isinstance(action, str) for action in self.actions)

    def for_tensors(self, count: int) -> Self:
        """With a row for each of a model's trainable tensors."""
        if not self.per_tensor:
            return self
        if count > (self.tensors or MOST_TENSORS):
            raise ValueError(f"The model has {count} trainable tensors, but tensors={self.tensors or MOST_TENSORS}.")
        return self.model_copy(update={"tensors": self.tensors or count})

    def by_name(self) -> dict[str, Any]:
        """The settings as JSON values. Users' own rules, actions and trackers stand as their names."""
        names = {"rule": self.rule_name, "actions": [parse_action(action).name for action in self.actions]}
        for key in ("observers", "tensor_observers"):
            names[key] = [as_tracker(observer).name for observer in getattr(self, key)]
        return self.model_dump(mode="json", exclude=set(names)) | names

    def model_dump(self, **options: Any) -> dict[str, Any]:
        """Users' own objects stay as they are. pydantic would take a dataclass apart."""
        dumped = super().model_dump(**options)
        own = ("rule", "actions", "observers", "tensor_observers") if options.get("mode") != "json" else ()
        return dumped | {key: getattr(self, key) for key in own if key in dumped}

    @field_validator("rule")
    @classmethod
    def _rule(cls, rule: Any) -> Any:
        if not callable(rule) and rule not in RULE_NAMES:
            if hasattr(rule, "param_groups"):
                raise ValueError(f"The rule must make an optimiser: pass the class {type(rule).__name__} itself.")
            raise unknown("rule", rule, RULE_NAMES)
        return rule

    @field_validator("actions")
    @classmethod
    def _actions(cls, actions: tuple[Any, ...]) -> tuple[Any, ...]:
        if len({(action.prefix.name, action.scope) for action in map(parse_action, actions)}) < len(actions):
            raise ValueError(f"Two of the actions {actions} move the same hyperparameter. Name each once.")
        return actions

    @field_validator("tensor_actions")
    @classmethod
    def _tensor_actions(cls, prefixes: tuple[str, ...]) -> tuple[str, ...]:
        allowed = PREFIXES.keys() - {"gradient-accumulation", "dropout"}
        for prefix in set(prefixes) - allowed:
            raise unknown("prefix for each tensor", prefix, allowed)
        return prefixes

    @field_validator("observers", "tensor_observers")
    @classmethod
    def _observers(cls, observers: tuple[Any, ...], info: ValidationInfo) -> tuple[Any, ...]:
        for tracker in map(as_tracker, observers):
            if info.field_name == "tensor_observers" and tracker.axes not in BY_TENSOR:
                raise ValueError(f"The tracker {tracker.name!r} has no value for each tensor. List it in `observers`.")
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
    if not isinstance(observer, str) or observer not in TRACKERS:
        raise unknown("tracker", observer, TRACKERS)
    return TRACKERS[observer]


def summary_fields(settings: PolicySettings) -> tuple[str, ...]:
    return tuple(field for field in FIELDS if field not in settings.skip_statistics)


def observation_layout(settings: PolicySettings) -> Observation:
    # The global rate has the weights' unit. An agent sees it as the update size instead.
    shown = [action.name for action in map(parse_action, settings.actions) if action.name != "lr"]
    labels = {"scopes": settings.scopes, "actions": shown, "fields": summary_fields(settings), "roles": ROLES}
    trackers, by_tensor = (
        [as_tracker(each) for each in part] for part in (settings.observers, settings.tensor_observers)
    )
    return Observation(trackers, dict(labels), by_tensor, settings.tensor_actions)
