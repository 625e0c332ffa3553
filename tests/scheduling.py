"""What the tests of sweeps and retraining share."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DATA = {"target": "t", "label": "y", "numeric": ["x"], "categorical": ["c"]}
DECAYING = {"rule": "gd", "rate": 0.1, "decay": 0.2}


def rows(seed, count=60, targets="ab", colours=("red", "blue", "green"), slope=2.0):
    random = np.random.default_rng(seed)
    x, c = random.normal(size=count), random.integers(len(colours), size=count)
    y = slope * x + c + random.normal(0, 0.5, count)
    t = random.choice(list(targets), count)
    return pa.table({"t": t, "x": x, "c": np.array(list(colours))[c], "y": y})


def write(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
    return path


def links(model):
    """Each weight's bits, by its names."""
    table = model.weights.to_pylist()
    found = {tuple(row.values())[:-1]: row["weight"].hex() for row in table}
    assert len(found) == len(table) > 0
    return found


_STOPPING = """
import os, signal, sys
from snowglm import cli
from snowglm.pipeline.storage import Location

name, pattern, left = sys.argv.pop(1), sys.argv.pop(1), [int(sys.argv.pop(1))]
move = Location.move_to

def move_to(self, destination):
    if pattern in destination.path:
        left[0] -= 1
        if left[0] == 0:
            os.kill(os.getpid(), getattr(signal, name))
    move(self, destination)

Location.move_to = move_to
cli.main()
"""


def start_until(signal, pattern, *arguments, occurrence=1):
    """Start a command that is signalled just before it writes a path that holds ``pattern``."""
    command = [sys.executable, "-c", _STOPPING, signal, pattern, occurrence, *arguments]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
