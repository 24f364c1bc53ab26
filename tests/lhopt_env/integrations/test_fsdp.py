import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("lightning")
pytest.importorskip("transformers")

SCRIPT = Path(__file__).with_name("on_two_ranks.py")
SCENARIOS = re.findall(r"^def check_(\w+)", SCRIPT.read_text(), re.MULTILINE)


def test_sharded_runs_equal_one_process_and_resume(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, SCRIPT, tmp_path, *SCENARIOS], env=environment, timeout=600)
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert found == [dict.fromkeys(SCENARIOS, "passed")] * 2, "\n".join(
        text for each in found for text in each.values()
    )
