"""Workers on a Ray cluster. Only `--ray` loads this module."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray

from lhopt_env.agents.process import Worker, WorkerLost, cores, perform, prepare_process
from lhopt_env.references import is_reference


class _Remote:
    def __init__(self) -> None:
        prepare_process()

    def call(self, job: bytes) -> bytes:
        return perform(job)


class RayWorker:
    def __init__(self, gpus: float) -> None:
        self._actor: Any = ray.remote(_Remote).options(num_cpus=1, num_gpus=gpus, scheduling_strategy="SPREAD").remote()

    def call(self, job: bytes, timeout: float | None) -> bytes:
        try:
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


@contextmanager
def connect(
    address: str, count: int | None, tasks: Sequence[Any], device: str
) -> Iterator[tuple[int, Callable[[], Worker]]]:
    """How many workers to use, and a function that starts one."""
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": "error"}
    if address == "local":
        with private_head():
            ray.init("local", num_cpus=count or cores(), include_dashboard=False, **options)
    else:
        if address != "auto":
            _check_reachable(address)
        # Other nodes lack the user's files. Ray copies the folder that relative paths start from.
        if any(is_reference(task) and not Path(task).is_absolute() for task in tasks):
            options["runtime_env"] = {"working_dir": ".", "excludes": [".git", ".venv", "venv", "/runs"]}
        ray.init(address, **options)
    try:
        resources = ray.cluster_resources()
        count = count or int(resources["CPU"])
        if count > resources["CPU"]:
            raise ValueError(f"The cluster has {resources['CPU']:g} cores, which is too few for {count} workers.")
        gpus = int(resources.get("GPU", 0)) if device.startswith("cuda") else 0
        if device.startswith("cuda") and not gpus:
            raise ValueError(f"The device is {device!r}, but the cluster has no GPU.")
        yield count, partial(RayWorker, 1 / -(-count // gpus) if gpus else 0)
    finally:
        ray.shutdown()
