"""The settings of `lhopt train`: its flags, and the keys of a TOML recipe."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from lhopt_env.env.settings import EnvSettings
from lhopt_env.policy.settings import PolicySettings
from lhopt_env.settings import Settings

RECIPES = Path(__file__).parent / "recipes"


class Recipe(PolicySettings):
    """All that decides what is learned."""

    task: tuple[str, ...] = ()
    """Tasks, families or file.py:name to train on, each equally likely. By default all families."""
    minutes: float | None = Field(None, gt=0)
    """How long to train; 10 unless episodes is given. With --resume, how much longer."""
    episodes: int | None = Field(None, ge=1)
    """Stop after this many episodes instead, which makes a run repeatable. With --resume, how many more."""
    start_from: str | None = None
    """A policy file, or a shipped policy's name, to go on from. It brings its own settings."""
    imitate: float | None = Field(None, gt=0)
    """Before PPO, imitate a controller that starts lr |u| / |w| at this value in a run of 500 steps."""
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
    ppo_lr: float = Field(1e-3, gt=0)
    """PPO's learning rate, which falls to a tenth of this by the end."""
    ppo_epochs: int = Field(4, ge=1)
    """Passes over each batch of episodes."""
    entropy: float = Field(0.003, ge=0)
    """The weight of PPO's entropy bonus."""
    gae_lambda: float = Field(0.92, ge=0, le=1)
    """Lower trusts the critic more: less noise, more bias."""

    def policy_settings(self) -> PolicySettings:
        return PolicySettings(**{name: getattr(self, name) for name in PolicySettings.model_fields})

    def env_settings(self, device: str) -> EnvSettings:
        own = self.model_dump(include={"lr", "fault_rate", "steps"}) | {"task": self.task or None, "device": device}
        return EnvSettings.parse(**self.policy_settings().model_dump(), **own, reward="terminal")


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


def read_recipe(name: str) -> dict[str, Any]:
    built_in = RECIPES / f"{name}.toml"
    path = Path(name) if Path(name).is_file() or not built_in.is_file() else built_in
    if not path.is_file():
        known = ", ".join(sorted(recipe.stem for recipe in RECIPES.glob("*.toml")))
        raise FileNotFoundError(f"There is no recipe file {name!r}. The built-in recipes are: {known}.")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"The recipe {path} is not valid TOML: {error}") from None
    # A key may be spelled as its flag is.
    return {key.replace("-", "_"): value for key, value in values.items()}
