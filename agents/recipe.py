"""The settings of `lhopt train`: its flags, and the keys of a TOML recipe."""

import tomllib
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from lhopt_env.policy.own import for_agent
from lhopt_env.policy.settings import PolicySettings
from lhopt_env.settings import Settings
from lhopt_env.tasks.registry import VARIED

RECIPES = Path(__file__).parent / "recipes"
LARGEST_RECIPE = 100_000


class Recipe(PolicySettings):
    """All that decides what is learned."""

    task: tuple[Any, ...] | dict[Any, Any] = (VARIED,)
    """Tasks, families or file.py:name to train on. End one in =2 to double its share."""
    minutes: float | None = Field(None, gt=0)
    """How long to train; 10 unless episodes is given. With --resume, how much longer."""
    episodes: int | None = Field(None, ge=1)
    """Stop after this many episodes instead, which makes a run repeatable. With --resume, how many more."""
    start_from: str | None = None
    """A policy file, or a shipped policy's name, to go on from. It brings its own settings, and the result is
    compared with it."""
    seed: int = Field(0, ge=0)
    """Decides the tasks and the agent's own random numbers."""
    cohort_size: int = Field(30, ge=2, le=100_000)
    """Members that share a task, weights and batches. They explore in pairs, with opposite noise."""
    cohorts: int = Field(4, ge=1, le=10_000)
    """Cohorts per PPO update."""
    update_costs: tuple[NonNegativeFloat, ...] = Field((0.0,), min_length=1)
    """Each cohort draws its update cost from these."""
    other_rules: tuple[Literal["adamw", "sgd", "muon", "shampoo"], ...] = Field((), max_length=9)
    """Rules that the policy is to serve too. Each takes a tenth of the cohorts, or more if it is named again."""
    open_share: float = Field(0.1, ge=0, le=1)
    """The share of cohorts whose budget is hidden, as it is from a run without total_steps."""
    steps: int | None = Field(None, ge=1)
    """The inner jobs' budget, in place of each task's own."""
    layers: tuple[PositiveInt, ...] = (12,)
    """The widths of the policy's hidden layers."""
    memory: int = Field(0, ge=0, le=4096)
    """The width of a GRU that the policy remembers its run with. It can be added to a policy that has none."""
    ppo_lr: float = Field(2e-3, gt=0)
    """PPO's learning rate, which falls to near zero by the end."""

    @property
    def pairs(self) -> int:
        return -(-self.cohort_size // 2)

    def policy_settings(self) -> PolicySettings:
        return PolicySettings(**for_agent(self))

    def job_keywords(self, device: str) -> dict[str, Any]:
        """The environment's settings that are not the policy's."""
        return {"task": self.task, "steps": self.steps, "device": device}

    def draw(self, rng: np.random.Generator) -> dict[str, Any]:
        """The environment's settings that each cohort draws."""
        drawn = {"update_cost": float(rng.choice(self.update_costs)), "open_ended": rng.random() < self.open_share}
        others = self.other_rules[rng.integers(10) :]
        return drawn | ({"rule": others[0]} if others else {})

    def env_keywords(self, device: str) -> dict[str, Any]:
        return for_agent(self) | self.job_keywords(device) | {"reward": "terminal", "action_type": "continuous"}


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
