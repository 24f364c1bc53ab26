"""Workers that take jobs from one queue, here or on a Ray cluster, and are replaced when they die or hang."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from lhopt_env.agents.process import LocalWorker, Worker, WorkerLost, cores, pack, unpack


class Workers(Executor):
    """A thread per worker hands it the next job as soon as it is free, so jobs of unequal cost balance out."""

    def __init__(self, count: int, start: Callable[[], Worker], timeout: float | None) -> None:
        self.count, self._start, self._timeout = count, start, timeout
        self._threads = ThreadPoolExecutor(count)
        self._workers: dict[int, Worker] = {}
        self._lock, self._closed = threading.Lock(), False

    def _call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        thread, job = threading.get_ident(), pack(function, arguments)
        with self._lock:
            if self._closed:
                raise WorkerLost("The workers have been stopped.")
            if thread not in self._workers:
                self._workers[thread] = self._start()
        try:
            outcome = self._workers[thread].call(job, self._timeout)
        except WorkerLost:
            with self._lock:
                if not self._closed:
                    self._workers.pop(thread).stop()
            raise
        return unpack(outcome)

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
    tasks: Sequence[Any] = (),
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
