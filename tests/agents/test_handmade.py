import numpy as np
import pytest
import torch

from lhopt_env.agents.rollout import play


def rates(episode):
    return np.array([info["hyperparameters"]["lr"] for info in episode.infos])


def test_neutral_moves_nothing_and_random_follows_its_seed(make_task):
    assert set(rates(play(make_task(), "neutral", 0, lr=0.01))) == {0.01}
    first, again, other = (rates(play(make_task(), "random", seed, decisions=6, lr=1e-4)) for seed in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()


def test_cosine_follows_a_cosine(make_task):
    episode = play(make_task(steps=200), "cosine", 0, lr=0.01)
    ends = np.array([info["steps"] for info in episode.infos])
    expected = 0.01 * (1 + np.cos(np.pi * (ends[:-1] + ends[1:]) / 2 / 200)) / 2
    np.testing.assert_allclose(rates(episode)[1:], expected, atol=1e-4)


def test_plateau_halves_the_rate_only_while_the_loss_stalls(make_task):
    batch = [(torch.ones(2, 6), torch.ones(2, 2))]
    falling = make_task(train=batch)
    stalled = make_task(train=batch, loss=lambda model, batch: 1 + 0 * model(batch[0]).sum())
    assert rates(play(falling, "plateau", 0, lr=1e-4, decisions=7))[-1] == pytest.approx(1e-4)
    assert rates(play(stalled, "plateau", 0, lr=1e-4, decisions=7))[-1] == pytest.approx(1e-4 / 8)
