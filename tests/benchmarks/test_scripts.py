import numpy as np
import pytest

from lhopt_env import Policy
from lhopt_env.benchmarks import overhead, readings, throughput
from lhopt_env.benchmarks.timing import in_turns


def test_contestants_alternate():
    clock = iter(range(4))
    assert in_turns(dict.fromkeys("ab", lambda: next(clock)), 2) == {"a": [0, 2], "b": [1, 3]}


def test_every_contestant_takes_the_steps_of_the_run(monkeypatch):
    steps, step = {}, overhead.Contestant._step
    monkeypatch.setattr(
        overhead.Contestant, "_step", lambda self, batch: steps.setdefault(self, []).append(step(self, batch))
    )
    table = overhead.race([*overhead.CONTESTANTS], overhead.Setup("15k", "cpu", 13, 4), monitored=True)
    assert [*map(len, steps.values())] == [2] * 4 + [13] * 4
    assert all(name in table for name in (*overhead.CONTESTANTS, *overhead.MONITORS))


@pytest.mark.parametrize("id", ["LHOpt-v0", "LHOpt-v2"])
def test_throughput_is_of_whole_episodes(make_task, id):
    batches, plain = [], make_task()
    task = make_task(steps=12, loss=lambda model, batch: batches.append(model.training) or plain.loss(model, batch))
    play = throughput.episodes(throughput.gym.make_vec(id, 2, task=task, stack=False))
    batches.clear()
    play()
    assert sum(batches) == 2 * 12


def test_the_readings_of_the_shipped_policy():
    factors = {name: factor for name, _, _, factor in readings.answers(Policy.load())}
    assert np.isfinite([*factors.values()]).all()
    assert factors["log-rate-over-weights"] < 1 < factors["log-straightness"]
