import json
from itertools import product

import numpy as np
import pytest
from scipy import stats

from lhopt_env import Policy
from lhopt_env.benchmarks import aggregates
from lhopt_env.benchmarks.loading import load_results
from lhopt_env.benchmarks.tables import as_markdown
from lhopt_env.policy.settings import PolicySettings

RNG = np.random.default_rng(0)
# The tasks differ far more than the runs do.
X, Y = (RNG.normal(size=(runs, 8)) + 10 * np.arange(8) for runs in (5, 3))


def test_the_interquartile_mean_and_its_interval():
    found = aggregates.interquartile_mean(X)
    assert found.value == pytest.approx(np.sort(X, None)[10:30].mean())
    picks = np.random.default_rng(1).integers(5, size=(4000, 5, 8))
    resampled = np.sort(X[picks, np.arange(8)].reshape(4000, -1))[:, 10:30].mean(1)
    assert (found.low, found.high) == pytest.approx(np.quantile(resampled, (0.025, 0.975)), abs=0.05)
    assert aggregates.interquartile_mean(X[:1]).low is None


@pytest.mark.parametrize("others", [Y, Y[:1], X], ids=["several", "one", "itself"])
def test_the_probability_of_improvement_is_mann_and_whitneys(others):
    found = aggregates.probability_of_improvement(X, others)
    assert found.value == pytest.approx(stats.mannwhitneyu(X, others).statistic.mean() / (5 * len(others)))
    assert 0 < found.low < found.value < found.high < 1


def test_a_profile_counts_runs():
    shares = aggregates.profile(X, [-9, 30, 35, 99]).shares
    assert [each.value for each in shares] == [1, (X > 30).mean(), 0.5, 0]
    assert shares[1].low < shares[1].high and shares[2].low == shares[2].high


def test_bench_takes_several_training_seeds(judge, policy_file, tmp_path):
    first, files = Policy.load(policy_file), (str(policy_file), str(tmp_path / "other.safetensors"))
    weights = first.weights | {"tensor.direct.weight": -first.weights["tensor.direct.weight"]}
    Policy(PolicySettings(**first.settings), weights, **dict(first.design)).save(files[1])
    options = {"methods": ("policy", "adamw"), "seeds": 2}
    both = judge("regression", policy=files, **options)
    assert load_results(tmp_path / "out/results.json").to_json() == both.to_json()
    assert "Performance profiles" in (tmp_path / "out/report.html").read_text()
    assert json.loads((tmp_path / "out/results.json").read_text())["over_training_seeds"][0]["profile"]
    alone = [judge("regression", policy=file, **options) for file in files]
    each = [results.summary[0].speed_up.value for results in alone]
    policy, adamw = both.over_training_seeds
    assert policy.interquartile_mean.value == pytest.approx(stats.gmean(each))
    assert (policy.interquartile_mean.low, policy.interquartile_mean.high) == pytest.approx(sorted(each))
    losses = [
        [stats.gmean([run.outcome.loss for run in r.tasks[0].methods[m].runs]) for r in alone]
        for m in options["methods"]
    ]
    assert adamw.policy_is_better.value == np.mean([ours < theirs for ours, theirs in product(*losses)])
    assert "Interquartile mean" in as_markdown(both) and "Interquartile" not in as_markdown(alone[0])
    for wrong, message in (((files[0], files[0]), "the same agent"), ((files[0], "adamw"), "different settings")):
        with pytest.raises(ValueError, match=message):
            judge("regression", policy=wrong)
