import json
from dataclasses import replace
from functools import partial

import pytest
from torch import nn

from lhopt_env.benchmarks.cache import TaskCache
from lhopt_env.benchmarks.fingerprint import fingerprint
from lhopt_env.tasks import models
from lhopt_env.tasks.registry import find_task

TASK = replace(find_task("digits-mlp"), steps=30)


def with_one_pixel_changed(examples):
    images = examples.tensors[0].clone()
    images[-1, -1] += 1e-3
    return replace(examples, tensors=(images, examples.tensors[1]))


CHANGES = {
    "steps": {"steps": 31},
    "faults": {"fault_rate": 0.01},
    "width": {"model": partial(models.mlp, (64, 32, 33, 10))},
    "activation": {"model": partial(models.mlp, (64, 32, 32, 10), nn.GELU)},
    "dropout": {"model": lambda: nn.Sequential(nn.Dropout(0.05), TASK.model())},
    "loss": {"loss": lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.01)},
    "batch size": {"train": replace(TASK.train, batch_size=33)},
    "training data": {"train": with_one_pixel_changed(TASK.train)},
    "validation data": {"validation": with_one_pixel_changed(TASK.validation)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_real_change_to_a_task_misses_the_cache(change, tmp_path):
    TaskCache(fingerprint(TASK), tmp_path, None).put("run", {"loss": 1})
    assert TaskCache(fingerprint(replace(TASK, **CHANGES[change])), tmp_path, None).get("run") is None


def test_a_refactoring_and_other_rounding_keep_it(tmp_path):
    TaskCache(fingerprint(TASK), tmp_path, None).put("run", {"loss": 1})
    same = replace(
        TASK,
        name="renamed",
        model=lambda: nn.Sequential(nn.Identity(), TASK.model()),
        loss=lambda model, batch: TASK.loss(model, batch) * (1 + 3e-7),
    )
    assert fingerprint(same).probes != fingerprint(TASK).probes
    assert TaskCache(fingerprint(same), tmp_path, None).get("run") == {"loss": 1}


def test_batches_of_any_iterable_are_part_of_the_task():
    batches = [{"x": x, "y": y} for x, y in TASK.train]
    task = replace(
        TASK, loss=lambda model, b: TASK.loss(model, (b["x"], b["y"])), train=batches, validation=batches[:1]
    )
    other = replace(task, train=[*batches[:20], batches[0], *batches[21:]])
    assert fingerprint(task).matches(fingerprint(task))
    assert not fingerprint(task).matches(fingerprint(other))


@pytest.mark.parametrize("name", ["task.json", "????????????????????????.json"])
@pytest.mark.parametrize("content", [b'{"format": 1, "va', b'{"format": 1}', b"[]", b"\xff\x00"])
def test_a_damaged_or_foreign_file_is_a_miss(tmp_path, name, content):
    TaskCache(fingerprint(TASK), tmp_path, None).put("run", {"loss": 1})
    (file,) = tmp_path.rglob(name)
    file.write_bytes(content)
    found = TaskCache(fingerprint(TASK), tmp_path, None).get("run")
    # The task's own file is written again, and its runs are kept.
    assert found == ({"loss": 1} if name == "task.json" else None)


def test_shipped_results_serve_an_empty_cache_for_the_same_task_only(tmp_path):
    cache, shipped = TaskCache(fingerprint(TASK), tmp_path / "maker", None), tmp_path / "shipped"
    cache.put('a "run"', {"loss": None})
    cache.ship(shipped / "task.json", {})
    assert TaskCache(fingerprint(TASK), tmp_path / "user", shipped).get('a "run"') == {"loss": None}
    assert TaskCache(fingerprint(replace(TASK, steps=5)), tmp_path / "user", shipped).get('a "run"') is None


def test_storing_keeps_other_methods_runs_but_not_those_of_a_changed_task(tmp_path):
    def store(task, *keys):
        cache = TaskCache(fingerprint(task), tmp_path / "cache", None)
        for key in keys:
            cache.put(key, {"loss": 1})
        cache.ship(tmp_path / "task.json", {})
        return list(json.loads((tmp_path / "task.json").read_text())["entries"])

    store(TASK, "sgd")
    assert store(TASK, "adamw", 'lhopt code="abc"') == ["adamw", "sgd"]
    assert store(replace(TASK, steps=5), "muon") == ["muon"]
