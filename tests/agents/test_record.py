import minari
import numpy as np
import pytest

from lhopt_env import Policy
from lhopt_env.cli import main


def record(out, *more):
    return main(["record", "--out", str(out), "--episodes", "2", *more])


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("adamw", ["--policy", "adamw", "--task", "mini-quadratic-0.003"]),
        ("random", ["--policy", "random", "--id", "LHOptMini-v0", "--split", "test"]),
    ],
)
def test_minari_loads_the_episodes_and_they_replay(tmp_path, monkeypatch, name, flags):
    monkeypatch.chdir(tmp_path.parent)
    assert record(tmp_path.name, *flags) == 0
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert [*minari.list_local_datasets()] == [f"lhopt/{name}-v0"]
    data = minari.load_dataset(f"lhopt/{name}-v0")
    assert data.total_episodes == 2
    episode, env = data[1], data.recover_environment()
    first = env.reset(seed=int(next(iter(data.storage.get_episode_metadata([1])))["seed"]))[0]
    observations, rewards, terminations, *_ = zip(*map(env.step, episode.actions), strict=True)
    assert np.array_equal(episode.observations, [first, *observations])
    assert (episode.rewards.tolist(), episode.terminations.tolist()) == ([*rewards], [*terminations])
    assert terminations[-1] and len(episode.infos["loss"]) == len(episode.observations)
    if name == "adamw":
        np.testing.assert_allclose(episode.actions[0], Policy.load(name).predict(first)[0], atol=1e-6)
    assert record(tmp_path, *flags) == 2
    assert minari.load_dataset(f"lhopt/{name}-v0").total_episodes == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--id", "LHOptMini-v0"], "which LHOptMini-v0 does not have"),
        (["--split", "test"], "Pass --id LHOptMini-v0"),
        (["--name", "../mine-v0"], "must be a Minari id"),
        (["--id", "Mini"], "Unknown environment id"),
    ],
)
def test_bad_input(tmp_path, capsys, flags, message):
    assert record(tmp_path, *flags) == 2
    assert message in capsys.readouterr().err


def test_an_interrupted_recording_leaves_nothing(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Policy, "act", interrupted)
    assert record(tmp_path, "--task", "noisy-quadratic") == 130
    assert not [*tmp_path.iterdir()]
