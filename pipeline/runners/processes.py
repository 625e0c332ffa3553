"""Worker processes on this machine, which hand examples to each other through scratch files."""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import loky

from ..config import Run
from ..errors import WorkerError
from ..job import Job, Step
from ..resources import worker_count
from ..startup import start_quickly
from .pool import run_step
from .tickets import Ticket, shareable


class Processes:
    # Unlike the standard pool, loky's doesn't run the user's script again in each worker.
    def __init__(self, run: Run) -> None:
        self._pool = loky.ProcessPoolExecutor(
            worker_count(run), initializer=_prepare_worker, initargs=(os.getpid(),)
        )

    def run(self, steps: Sequence[Step], job: Job) -> Job:
        config, job = job.config, shareable(job)
        try:
            for step in steps:
                submit = functools.partial(self._pool.submit, _work, step.work, Ticket.issue(job))
                job = run_step(step, job, submit)
        except loky.BrokenProcessPool:
            raise WorkerError(
                "a worker process died, perhaps for lack of memory (run.memory bounds that). "
                "Run the command again to go on"
            ) from None
        return replace(job, config=config)

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)


def _work(work: Callable[[Job, Any], Any], ticket: Ticket, unit: Any) -> Any:
    return work(ticket.redeem(), unit)


def _prepare_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its workers itself.
    start_quickly()

    def die_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()


start = Processes
