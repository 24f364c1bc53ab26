import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("on_two_ranks.py")
SCENARIOS = re.findall(r"^def check_(\w+)", SCRIPT.read_text(), re.MULTILINE)

pytestmark = pytest.mark.xdist_group("two ranks")


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Starting a pair of processes costs more than a scenario, so one pair runs all that were selected."""
    folder = tmp_path_factory.mktemp("ranks")
    selected = [item.callspec.params["scenario"] for item in request.session.items if item.module is request.module]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, SCRIPT, str(r), folder, *selected], env=environment) for r in (0, 1)]
    try:
        for rank in ranks:
            rank.wait(timeout=600)
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(outcomes, scenario):
    found = [outcome.get(scenario, "The process ended before this scenario.") for outcome in outcomes]
    assert found == ["passed", "passed"], "\n".join(found)
