"""Every policy file that a release wrote."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open

from lhopt_env import Policy

FOLDER = Path(__file__).parent


@pytest.mark.parametrize("file", sorted(str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.safetensors")))
def test_a_policy_keeps_the_settings_that_it_was_trained_under(file):
    with safe_open(FOLDER / file, "np") as opened:
        stored = json.loads(opened.metadata()["lhopt"])["settings"]
    # Format 1 is from before this setting, and is read with it on.
    stored["fallback_roles"] = stored.pop("stand_ins", True)
    loaded = json.loads(json.dumps(dict(Policy.load(FOLDER / file).settings)))
    kept = stored.keys() & loaded.keys()
    assert kept > {"rule", "actions", "observers", "fallback_roles"}
    assert {key: loaded[key] for key in kept} == {key: stored[key] for key in kept}
