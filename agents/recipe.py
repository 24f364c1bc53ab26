"""The settings of `lhopt train`: its flags, and the keys of a TOML recipe."""

import json
import tomllib
from pathlib import Path
from typing import Any

from pydantic import Field, FiniteFloat, NonNegativeFloat, PositiveInt, field_validator

from lhopt_env.agents.teacher import CONSTANTS, Teacher
from lhopt_env.names import unknown
from lhopt_env.policy.layout import Layout
from lhopt_env.policy.own import for_agent, name_of
from lhopt_env.policy.settings import PolicySettings
from lhopt_env.settings import Settings
from lhopt_env.tasks.families import FAMILIES
from lhopt_env.tasks.registry import weighted

RECIPES = Path(__file__).parent / "recipes"
LARGEST_RECIPE = 100_000


class Recipe(PolicySettings):
    """All that decides what is learned."""

    task: tuple[Any, ...] | dict[Any, Any] = ()
    """Tasks, families or file.py:name to train on. End one in =2 to double its share. By default LHOpt-v0's."""
    focus: float = Field(0.0, ge=0, le=1000)
    """Draw an entry of task up to 1 + this times as often, where the policy trails the yardsticks."""
    yardsticks: int = Field(1, ge=1, le=99)
    """Members added to each cohort, at 1, 4, 1/4, 16... times the starting rate. The best is the measure."""
    tail_weight: float = Field(1.0, gt=0, le=1000)
    """A run below its cohort's median costs this many times what one as far above it earns."""
    minutes: float | None = Field(None, gt=0)
    """How long to train; 10 unless episodes is given. With --resume, how much longer."""
    episodes: int | None = Field(None, ge=1)
    """Stop after this many episodes instead, which makes a run repeatable. With --resume, how many more."""
    start_from: str | None = None
    """A policy file, or a shipped policy's name, to go on from. It brings its own settings."""
    compare: int = Field(12, ge=0, le=100_000)
    """With start_from, end by comparing the policy with its start on so many new seeds. 0 leaves that out."""
    imitate: float | None = Field(None, gt=0)
    """Before PPO, imitate a controller that starts lr |u| / |w| at this value in a run of 500 steps."""
    teacher: dict[str, FiniteFloat] = Field(default_factory=dict)
    """That controller's constants, where they differ from those in agents/teacher.py. As a flag, in JSON."""
    seed: int = Field(0, ge=0)
    """Decides the tasks and the agent's own random numbers."""
    cohort_size: int = Field(24, ge=3, le=100_000)
    """Members that share a task, weights and batches, and are ranked against each other."""
    cohorts: int = Field(4, ge=1, le=10_000)
    """Cohorts per PPO update."""
    update_costs: tuple[NonNegativeFloat, ...] = Field((0.0,), min_length=1)
    """Each cohort draws its update cost from these."""
    fault_rate: float | None = Field(None, ge=0, le=1)
    """The share of batches to poison with NaN."""
    lr: float | None = Field(None, gt=0)
    """The inner jobs' starting rate, in place of each task's own."""
    steps: int | None = Field(None, ge=1)
    """The inner jobs' budget, in place of each task's own."""
    layers: tuple[PositiveInt, ...] = Field((64, 64), min_length=1)
    """The widths of the policy's hidden layers."""
    memory: int = Field(0, ge=0, le=4096)
    """The width of a GRU that the policy remembers its run with. It can be added to a policy that has none."""
    ppo_lr: float = Field(1e-3, gt=0)
    """PPO's learning rate, which falls to a tenth of this by the end."""
    ppo_epochs: int = Field(4, ge=1)
    """Passes over each batch of episodes."""
    entropy: float = Field(0.003, ge=0)
    """The weight of PPO's entropy bonus."""
    gae_lambda: float = Field(0.92, ge=0, le=1)
    """Lower trusts the critic more: less noise, more bias."""

    @field_validator("compare")
    @classmethod
    def _compare(cls, seeds: int) -> int:
        if seeds == 1:
            raise ValueError("The setting 'compare' needs at least 2 seeds to tell a gain from noise.")
        return seeds

    @field_validator("teacher", mode="before")
    @classmethod
    def _teacher(cls, constants: Any) -> Any:
        constants = json.loads(constants) if isinstance(constants, str) else constants
        for name in constants.keys() - CONSTANTS.keys() if isinstance(constants, dict) else ():
            raise unknown("constant of the teacher", name, CONSTANTS)
        return constants

    def make_teacher(self) -> Teacher:
        assert self.imitate is not None
        return Teacher(Layout(self), self.imitate, self.teacher)

    def policy_settings(self) -> PolicySettings:
        return PolicySettings(**for_agent(self))

    def job_keywords(self, device: str) -> dict[str, Any]:
        """The environment's settings that are not the policy's."""
        return self.model_dump(include={"lr", "fault_rate", "steps"}) | {"task": self.task or None, "device": device}

    def env_keywords(self, device: str) -> dict[str, Any]:
        return for_agent(self) | self.job_keywords(device) | {"reward": "terminal", "action_type": "discrete"}

    def mixture(self) -> dict[str, tuple[Any, float]]:
        """Each entry of `task` and its weight, under a label for the curves. The weights of a repeated name add up."""
        mixture: dict[str, tuple[Any, float]] = {}
        for index, (entry, weight) in enumerate(weighted(self.task or list(FAMILIES))):
            label = entry if isinstance(entry, str) else f"{name_of(entry)}-{index}"
            mixture[label] = entry, weight + mixture.get(label, (entry, 0))[1]
        return mixture


class Launch(Settings):
    """Where and how training runs."""

    out: Path
    """The folder for the policy, the checkpoint, the summary and TensorBoard's curves."""
    recipe: str | None = None
    """A TOML file of these settings, or a built-in recipe's name. Flags override it."""
    resume: bool = False
    """Go on from the checkpoint in the folder."""
    workers: int | None = Field(None, ge=1, le=10_000)
    """Processes that play episodes. By default one per core."""
    ray: str | None = None
    """Run the workers on Ray: "local" starts one on this machine, and anything else is a cluster's address."""
    timeout: float = Field(600.0, gt=0)
    """Seconds that one cohort may take before its worker counts as hung."""
    device: str = "cpu"
    """Where the inner jobs run."""


class TrainSettings(Recipe, Launch):
    """Train a policy with PPO."""


def find_recipe(name: object) -> Path:
    built_in, named = RECIPES / f"{name}.toml", Path(str(name)).expanduser()
    path = named if named.is_file() or not built_in.is_file() else built_in
    if not path.is_file():
        known = ", ".join(sorted(recipe.stem for recipe in RECIPES.glob("*.toml")))
        raise FileNotFoundError(f"There is no recipe file {name!r}. The built-in recipes are: {known}.")
    return path


def read_recipe(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_RECIPE:
        raise ValueError(f"{path} is larger than a recipe's limit of {LARGEST_RECIPE:,} bytes.")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"The recipe {path} is not valid TOML: {error}") from None
    # A key may be spelled as its flag is.
    keys = [key.replace("-", "_") for key in values]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"The recipe {path} sets {key} twice, with a hyphen and with an underscore.")
    return dict(zip(keys, values.values(), strict=True))
