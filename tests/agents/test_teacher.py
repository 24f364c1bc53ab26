import numpy as np
import pytest

from lhopt_env.agents.teacher import teach

ACTIONS = ["lr", "weight-decay", "gradient-accumulation"]


def moves(**changes):
    seen = {"log-update-size/hidden": 0.0, "log-update-size/head": np.log(0.05), "log-steps": np.log(500)}
    seen |= {name.replace("_", "-"): value for name, value in changes.items()}
    return teach(np.array([list(seen.values())]), list(seen), ACTIONS, 0.05)[0]


def test_the_teacher_rests_at_its_update_size_and_answers_length_repeats_and_cost():
    assert moves() == pytest.approx([0, 0, -0.5])
    assert moves(log_steps=np.log(8000))[0] == pytest.approx(0.7 * np.log(1 / 2))
    assert moves(log_planned_passes=np.log(3), gradient_drop=5)[1] == 0
    assert moves(log_planned_passes=np.log(100))[1] == pytest.approx(0.5 * np.log(7))
    assert moves(log_update_cost=np.log(5))[2] > 0
