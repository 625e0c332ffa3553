"""Run a job on Beam's Dask runner, on a scheduler and two worker processes on this machine.

    python examples/dask_cluster.py CONFIG [--set section.key=value]...

On a real cluster only the scheduler's address differs: see docs/cluster.md.
"""

import contextlib
import json
import logging
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import dask
from dask.distributed import LocalCluster

WORKERS = 2


@contextlib.contextmanager
def local_cluster() -> Iterator[LocalCluster]:
    """Everything listens on loopback only. A worker that dies is started again."""
    with (
        tempfile.TemporaryDirectory() as folder,
        dask.config.set({"temporary-directory": folder}),
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=None,  # run.memory bounds the job.
            silence_logs=logging.CRITICAL,
            preload="import logging; logging.disable(logging.WARNING)",  # Beam warns on import.
        ) as cluster,
    ):
        yield cluster


def settings_for(address: str) -> dict[str, object]:
    """All that a job needs in order to run on the Dask scheduler at this address."""
    return {
        "run.runner": "beam",
        "run.workers": WORKERS,
        "run.beam_options": [
            "--runner=apache_beam.runners.dask.dask_runner.DaskRunner",
            f"--dask_client_address={address}",
        ],
    }


def main(arguments: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.disable(logging.WARNING)  # The scheduler, which runs here, imports Beam too.
    with local_cluster() as cluster:
        print(f"Dask scheduler at {cluster.scheduler_address}, with {WORKERS} workers", flush=True)
        settings = settings_for(cluster.scheduler_address)
        overrides = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        command = [sys.executable, "-m", "snowglm", "train", "--overwrite", *overrides, *arguments]
        return subprocess.run(command).returncode


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
