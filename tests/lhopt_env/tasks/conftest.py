import pytest

from lhopt_env.tasks.registry import find_task


@pytest.fixture
def suite_task(monkeypatch):
    """Builds a task from data that is on this machine. A test never downloads it."""
    monkeypatch.setattr("urllib.request.urlopen", lambda url, **_: pytest.skip(f"{url} is not installed"))

    def build(name):
        try:
            return find_task(name)
        except FileNotFoundError as error:
            pytest.skip(str(error))

    return build
