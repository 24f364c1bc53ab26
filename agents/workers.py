"""Worker processes on this machine, which are replaced when they die or hang."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch
from tqdm import tqdm


class WorkerLost(Exception):
    """A job has no result because its worker died or hung, and not because of an error in the job."""


def _prepare() -> None:
    torch.set_num_threads(1)
    # Its default lock is a semaphore, which a stopped worker would leave behind.
    tqdm.set_lock(threading.RLock())
    # Ctrl-C is for the parent, which saves its work and then stops us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def follow_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


class LocalWorkers:
    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = self._start()

    def _start(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(self.count, multiprocessing.get_context("spawn"), _prepare)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        try:
            return self._pool.submit(function, *arguments)
        except BrokenProcessPool:
            self._pool = self._start()
            return self._pool.submit(function, *arguments)

    def result(self, job: Future[Any], timeout: float) -> Any:
        """The job's result or its own exception. It is `WorkerLost` for all jobs that were under way at a death."""
        try:
            error = job.exception(timeout)
        except TimeoutError:
            self.close()
            self._pool = self._start()
            raise WorkerLost(f"no result within {timeout:.0f} s") from None
        if isinstance(error, BrokenProcessPool):
            raise WorkerLost("its process died")
        return job.result()

    def close(self) -> None:
        for process in list((self._pool._processes or {}).values()):
            process.kill()
        self._pool.shutdown()
