"""Time one command: ``python -m benchmarks.stopwatch TIMEOUT COMMAND...``.

This is a process of its own because Linux starts a child's peak memory at its parent's, and the
parent of the benchmark has generated gigabytes of data.
"""

import json
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

RESULT = Path("timing.json")
_PART = Path("timed-part")


@contextmanager
def timed_part() -> Iterator[None]:
    """Let a timed program count only this block, and not its imports or the loading of data."""
    start = time.perf_counter()
    yield
    _PART.write_text(str(time.perf_counter() - start))


def _watch(deadline: float, totals: list[int]) -> None:
    """Sample the resident memory of all descendants, and end them at the deadline.

    Resident size is a counter, so reading it doesn't stall them as walking their page tables
    would. The price is that pages which processes share count once for each.
    """
    while True:
        time.sleep(0.1)
        total = 0
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                total += process.memory_info().rss
                if time.perf_counter() > deadline:
                    process.kill()
        totals.append(total)


def main(timeout: float, command: list[str]) -> int | str:
    start, totals = time.perf_counter(), [0]
    threading.Thread(target=_watch, args=(start + timeout, totals), daemon=True).start()
    status = subprocess.call(command)
    seconds = time.perf_counter() - start
    if status:
        return f"stopped after {timeout:g} s" if seconds > timeout else status
    # The kernel knows the exact peak of the largest process, which samples can miss.
    unit = 1 if sys.platform == "darwin" else 1024
    peak = max(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit, *totals)
    seconds = float(_PART.read_text()) if _PART.exists() else seconds
    RESULT.write_text(json.dumps({"seconds": seconds, "megabytes": peak / 1e6}))
    return 0


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
