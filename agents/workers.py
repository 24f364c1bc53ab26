"""Workers that take jobs from one queue, here or on a Ray cluster, and are replaced when they die or hang."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import psutil
import torch
from tqdm import tqdm


class WorkerLost(ChildProcessError):
    """A job has no result because its worker died or hung, and not because of an error in the job."""


class Worker(Protocol):
    def call(self, function: Callable[..., Any], arguments: Sequence[Any], timeout: float | None) -> Any:
        """The job's result, its own exception, or `WorkerLost`."""

    def stop(self) -> None: ...


def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def prepare_process() -> None:
    """For processes that we start, never for the user's."""
    torch.set_num_threads(1)
    # Denormal numbers slow some runs severalfold.
    torch.set_flush_denormal(True)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Its default lock is a semaphore, which a stopped worker would leave behind.
    tqdm.set_lock(threading.RLock())


def _prepare_child() -> None:
    prepare_process()
    # Ctrl-C is for the parent, which saves its work and then stops us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def follow_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


class LocalWorker:
    """A pool of one, since a pool loses all its jobs when any of its processes dies."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare_child)

    def call(self, function: Callable[..., Any], arguments: Sequence[Any], timeout: float | None) -> Any:
        try:
            job = self._pool.submit(function, *arguments)
            error = job.exception(timeout)
        except TimeoutError:
            raise WorkerLost(f"A worker gave no result within {timeout:g} s.") from None
        except BrokenProcessPool as broken:
            error = broken
        if isinstance(error, BrokenProcessPool):
            raise WorkerLost("A worker process died, perhaps for want of memory.")
        return job.result()

    def stop(self) -> None:
        for process in list((self._pool._processes or {}).values()):
            process.kill()
        self._pool.shutdown()


class Workers(Executor):
    """A thread per worker hands it the next job as soon as it is free, so jobs of unequal cost balance out."""

    def __init__(self, count: int, start: Callable[[], Worker], timeout: float | None) -> None:
        self.count, self._start, self._timeout = count, start, timeout
        self._threads = ThreadPoolExecutor(count)
        self._workers: dict[int, Worker] = {}
        self._lock, self._closed = threading.Lock(), False
        self._spent = 0.0
        self._since: dict[int, float] = {}

    @property
    def busy_seconds(self) -> float:
        """The time for which workers have had a job, added over them."""
        with self._lock:
            return self._spent + sum(time.monotonic() - since for since in self._since.values())

    def _call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                raise WorkerLost("The workers have been stopped.")
            if thread not in self._workers:
                self._workers[thread] = self._start()
            self._since[thread] = time.monotonic()
        try:
            return self._workers[thread].call(function, arguments, self._timeout)
        except WorkerLost:
            with self._lock:
                if not self._closed:
                    self._workers.pop(thread).stop()
            raise
        finally:
            with self._lock:
                self._spent += time.monotonic() - self._since.pop(thread)

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:  # type: ignore[override]
        return self._threads.submit(self._call, function, arguments)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Drops the jobs that are under way."""
        with self._lock:
            self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers.values():
            worker.stop()
        self._threads.shutdown(wait)


@contextmanager
def open_workers(
    count: int | None,
    ray: str | None = None,
    timeout: float | None = None,
    tasks: Sequence[str] = (),
    device: str = "cpu",
) -> Iterator[Workers]:
    """`count` workers, by default one per core. `ray` is "local" or a cluster's address, which `tasks` must reach."""
    with ExitStack() as stack:
        start: Callable[[], Worker] = LocalWorker
        if ray is not None:
            try:
                from lhopt_env.agents.cluster import connect
            except ModuleNotFoundError as error:
                raise ImportError(f"--ray needs the extra 'ray' of lhopt-env: {error.name} is not installed.") from None
            count, start = stack.enter_context(connect(ray, count, tasks, device))
        yield stack.enter_context(Workers(count or cores(), start, timeout))
