from pathlib import Path

import pytest

from lhopt_env.cli import main


def test_tasks_lists_each_with_a_description(capsys):
    assert main(["tasks"]) == 0
    rows = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert "handwritten digits" in rows["digits-mlp"]
    assert "family-transformer" in rows
    assert "Poisson regression" in rows["mini-poisson-0.001"]


def test_run_prints_a_table_and_never_overwrites_its_last_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert main(["run", "diabetes-mlp", "--policy", "adamw", "--lr", "1e-5"]) == 0
    lines = capsys.readouterr().out.splitlines()
    uncontrolled, steered = (float(line.split()[-1]) for line in lines[-3:-1])
    assert steered < uncontrolled
    assert "Moved most since the start, before the schedule:" in lines
    assert [path.read_bytes()[1:4] for path in (tmp_path / "runs").iterdir()] == [b"PNG"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "digits-mpl"], "Did you mean 'digits-mlp'"),
        (["run", "family-recurrent"], "is a family of tasks"),
        (["run", "absent.py:task"], "There is no file 'absent.py'"),
        (["run", "noisy-quadratic", "--policy", "absent.safetensors"], "There is no policy file"),
        (["run", "noisy-quadratic", "--lr", "fast"], "'lr' cannot be 'fast'"),
        (["run", "noisy-quadratic", "--plot", "x.docx"], "Unknown plot format 'docx'"),
        (["run", "noisy-quadratic", "--plot", "."], "is a folder"),
        (["run", "noisy-quadratic", "--plot", f"{__file__}/x.png"], "must be a writable folder"),
        (["run", "noisy-quadratic", "--policy", "x" * 999], "too long"),
        (["train", "--out", f"{__file__}/run"], "must be a writable folder"),
        (["train", "--out", "run", "--start-from", f"{Path(__file__).parents[2]}/README.md"], "not a policy file"),
        (["train"], "'out' is required"),
        (["train", "--out", "nowhere", "--resume"], "nothing to resume"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    printed, (line,) = (captured := capsys.readouterr()).out, captured.err.splitlines()
    assert not printed
    assert message in line


def test_run_takes_a_function_of_the_observation(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    agent = "def agent(seen):\n    return {'lr': 0.1 * (seen['progress'] < 0.5)}\nagent.settings = {'actions': ['lr']}"
    (tmp_path / "mine.py").write_text(agent)
    assert main(["run", "noisy-quadratic", "--policy", "mine.py:agent", "--plot", "x.SVG"]) == 0
    rates = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[2:11]]
    assert rates[0] < rates[2] < rates[-2] == rates[-1]


def test_an_unknown_flag_names_the_near_one(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--minuts", "3"])
    assert "Did you mean '--minutes'" in capsys.readouterr().err


def test_a_tasks_function_that_needs_an_argument_is_refused_by_name(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def task(size): ...")
    assert main(["run", f"{tmp_path}/mine.py:task"]) == 2
    assert "mine.py:task is called with no arguments" in capsys.readouterr().err
