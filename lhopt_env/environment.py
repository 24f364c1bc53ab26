"""The Gymnasium environment behind every id."""

from typing import Any

import gymnasium as gym
import numpy as np

from lhopt_env.env.launcher import Launcher, episode_seed
from lhopt_env.env.run import Run
from lhopt_env.env.saved import Saved
from lhopt_env.env.settings import EnvSettings
from lhopt_env.env.spaces import Spaces
from lhopt_env.names import unknown
from lhopt_env.policy.own import for_agent


def check_render_mode(render_mode: str | None) -> str | None:
    if render_mode not in (None, "rgb_array"):
        raise unknown("render mode", render_mode, ["rgb_array"])
    return render_mode


def _report(run: Run) -> tuple[np.ndarray, dict[str, Any]]:
    return run.observe()[0], run.infos()[0]


class LHOptEnv(gym.Env[np.ndarray, np.ndarray]):
    """A real PyTorch training job, whose hyperparameters the agent moves a few dozen times on the way.

    The keywords are the fields of `EnvSettings`. With their defaults, which are those of `LHOpt-v2`:

    ## Actions

    Each entry lies in [-1, 1], and is the log of a factor over that of the largest one.

    | Entry | Multiplies | by up to |
    | --- | --- | --- |
    | `lr` | the learning rate | 4 |
    | `momentum` | 1 - beta | 4/3 |
    | `weight-decay` | the weight decay | 3/2 |
    | `gradient-accumulation` | micro-batches per update | 2 |
    | `lr-tensor-N` | one tensor's rate | 4 |

    ## Observations

    | Entries | Value |
    | --- | --- |
    | for the run | progress, length, update cost, trends of the gradient's norm, passes over the data, multipliers |
    | for each tensor | its rate against its size, cosines of its gradients and moves, its share of the loss's fall |

    ## Reward

    The fall in log loss over the window, so that the return is log(first / last), and no less than -log(100).

    ## Start and end

    `reset` builds the job and runs its first window. The episode is `terminated` when the budget is spent or the run
    diverges, and never `truncated`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        self.render_mode = check_render_mode(render_mode)
        self._launcher = Launcher(EnvSettings.parse(**settings), rendered=render_mode is not None)
        self.settings, self._spaces = self._launcher.settings, Spaces(self._launcher.settings)
        self.observation_space, self.action_space = self._spaces.observation, self._spaces.action
        self.observation_names, self.action_names = self._spaces.observation_names, self._spaces.action_names
        self._run: Run | None = None

    @property
    def neutral_action(self) -> np.ndarray:
        """The action that changes nothing."""
        return self._spaces.neutral

    @property
    def task_names(self) -> list[str]:
        """The tasks and families that episodes are drawn from, for `reset(options={"task": name})`."""
        return self._launcher.task_names

    @property
    def policy_settings(self) -> dict[str, Any]:
        """The `settings` of an agent that is trained here."""
        return for_agent(self.settings)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        name = self._launcher.chosen_by(options)
        super().reset(seed=seed)
        self._run, seed = None, episode_seed(seed, self.np_random)
        self._run = self._launcher.single(seed, self._launcher.draw(seed, name))
        return _report(self._run)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._run is None or self._run.ended[0]:
            raise gym.error.ResetNeeded("No episode is under way: it has ended, or not begun. Call reset() first.")
        reward = float(self._run.advance(self._spaces.moves(action))[0])
        observation, info = _report(self._run)
        return observation, reward, bool(self._run.ended[0]), False, info

    def snapshot(self) -> Saved:
        """The run as it stands, for `restore`. Taking it changes nothing."""
        if self._run is None:
            raise gym.error.ResetNeeded("There is no run to save. Call reset() first.")
        return Saved((self._run, self._np_random, self._np_random_seed), self.settings)

    def restore(self, saved: Saved) -> tuple[np.ndarray, dict[str, Any]]:
        """Goes back to a snapshot, after which the same actions give the same bits. Returns as `reset` does."""
        run, self._np_random, self._np_random_seed = Saved.load(saved, self.settings)
        self._run = run
        # A user's own action may have set something outside the model since.
        run.optimizer.refresh()
        return _report(run)

    def render(self) -> np.ndarray | None:
        """The loss and the hyperparameters so far, as `[height, width, 3]` bytes."""
        return self._run.frames(self.action_names)[0] if self.render_mode and self._run else None

    def close(self) -> None:
        self._run = None
