import random

import numpy as np
import torch

from lhopt_env.tasks.randomness import Purpose, Randomness, stream


def test_numpy_draws_its_seeds_stream_across_entries_and_leaves_the_outer_one_alone():
    twin = np.random.RandomState(int(stream(5, Purpose.MODEL).integers(2**31)))
    randomness, outer = Randomness(5, Purpose.MODEL, torch.device("cpu")), np.random.RandomState()
    for _ in range(3):
        outer.set_state(np.random.get_state())  # noqa: NPY002
        with randomness:
            assert np.random.normal() == twin.normal()  # noqa: NPY002
        assert np.random.normal() == outer.normal()  # noqa: NPY002


def test_reseeding_draws_what_a_new_object_of_that_seed_does():
    def draw():
        return torch.rand(1).item(), np.random.normal(), random.random()  # noqa: NPY002

    with Randomness(7, Purpose.MODEL, torch.device("cpu")):
        expected = draw()
    with (randomness := Randomness(5, Purpose.MODEL, torch.device("cpu"))):
        assert draw() != expected
        randomness.reseed(7)
        assert draw() == expected
