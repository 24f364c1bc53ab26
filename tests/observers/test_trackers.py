"""The trackers as a run reports them, against a calculation from the weights and gradients themselves."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from lhopt_env import LHOpt, Task, Tracker
from lhopt_env.observers.trackers import TRACKERS
from lhopt_env.tasks.job import Job
from lhopt_env.tasks.models import Quadratic, own_loss

PLAIN = {"shape": "constant", "clipping": "none", "weight_decay": 0.0, "lr": 0.01}


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double().numpy()


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize("rule", ["adamw", "sgd", "muon", "shampoo"])
def test_a_run_reports_the_step_that_it_really_took(make_task, rule, monkeypatch):
    monkeypatch.setattr("lhopt_env.optim.statistics.MEMORY", 0)
    job, norm = Job(make_task(), 0), np.linalg.norm
    settings = {"observers": list(TRACKERS), "scopes": ["0", "hidden"], **PLAIN}
    # Sixty-six steps make windows of two, so each holds one sample: its last step.
    optimizer = LHOpt(job.model, 66, policy=None, rule=rule, **settings)
    layer, weights, gradients, losses, whole = list(job.model[0].parameters()), [], [], [], []
    for _ in range(6):
        optimizer.zero_grad()
        batch = job.next_batch()
        loss = job.loss(batch)
        loss.backward()
        output = nn.functional.linear(batch[0], *layer).detach()
        weights.append(flat(layer))
        gradients.append(flat(p.grad for p in layer))
        losses.append(loss.item())
        whole.append(np.log(norm(flat(p.grad for p in job.model.parameters()))))
        optimizer.step(loss=loss)
    g, p, w, u = gradients[5], gradients[4], weights[5], (weights[4] - weights[5]) / 0.01
    m = np.average(gradients[:5], axis=0, weights=0.9 ** np.arange(4, -1, -1))
    now, before, first = (np.mean(losses[i : i + 2]) for i in (4, 2, 0))
    expected = {
        "cosine-gradient-momentum/0": cosine(g, m),
        "cosine-gradient-update/0": cosine(g, u),
        "cosine-gradient-weights/0": cosine(g, w),
        "cosine-consecutive-gradients/0": cosine(g, p),
        "momentum-gradient-ratio/0": norm(g) / norm(m),
        "trust-ratio/0": norm(w) / norm(u),
        "mean-update/0": np.abs(u).mean(),
        "log-update-size/0": np.log(0.01 * norm(u) / norm(w)),
        "log-weight-growth/0": np.log(norm(w) / norm(weights[0])),
        "weights/0/median": np.median(w),
        "gradients/0/norm": norm(g),
        "updates/0/variance": u.var(),
        "activations/0/p90": np.percentile(output, 90),
        "progress": 6 / 66,
        "log-steps": np.log(66),
        "log-matrices": np.log(sum(p.ndim > 1 for p in job.model.parameters())),
        "log-parameters": np.log(sum(p.numel() for p in job.model.parameters())),
        "loss-trend": 2 * (now - before) / (now + before),
        "loss-fall": 2 * (first - now) / (now + first),
        "gradient-trend": np.mean(whole[4:]) - np.mean(whole[2:4]),
        "gradient-fall": np.mean(whole[:2]) - np.mean(whole[4:]),
        "gradient-drop": max(np.mean(whole[i : i + 2]) for i in (0, 2, 4)) - np.mean(whole[4:]),
        "gradient-spread": np.std(whole[4:]),
    }
    seen = optimizer.history[2]["observation"]
    assert {name: seen[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("noise", [0.5, 3.0])
def test_the_noise_scale_of_a_noisy_quadratic_is_recovered(play, noise, accumulation, monkeypatch):
    monkeypatch.setattr("lhopt_env.optim.statistics.MEMORY", 1)
    # At weights of one the gradient is 1 - example, so tr(Cov) / |mean|^2 is noise^2.
    examples = [[row] for row in noise * torch.randn(400, 1, 200, generator=torch.Generator().manual_seed(0))]
    task = Task(lambda: Quadratic(torch.ones(200)), own_loss, examples, steps=400)
    env = gym.make("LHOpt-v2", task=task, lr=1e-8, accumulation=accumulation, observers=["log-noise-scale"])
    assert np.exp(play(env)[0][-1, 0]) == pytest.approx(noise**2, rel=0.15)


@pytest.mark.parametrize("rule", ["adamw", "sgd", "muon", "shampoo"])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize("name", ["LHOpt-v2", "LHOpt-v0"])
def test_the_default_observation_ignores_the_unit_of_the_loss(make_task, play, rule, unit, name):
    task = make_task()
    scaled = make_task(loss=lambda model, batch: unit * task.loss(model, batch))
    plain, other = (play(gym.make(name, task=t, rule=rule, decisions=8)) for t in (task, scaled))
    np.testing.assert_allclose(other[0], plain[0], atol=2e-3)
    np.testing.assert_allclose(other[1], plain[1], atol=1e-4)


def test_summaries_can_average_over_the_window_and_drop_fields(make_task):
    job, means = Job(make_task(), 0), []
    dropped = ["norm", "variance", "median", "p10", "p90", "iqr"]
    settings = {"observers": ["weights"], "scopes": ["all"], "summaries": "window", "skip_statistics": dropped}
    settings |= {"tensor_observers": (), "tensor_actions": ()}
    optimizer = LHOpt(job.model, 60, policy=None, decisions=1, **settings, **PLAIN)
    while not optimizer.history:
        optimizer.zero_grad()
        job.loss(job.next_batch()).backward()
        means.append(flat(job.model.parameters()).mean())
        optimizer.step()
    assert optimizer.history[0]["observation"] == pytest.approx({"weights/all/mean": np.mean(means[3::4])})


def test_shares_of_clipped_and_skipped_steps(make_task, play):
    settings = {"observers": ["clipped-share", "skipped-share"], "clipping": "norm", "grad_norm_clip": 1e-4}
    observations, _, infos = play(gym.make("LHOpt-v2", task=make_task(fault_rate=0.3), decisions=2, **settings))
    steps, skipped = (np.diff([0] + [info[key] for info in infos]) for key in ("steps", "skipped_steps"))
    np.testing.assert_allclose(observations[:, :2], np.stack([np.ones(3), skipped / steps], axis=1), rtol=1e-6)


def test_users_own_trackers(make_task):
    def half_way(snapshot):
        return snapshot.run["progress"] - 0.5

    sizes = Tracker("size", lambda snapshot: snapshot.sums.size, axes=("scopes",))
    env = gym.make("LHOpt-v2", task=make_task(), observers=[half_way, sizes], scopes=["head"])
    observation, info = env.reset(seed=0)
    assert env.unwrapped.observation_names[:2] == ["half_way", "size/head"]
    assert observation[0] == pytest.approx(info["steps"] / 60 - 0.5)
    with pytest.raises(ValueError, match=r"Tracker '<lambda>' returned shape \(3,\), not \(1,\)"):
        gym.make("LHOpt-v2", task=make_task(), observers=[lambda snapshot: np.zeros(3)]).reset()
