"""The settings of the inner optimiser, shared by the environment, the population and `LHOpt`."""

from typing import Literal

from pydantic import Field

from lhopt_env.policy.settings import PolicySettings

MOST_ACCUMULATION = 64


class OptimSettings(PolicySettings):
    """A policy's settings, and those that belong to the run."""

    lr: float | None = Field(None, gt=0)
    """The starting rate. By default it follows from relative_lr."""
    weight_decay: float | None = Field(None, ge=0)
    """Decoupled weight decay on every parameter, as in torch.optim.AdamW."""
    accumulation: int | None = Field(None, ge=1, le=MOST_ACCUMULATION)
    """Micro-batches per update at the start. By default as many as update_cost, and at least 1."""
    update_cost: float = Field(0.0, ge=0)
    """The budget that each update uses up, in micro-batches."""
    open_ended: bool = False
    """Hide the budget from the schedule and the agent. There is no cool-down, and the averaged weights are judged."""
    max_consecutive_invalid: int = Field(10, ge=0)
    """Invalid steps in a row that are skipped. One more ends the run."""
    debug: bool = False
    """End the run at its first invalid step, and say where the first bad value arose. This is slow."""
    muon_dtype: Literal["float32", "bfloat16"] | None = None
    """The precision of the orthogonalisation. By default bfloat16 where the hardware makes that faster."""

    @property
    def starting_accumulation(self) -> int:
        """By default the updates use about half of the budget, and never far more."""
        return self.accumulation or round(min(max(self.update_cost, 1), MOST_ACCUMULATION))
