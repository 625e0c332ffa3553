"""What the runners on one machine have in common: a pool that works through each step's units."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from typing import Any

from ..job import Job, Step
from . import report


def run_step(step: Step, job: Job, submit: Callable[[Any], Future]) -> Job:
    units: Sequence[Any] = step.units(job)
    futures = [submit(unit) for unit in units]
    try:
        report(step, 0, len(units))
        for done, future in enumerate(as_completed(futures), 1):
            if future.exception():
                break
            report(step, done, len(units))
        # In order, so that of several errors it is always the first that is raised.
        return step.merge(job, [future.result() for future in futures])
    finally:
        for future in futures:
            future.cancel()
