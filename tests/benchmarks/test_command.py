import html
import json
import math
import re
from dataclasses import replace

import pytest

from lhopt_env.benchmarks import suites, worker
from lhopt_env.benchmarks.command import BenchSettings, bench
from lhopt_env.benchmarks.loading import load_results
from lhopt_env.benchmarks.methods import METHODS
from lhopt_env.benchmarks.report import render
from lhopt_env.benchmarks.runner import Runner
from lhopt_env.benchmarks.runs import SCORING_SEEDS, Outcome
from lhopt_env.benchmarks.suites import SUITES
from lhopt_env.benchmarks.tables import as_markdown
from lhopt_env.cli import main
from lhopt_env.tasks.job import Job


def test_a_cached_run_is_timed_again(judge, policy_file, monkeypatch):
    monkeypatch.setattr(worker, "TIMING_SECONDS", 0.0)
    settings = {"policy": str(policy_file), "methods": ("policy", "sgd"), "seeds": 1, "wall_clock": True}
    first, second = (judge("overfits", **settings).tasks[0].methods for _ in range(2))
    for name in ("policy", "sgd"):
        assert first[name].runs == second[name].runs
        assert first[name].step_seconds != second[name].step_seconds


def test_every_method_on_a_users_task(judge, policy_file, executed, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "TIMING_SECONDS", 0.0)
    results = judge("regression", policy=str(policy_file), methods=("all",), wall_clock=True)
    (task,) = results.tasks
    summary = {row.method: row for row in results.summary}
    assert list(summary) == list(METHODS)
    assert len({run.key for run in executed}) == len(executed)

    # Settings are chosen without the scoring seeds, and each tuning run that is reported was really made.
    muon = [run for run in executed if run.kind == "muon"]
    assert summary["muon"].tuning_runs == sum(run.seed not in SCORING_SEEDS for run in muon)
    rates = sorted({run.settings["lr"] for run in muon})
    assert {run.settings["lr"] for run in muon if run.seed in SCORING_SEEDS} <= set(rates[1:-1])
    assert (summary["optuna"].tuning_runs, summary["policy"].tuning_runs) == (24, 0)

    for name, expected in (("adamw", 1), ("adamw-fresh", 1), ("adamw-twice", 2)):
        assert summary[name].speed_up.low < expected < summary[name].speed_up.high
    assert summary["adamw-1e-3"].speed_up.value < 0.5

    policy = task.methods["policy"]
    assert task.methods["adamw"].step_time_ratio == 1
    in_time = summary["policy"].speed_up.value / policy.step_time_ratio
    assert summary["policy"].wall_clock_speed_up.value == pytest.approx(in_time)
    assert len(results.comparisons) == 23
    for comparison in results.comparisons:
        ratio = summary[comparison.method].speed_up.value / summary[comparison.over].speed_up.value
        assert comparison.ratio.value == pytest.approx(ratio)

    written = json.loads((tmp_path / "out/results.json").read_text(), parse_constant=pytest.fail)
    assert written["format"] == 2
    assert {"torch", "python"} <= set(written["made_with"]["versions"])
    assert written["tasks"][0]["methods"]["policy"]["runs"][0]["outcome"]["loss"] == policy.runs[0].outcome.loss
    page = (tmp_path / "out/report.html").read_text()
    assert "gradient-accumulation" in page
    assert not re.search(r'(src|href)="[^#]', page)


def test_a_diverged_run_scores_an_eighth_and_is_never_dropped(judge, monkeypatch, tmp_path):
    execute = worker.execute
    monkeypatch.setattr(worker, "execute", lambda r, timed: (Outcome(None), None) if r.seed == 6 else execute(r, timed))
    results = judge("regression", "overfits", methods=("adamw-fresh",))
    (row,), (first, second, third) = results.summary, results.tasks[0].methods["adamw-fresh"].speed_ups
    assert second == 1 / 8
    assert row.speed_up.value == pytest.approx((first * third / 8) ** (1 / 3))
    assert (row.diverged, row.runs, row.loss_ratio.value) == (2, 6, math.inf)
    assert "A ! marks a run that diverged" in as_markdown(results)
    assert row.worst_loss.ratio == row.worst_overfit_loss.ratio == math.inf
    assert load_results(tmp_path / "out/results.json").summary == results.summary


def test_the_worst_loss_is_reported_with_the_tasks_that_overfit_apart(judge, tmp_path):
    results = judge("regression", "brief", "overfits", methods=("adamw-1e-3", "adamw"))
    assert [task.overfits for task in results.tasks] == [False, False, True]
    ratios = {}
    for task in results.tasks:
        untuned, tuned = (math.prod(run.outcome.loss for run in entry.runs) for entry in task.methods.values())
        ratios[task.name.rpartition(":")[2]] = (untuned / tuned) ** (1 / 3)
    row = json.loads((tmp_path / "out/results.json").read_text())["summary"][0]
    assert ratios["regression"] > ratios["brief"]
    for key, name in (("worst_loss", "regression"), ("worst_overfit_loss", "overfits")):
        assert row[key] == {"task": f"{tmp_path}/mine.py:{name}", "ratio": pytest.approx(ratios[name])}
        for text in (as_markdown(results), (tmp_path / "out/report.html").read_text()):
            assert f"{ratios[name]:.2f} {row[key]['task']}" in text


def test_a_task_that_overfits_gets_a_loss_ratio_and_no_speed_up(judge):
    results = judge("overfits", methods=("adamw", "adamw-1e-3"))
    untuned, tuned = (math.prod(run.outcome.loss for run in entry.runs) for entry in results.tasks[0].methods.values())
    assert [row.speed_up for row in results.summary] == [None, None]
    assert results.summary[0].loss_ratio.value == pytest.approx((untuned / tuned) ** (1 / 3))
    assert "stops falling" in as_markdown(results)


def test_the_far_suite_has_one_seed_and_one_budget(judge, policy_file, task_file, executed, monkeypatch):
    monkeypatch.setitem(SUITES, "far", replace(SUITES["far"], tasks=(f"{task_file}:regression",)))
    policy, adamw = judge(suite="far", policy=str(policy_file)).tasks[0].methods.values()
    assert {(run.seed, run.budget) for run in executed} == {(2, 1)}
    assert policy.speed_up is None
    assert policy.loss_ratio.value == pytest.approx(policy.runs[0].outcome.loss / adamw.runs[0].outcome.loss)


def test_a_negative_loss_without_validation_is_judged_on_training_batches(judge):
    results = judge("negative", methods=("adamw",))
    assert -50 < results.tasks[0].sweep.losses[-1] < results.tasks[0].sweep.losses[0] < 0
    assert results.tasks[0].methods["adamw"].loss_ratio is None


def test_an_interrupted_benchmark_resumes_and_an_edited_task_starts_again(judge, executed, task_file, monkeypatch):
    execute = worker.execute

    def fail_after_ten(run, timed):
        if len(executed) == 10:
            raise OSError("interrupted")
        return execute(run, timed)

    monkeypatch.setattr(worker, "execute", fail_after_ten)
    with pytest.raises(OSError, match="interrupted"):
        judge("overfits", methods=("adamw",))
    monkeypatch.setattr(worker, "execute", execute)
    judge("overfits", methods=("adamw",))
    made = len(executed)
    assert len({run.key for run in executed}) == made
    task_file.write_text(task_file.read_text() + "# Any edit may matter, even one that the first steps do not show.\n")
    judge("overfits", methods=("adamw",))
    assert len(executed) == 2 * made


def test_a_tasks_name_stays_text(judge):
    name = "<script>alert(1)</script> | $\\x$"
    results = judge("overfits", methods=("adamw",))
    results = replace(results, title=name, tasks=[replace(results.tasks[0], name=name)])
    page = render(results)
    assert "<script>" not in page
    assert html.escape(name) in page
    assert r"\<script\>alert(1)\</script\> \|" in as_markdown(results)


@pytest.mark.parametrize(
    ("tasks", "settings", "message"),
    [
        (["regression"], {"methods": ("moun",)}, "Did you mean 'muon'"),
        (["regression"], {"suite": "smoke"}, "either --suite or --task"),
        (["regression"], {"split": "test"}, "test split"),
        (["regression"], {"seeds": 4}, "seeds"),
        (["regression"], {"store": "anywhere"}, "built-in"),
        (["regression"], {"policy": "missing.safetensors"}, "missing.safetensors"),
        (["fashion-mpl"], {"methods": ("adamw",)}, "Did you mean 'fashion-mlp'"),
    ],
)
def test_bad_input_is_named_before_any_run(judge, executed, tasks, settings, message):
    with pytest.raises((ValueError, OSError), match=message):
        judge(*tasks, **settings)
    assert executed == []


@pytest.mark.parametrize("spoilt", ["out", "store", "cache", "stored runs", "report"])
def test_a_place_that_cannot_be_written_is_named_before_any_work(spoilt, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Runner, "open", pytest.fail)
    file = tmp_path / {"stored runs": "store/digits-mlp.json", "report": "out/report.html/x"}.get(spoilt, spoilt)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text('{"format": 1}')
    places = ["--out", str(tmp_path / "out"), "--store", str(tmp_path / "store"), "--overwrite"]
    assert main(["bench", "--task", "digits-mlp", "--methods", "adamw", *places]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(tmp_path / file.relative_to(tmp_path).parts[0]) in line
    assert file.read_text() == '{"format": 1}'


def test_results_are_not_overwritten_unasked(judge, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.json").write_text("mine")
    with pytest.raises(FileExistsError, match="--overwrite"):
        judge("regression", methods=("adamw",), overwrite=False)
    assert (tmp_path / "out/results.json").read_text() == "mine"


def test_a_worker_process_judges_a_policy_and_the_table_is_printed(task_file, policy_file, tmp_path, capsys):
    named = {"task": (f"{task_file}:overfits",), "policy": str(policy_file), "methods": ("policy",)}
    bench(BenchSettings(out=tmp_path / "out", workers=1, wall_clock=False, **named))
    ratio = json.loads((tmp_path / "out/results.json").read_text())["summary"][0]["loss_ratio"]["value"]
    assert re.search(rf"\| Policy .*{ratio:.3f}", capsys.readouterr().out)


def test_a_short_sweep_gets_its_last_budget_only_where_a_run_beats_it(judge, monkeypatch):
    monkeypatch.setattr(suites, "OWN", replace(suites.OWN, budgets=(0.5, 1.0, 2.0)))
    (plain,) = judge("regression", methods=("adamw",)).tasks
    assert plain.sweep.budgets[-1] == 2
    execute, lower = worker.execute, Outcome(0.99 * plain.sweep.losses[-1])
    monkeypatch.setattr(worker, "execute", lambda r, timed: (lower, None) if r.seed == 6 else execute(r, timed))
    (beaten,) = judge("regression", methods=("adamw-fresh",)).tasks
    assert beaten.sweep.budgets[-1] == 8
    assert 2 < beaten.methods["adamw-fresh"].speed_ups[1] < 4


@pytest.fixture
def losses_from(monkeypatch):
    """Replaces training by a formula for each run's final loss."""
    return lambda formula: monkeypatch.setattr(worker, "execute", lambda run, timed: (Outcome(formula(run)), None))


def valley(run, best):
    return 1 + 0.01 * math.log2(run.settings["lr"] / best) ** 2


# Far above the sweep and far below it, every speed-up is clipped.
@pytest.mark.parametrize("level", [100, 1, 0.001])
@pytest.mark.parametrize("best", [1e-3 / 16, 1e-3 * 256])
def test_on_one_task_the_best_single_rate_is_the_tuned_rate(judge, policy_file, losses_from, level, best):
    losses_from(lambda run: level * valley(run, best) if run.kind == "lhopt" else valley(run, 8e-3) / run.budget**0.02)
    (task,) = judge("brief", policy=str(policy_file), methods=("rule-single-rate", "rule-tuned")).tasks
    assert task.no_speed_up is None
    assert [entry.settings["lr"] for entry in task.methods.values()] == [best, best]


def test_the_single_rate_is_found_from_a_start_that_diverges(judge, policy_file, losses_from):
    def loss(run):
        if run.kind == "lhopt":
            return None if run.settings["lr"] > 1e-3 else valley(run, 1e-3 / 8)
        return valley(run, 8e-3) / run.budget

    losses_from(loss)
    (task,) = judge("brief", policy=str(policy_file), methods=("rule-single-rate",)).tasks
    assert task.methods["rule-single-rate"].settings["lr"] == 1e-3 / 8


def test_the_single_rate_does_not_stop_in_a_dip_far_from_adamws_best_rate(judge, policy_file, losses_from):
    def loss(run):
        dip = run.kind == "lhopt" and run.settings["lr"] == 8e-3
        return (valley(run, 0.256) - 0.1 * dip) / run.budget

    losses_from(loss)
    (task,) = judge("brief", policy=str(policy_file), methods=("rule-single-rate",)).tasks
    assert task.methods["rule-single-rate"].settings["lr"] == 0.256


def test_adamw_is_tuned_from_a_rate_that_moves_no_weight(judge):
    (task,) = judge("frozen", methods=("adamw",)).tasks
    assert min(task.sweep.rates) > 0.01
    assert task.sweep.losses[-1] < 0.1 * Job(worker.load_task(task.name), 2).validate()


@pytest.mark.parametrize("seeds", [1, 2, 3])
def test_fewer_seeds_are_held_to_adamw_on_the_same_seeds(judge, policy_file, losses_from, seeds):
    # Each seed has a level of its own. The policy does what AdamW would in twice the steps.
    def loss(run):
        return 1.1**run.seed * (2**-0.5 if run.kind == "lhopt" else valley(run, 8e-3) * run.budget**-0.5)

    losses_from(loss)
    results = judge("brief", policy=str(policy_file), methods=("policy", "adamw"), seeds=seeds)
    assert [row.speed_up.value for row in results.summary] == pytest.approx([2, 1])
    assert [row.worst_loss.ratio for row in results.summary] == pytest.approx([2**-0.5, 1])


def test_one_noisy_seed_does_not_cost_a_task_its_speed_up(judge, losses_from):
    losses_from(lambda run: valley(run, 8e-3) / run.budget * (3 if (run.seed, run.budget) == (2, 0.5) else 1))
    (task,) = judge("brief", methods=("adamw",), seeds=1).tasks
    assert task.methods["adamw"].speed_ups == pytest.approx([1])


def test_a_loss_ratio_is_not_taken_over_the_worst_seeds_alone(judge, policy_file, losses_from):
    losses_from(lambda run: run.seed - 2.5 if run.kind == "lhopt" else valley(run, 8e-3))
    (row,) = judge("brief", policy=str(policy_file), methods=("policy",)).summary
    assert (row.loss_ratio, row.worst_loss, row.worst_overfit_loss) == (None, None, None)


def test_a_loss_that_takes_a_derivative_is_judged(judge, policy_file):
    methods = ("policy", "adamw", "schedule-free", "neutral", "weights-large", "policy-validated")
    (task,) = judge("derivative", policy=str(policy_file), methods=methods, seeds=1).tasks
    assert task.sweep.losses[-1] < task.sweep.losses[0]
    assert all(0 < entry.loss_ratio.value < math.inf for entry in task.methods.values())
