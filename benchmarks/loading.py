"""Opens a `results.json` of any format that was ever written."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from lhopt_env.benchmarks.measure import BudgetSweep
from lhopt_env.benchmarks.results import FORMAT, Results, TaskResult, worst_loss


def _add_worst_losses(content: dict[str, Any]) -> None:
    """From format 1 to 2. All that is new follows from the sweeps and runs."""
    for task in content["tasks"]:
        task["overfits"] = TypeAdapter(BudgetSweep).validate_python(task["ladder"]).overfits
    tasks = TypeAdapter(list[TaskResult]).validate_python(content["tasks"])
    for row in content["summary"]:
        for name, overfits in (("worst_loss", False), ("worst_overfit_loss", True)):
            worst = worst_loss(tasks, row["method"], overfits)
            row[name] = worst and asdict(worst)


def load_results(path: Path) -> Results:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] == 1:
            _add_worst_losses(content)
        if 1 <= content["format"] <= FORMAT:
            return TypeAdapter(Results).validate_python(content)
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is damaged, or is not a results.json from `lhopt bench`.") from None
    raise ValueError(f"{path} has format {content['format']}, and this version reads 1 to {FORMAT}. Upgrade lhopt-env.")
