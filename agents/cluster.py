"""Workers on a Ray cluster. Only `--ray` loads this module."""

import json
import os
import re
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray._private.runtime_env import packaging

from lhopt_env.agents.process import Worker, WorkerLost, cores, perform, prepare_process
from lhopt_env.references import file_of, is_reference

# Ray waits for room without end. This leaves time for a lost node to be replaced.
START_SECONDS = 600.0
# Nodes report what is free with a delay, as after another run has just ended.
REPORT_SECONDS = 5.0
# `ray job submit` describes the job to its command in this variable.
_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_NEVER_COPIED = (".git", ".venv", "venv", "__pycache__", "/runs")


class _Remote:
    def __init__(self) -> None:
        prepare_process()

    def call(self, job: bytes) -> bytes:
        return perform(job)


class RayWorker:
    def __init__(self, gpus: float) -> None:
        self._actor: Any = ray.remote(_Remote).options(num_cpus=1, num_gpus=gpus, scheduling_strategy="SPREAD").remote()
        actor: Any = self._actor
        self._started = actor.__ray_ready__.remote()

    def call(self, job: bytes, timeout: float | None) -> bytes:
        try:
            # The time that starting takes is not the job's.
            if not ray.wait([self._started], timeout=START_SECONDS)[0]:
                raise WorkerLost(f"The cluster had no room for a Ray worker within {START_SECONDS:g} s.")
            return ray.get(self._actor.call.remote(job), timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            raise WorkerLost(f"A Ray worker gave no result within {timeout:g} s.") from None
        except ray.exceptions.RayError as error:
            raise WorkerLost(f"A Ray worker was lost ({type(error).__name__}).") from None

    def stop(self) -> None:
        ray.kill(self._actor)


@contextmanager
def private_head() -> Iterator[None]:
    """A Ray head that is started inside listens on loopback only, and contacts nobody.

    Ray has no public switch for either: it reads the variable for loopback once, at import, and always starts its API
    server. If one of the two private names goes, this fails before any head starts. The tests check what they control.
    """
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    loopback: AbstractContextManager[Any] = mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
    # Even with the dashboard and the statistics off, this server would query the cloud providers' metadata addresses.
    with mock.patch.dict(os.environ, quiet), loopback, mock.patch.object(ray._private.node.Node, "start_api_server"):
        yield


def _check_reachable(address: str) -> None:
    """Ray itself retries for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.port is None:
        raise ValueError(f"--ray takes 'local', 'auto' or HOST:PORT, not {address!r}.")
    try:
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except OSError as error:
        raise ConnectionError(f"No Ray cluster answers at {address}: {error}.") from None


def _excludes(folder: Path) -> list[str]:
    """Patterns for what the nodes do not get of `folder`.

    It also checks the size of the rest, which Ray does only once it has read all of it and written it to an archive.
    """
    listed = folder / ".rayignore"
    patterns = [*(listed.read_text().splitlines() if listed.is_file() else ()), *_NEVER_COPIED]
    excluded, limit = packaging._get_excludes(folder, patterns), packaging.GCS_STORAGE_MAX_SIZE
    sizes: Counter[str] = Counter()
    total, pending = 0, list(folder.iterdir())
    while pending and total < limit:
        if excluded(path := pending.pop()):
            continue
        name = path.relative_to(folder).as_posix()
        if path.is_file():
            # The archive is not compressed, and has two headers for each file, both with its name.
            size = path.stat().st_size + 76 + 2 * len(os.fsencode(name))
            sizes[name.partition("/")[0]] += size
            total += size
        elif (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
            patterns.append("/" + re.sub(r"[][*?\\]", r"\\\g<0>", name))
        elif path.is_dir():
            pending += path.iterdir()
    if total >= limit:
        ((largest, size),) = sizes.most_common(1)
        raise ValueError(
            f"{folder} is over the {limit / 2**20:.0f} MiB that Ray copies to the nodes: {largest!r} takes at least "
            f"{size / 2**20:.0f} MiB. List what the workers do not need in {listed}, or keep the folder where every "
            "node has it and name your files by absolute paths."
        )
    return patterns


def _runtime_env(tasks: Sequence[Any]) -> dict[str, Any] | None:
    """Other nodes lack the user's files. Ray copies the folder that relative paths start from, unless a job has one."""
    of_job = json.loads(os.environ.get(_JOB, "{}")).get("runtime_env") or {}
    if of_job.get("working_dir") or not any(is_reference(task) and not file_of(task).is_absolute() for task in tasks):
        return None
    return {"working_dir": ".", "excludes": [*(of_job.get("excludes") or ()), *_excludes(Path.cwd())]}


def _join(address: str, count: int | None, tasks: Sequence[Any]) -> None:
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": "error"}
    if address == "local":
        with private_head(), mock.patch.dict(os.environ):
            # A job's files are stored in its own cluster, where this one's workers would not find them.
            os.environ.pop(_JOB, None)
            ray.init("local", num_cpus=count or cores(), include_dashboard=False, **options)
        return
    if address != "auto":
        _check_reachable(address)
    # What .gitignore lists is often the data. Our `excludes` include a job's, and so may take their place.
    with mock.patch.dict(os.environ, RAY_RUNTIME_ENV_IGNORE_GITIGNORE="1", RAY_OVERRIDE_JOB_RUNTIME_ENV="1"):
        ray.init(address, runtime_env=_runtime_env(tasks), **options)


def _needs_gpu(device: str) -> bool:
    kind, _, index = device.partition(":")
    has_gpu = "GPU" in ray.cluster_resources()
    if kind == "cuda" and not has_gpu:
        raise ValueError(f"The device is {device!r}, but the cluster has no GPU.")
    # Some releases of Ray count no other kind of GPU, and their workers then have none to ask for.
    if kind == "cpu" or not has_gpu:
        return False
    if index not in ("", "0"):
        raise ValueError(
            f"Ray shows each worker one GPU of its choice, so the device must be {kind!r}, not {device!r}."
        )
    return True


def _free_resources(address: str) -> list[Mapping[str, float]]:
    """Of each node. Through Ray's client only the totals can be had."""
    if "://" in address:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return list(ray._private.state.available_resources_per_node().values())


def _fit(nodes: Sequence[Mapping[str, float]], count: int | None, needs_gpu: bool) -> tuple[int, float]:
    """How many workers, and the largest share of a GPU at which all fit. A worker's core and GPU are on one node."""
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    room = sum(cpus for cpus, gpus in sizes if gpus or not needs_gpu)
    count = count or max(room, 1)
    if count > room:
        where = " on nodes with a free GPU" if needs_gpu else ""
        raise ValueError(f"The cluster has {room} free cores{where}, which is too few for {count} workers.")
    if not needs_gpu:
        return count, 0
    per_gpu = 1
    while sum(min(cpus, gpus * per_gpu) for cpus, gpus in sizes) < count:
        per_gpu += 1
    return count, 1 / per_gpu


def _plan(address: str, count: int | None, device: str) -> tuple[int, float]:
    needs_gpu, deadline = _needs_gpu(device), time.monotonic() + REPORT_SECONDS
    while True:
        try:
            return _fit(_free_resources(address), count, needs_gpu)
        except ValueError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.1)


@contextmanager
def connect(
    address: str, count: int | None, tasks: Sequence[Any], device: str
) -> Iterator[tuple[int, Callable[[], Worker]]]:
    """How many workers to use, and a function that starts one."""
    _join(address, count, tasks)
    try:
        count, share = _plan(address, count, device)
        yield count, partial(RayWorker, share)
    finally:
        ray.shutdown()
