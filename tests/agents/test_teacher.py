import numpy as np
import pytest

from lhopt_env.agents.recipe import Recipe
from lhopt_env.agents.search import search
from lhopt_env.agents.teacher import CONSTANTS, RATE_GAIN, teach

ACTIONS = ["lr", "weight-decay", "gradient-accumulation"]


def moves(**changes):
    seen = {"log-update-size/hidden": 0.0, "log-update-size/head": np.log(0.05), "log-steps": np.log(500)}
    seen |= {name.replace("_", "-"): value for name, value in changes.items()}
    return teach(np.array([list(seen.values())]), list(seen), ACTIONS, 0.05)[0]


def test_the_teacher_corrects_a_share_of_the_distance_to_its_update_size():
    assert moves(progress=0.3)[0] == pytest.approx(0)
    too_large = moves(progress=0.3, **{"log-update-size/head": np.log(0.2)})
    assert too_large[0] == pytest.approx(-RATE_GAIN * np.log(4))


def test_the_teacher_answers_length_depth_repeats_and_cost():
    rate, decay, accumulation = moves()
    assert accumulation < 0 < moves(log_update_cost=np.log(5))[2]
    assert moves(log_steps=np.log(8000))[0] < rate < moves(log_matrices=0)[0]
    assert moves(log_matrices=np.log(200))[0] == rate
    assert moves(log_planned_passes=np.log(3))[1] == decay < moves(log_planned_passes=np.log(100))[1]


def test_the_search_moves_the_update_size_towards_a_better_one(make_task):
    """The recipe's size is a hundredth of the usual one, so the larger of each mirrored pair ends lower."""
    observers = ["log-update-size", "hyperparameters"]
    recipe = Recipe(task=[make_task(steps=24)], actions=["lr"], observers=observers, imitate=4e-4, decisions=6)
    found = search(recipe, minutes=1, cohorts=3)
    assert found.keys() == CONSTANTS.keys()
    assert found["size"] > CONSTANTS["size"][0] + 0.02


def test_a_recipe_sets_the_teachers_constants_by_name():
    assert Recipe.parse(teacher='{"head": 0.5}').teacher == {"head": 0.5}
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        Recipe.parse(teacher={"heads": 0.5})
