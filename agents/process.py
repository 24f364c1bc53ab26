"""One worker process: how it is set up, how a job and its outcome travel, and why it died."""

import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol

import cloudpickle
import psutil
import torch
from tqdm import tqdm


class WorkerLost(ChildProcessError):
    """A job has no result because its worker died or hung, and not because of an error in the job."""


class WorkerTraceback(Exception):
    """The cause of an error that a job raised. It shows where in the worker that happened."""

    def __init__(self, text: str, files: list[str]) -> None:
        super().__init__(f"\n{text}")
        self.files = files


class Worker(Protocol):
    def call(self, job: bytes, timeout: float | None) -> bytes:
        """What `perform` returns for the job, or `WorkerLost`."""

    def stop(self) -> None: ...


def pack(function: Callable[..., Any], arguments: Sequence[Any]) -> bytes:
    """A job. Users' lambdas, and classes of a script or a notebook, travel by value."""
    return cloudpickle.dumps((function, arguments))


def perform(job: bytes) -> bytes:
    """Runs a job in a worker. `unpack` reads the outcome."""
    try:
        function, arguments = pickle.loads(job)
        return cloudpickle.dumps((function(*arguments), None))
    except (Exception, SystemExit) as error:
        where = traceback.format_exc(), [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        try:
            pickle.loads(outcome := cloudpickle.dumps((error, where)))
        except Exception:
            # An exception whose constructor takes arguments of its own cannot be rebuilt.
            return cloudpickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), where))
        return outcome


def unpack(outcome: bytes) -> Any:
    """A job's result, or its own exception."""
    value, where = pickle.loads(outcome)
    if where is not None:
        raise value from WorkerTraceback(*where)
    return value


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


def _serve(pipe: Connection) -> None:
    prepare_process()
    # Ctrl-C is for the parent, which saves its work and then stops us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def follow_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        pipe.send_bytes(b"ready")
        while True:
            pipe.send_bytes(perform(pipe.recv_bytes()))
    except (EOFError, OSError):
        return


class LocalWorker:
    """A process with a pipe of its own.

    A `ProcessPoolExecutor` loses all its jobs when one process dies, and hangs if that was sending its result.
    """

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()
        self._ready = False

    def call(self, job: bytes, timeout: float | None) -> bytes:
        try:
            # The time that starting takes is not the job's.
            self._ready = self._ready or bool(self._receive(None))
            self._pipe.send_bytes(job)
            return self._receive(timeout)
        except (EOFError, ConnectionError):
            self._process.join()
            raise WorkerLost(f"A worker process died: {self._cause()}") from None

    def _receive(self, timeout: float | None) -> bytes:
        # The children of a dead worker, such as a DataLoader's, can hold its end of the pipe open.
        if not wait([self._pipe, self._process.sentinel], timeout):
            raise WorkerLost(f"A worker gave no result within {timeout:g} s.")
        if not self._pipe.poll():
            raise EOFError
        return self._pipe.recv_bytes()

    def _cause(self) -> str:
        status = self._process.exitcode or 0
        if status < 0:
            hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
            return f"it got signal {-status} ({signal.strsignal(-status)}).{hint}"
        if self._ready:
            return f"its job exited with status {status}."
        return (
            "it could not start, for the reason printed above. A script that starts workers must do so under "
            '`if __name__ == "__main__":`.'
        )

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
