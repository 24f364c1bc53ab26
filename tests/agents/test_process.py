import os
import signal

import pytest

from lhopt_env.agents.process import WorkerLost, pack, perform, unpack
from lhopt_env.agents.workers import open_workers


def test_a_crash_is_named_and_not_blamed_on_memory():
    with open_workers(1) as workers:
        assert workers.submit(lambda x: 2 * x, 4).result() == 8
        with pytest.raises(WorkerLost, match="died: it got signal 15") as caught:
            workers.submit(lambda: os.kill(os.getpid(), signal.SIGTERM)).result()
    assert "memory" not in str(caught.value)


def test_an_error_that_cannot_be_pickled_keeps_its_words_and_its_traceback():
    class Odd(Exception):
        def __init__(self, what, where):
            super().__init__(f"{what} in {where}")

    def job():
        raise Odd("trouble", "paradise")

    with pytest.raises(RuntimeError, match="Odd: trouble in paradise") as caught:
        unpack(perform(pack(job, ())))
    assert "in job" in str(caught.value.__cause__)
