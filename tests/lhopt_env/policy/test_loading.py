import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from lhopt_env import Agent, Policy
from lhopt_env.policy.loading import load_agent

SETTINGS = {"observers": ["progress", "log-steps"], "actions": ["lr", "momentum"]}
SEEN = np.array([0.25, 3.0], dtype=np.float32)


class Counter(Agent):
    settings = SETTINGS

    def reset(self):
        self.calls = []

    def act(self, observation):
        self.calls.append(1)
        return [len(self.calls), 0]

    def state_dict(self):
        return {"calls": list(self.calls)}

    def load_state_dict(self, state):
        self.calls = list(state["calls"])


def test_each_run_has_its_own_memory_which_can_be_saved():
    agent = Counter()
    first, second = load_agent(agent), load_agent(agent)
    assert [first.act(SEEN)[0], first.act(SEEN)[0], second.act(SEEN)[0]] == [1, 2, 1]
    second.load_state_dict(first.state_dict())
    assert second.act(SEEN)[0] == pickle.loads(pickle.dumps(first)).act(SEEN)[0] == 3
    assert load_agent(first).act(SEEN)[0] == first.fork().act(SEEN)[0] == 1


@pytest.mark.parametrize(
    "source",
    [
        lambda seen: [0, -seen["progress"]],
        lambda seen: {"momentum": -seen["progress"]},
        SimpleNamespace(settings=SETTINGS, act=lambda seen: [0, -seen[0]]),
    ],
)
def test_functions_and_plain_objects_are_agents(source):
    assert load_agent(source, **SETTINGS).act(SEEN).tolist() == [0, -0.25]


@pytest.mark.parametrize("answer", [[0.0], [[0, 0]], [np.nan, 0], None, "up", {"lr": np.inf}, {"rate": 0}])
def test_wrong_moves_are_refused(answer):
    with pytest.raises(ValueError, match="agent"):
        load_agent(lambda seen: answer, **SETTINGS).act(SEEN)


def test_names_and_references(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def up(seen):\n    return {'lr': 1}\ndef make():\n    return up\nnumber = 3\n")
    assert isinstance(load_agent("muon"), Policy)
    for name in ("up", "make"):
        assert load_agent(f"{file}:{name}", **SETTINGS).act(SEEN).tolist() == [1, 0]
    for source, words in [(f"{file}:number", "not a int"), (file, "which agent"), (Counter, "instance")]:
        with pytest.raises(ValueError, match=words):
            load_agent(source)
