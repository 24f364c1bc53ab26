import json

import pytest

from lhopt_env.benchmarks import worker
from lhopt_env.benchmarks.cache import SHIPPED
from lhopt_env.benchmarks.fingerprint import Fingerprint

# The first two need a download, and the third's text differs between Python versions.
UNCHECKED = ("far-encoder", "far-language-model", "docs-gru")


@pytest.mark.xdist_group("wild")
@pytest.mark.parametrize("task", sorted(path.stem for path in SHIPPED.glob("*.json") if path.stem not in UNCHECKED))
def test_the_stored_runs_belong_to_the_task_as_it_is_now(task, monkeypatch):
    monkeypatch.setattr("urllib.request.urlopen", lambda url, **_: pytest.skip(f"{url} is not installed"))
    try:
        now = worker.describe(task).fingerprint
    except FileNotFoundError as error:
        pytest.skip(str(error))
    stored = Fingerprint(**json.loads((SHIPPED / f"{task}.json").read_text())["fingerprint"])
    assert now.matches(stored), "The task has changed. Remake its stored runs, as docs/benchmarks.md describes."
