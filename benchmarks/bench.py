"""Running jobs: their data, the jobs they need, a warm-up, and then the stopwatch."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.jobs import Job
from benchmarks.stopwatch import RESULT
from benchmarks.workloads import Unavailable

PROJECT = Path(__file__).resolve().parent.parent
WARM_UP_ROWS = 1_000
SCRATCH = ".benchmark-scratch"
# An installed package has its bytecode, so a checkout may keep that too.
_AS_INSTALLED = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": str(PROJECT)}


class Timing(NamedTuple):
    seconds: float
    megabytes: float


Outcome = Timing | str
"""A timing, or the reason why there is none."""


class Failed(Exception):
    """A job ended with an error."""


@dataclass
class Bench:
    root: Path
    reference: Path | None
    timeout: float
    needed: set[str]
    """The keys of the jobs whose folders other jobs will want. The rest are deleted at once."""
    repeat: int = 1
    failed: bool = False
    _outcomes: dict[str, Outcome] = field(default_factory=dict)
    _warm: set[str] = field(default_factory=set)

    def measure(self, job: Job) -> Outcome:
        """Return the median time and the highest peak of a job's runs."""
        if job.key not in self._outcomes:
            self._outcomes[job.key] = self.prepare(job) or self._measure(job)
        return self._outcomes[job.key]

    def prepare(self, job: Job) -> str | None:
        """Write data and peers' caches, and compile. Return what went wrong, if anything did."""
        try:
            for step in job.chain:
                if step.data:
                    step.data.folder(self.root, self.reference)
                if step.lasting and not self._kept(step).exists():
                    self._run(step, keep=True)
            for step in job.resized(WARM_UP_ROWS).chain if job.compiles and not job.cold else []:
                if step.key not in self._warm:
                    self._run(step, keep=True)
                    self._warm.add(step.key)
        except Unavailable as reason:
            return f"skipped: {reason}"
        except (Failed, OSError) as reason:
            return self._fail(reason)
        return None

    def _measure(self, job: Job) -> Outcome:
        if job.needs and not job.needs.lasting:
            before = self.measure(job.needs)
            if isinstance(before, str):
                return before
        try:
            times, peaks = zip(*(self._time(job) for _ in range(self.repeat)), strict=True)
        except (Failed, OSError) as reason:
            return self._fail(reason)
        return Timing(statistics.median(times), max(peaks))

    def _fail(self, reason: Exception) -> str:
        self.failed = True
        return f"failed: {reason}"

    def clean(self) -> None:
        shutil.rmtree(self.root / SCRATCH, ignore_errors=True)

    def _time(self, job: Job) -> Timing:
        compiled = self._last_compiled()
        os.sync()  # Otherwise this job shares the machine with the writing of the last one's files.
        timing = self._run(job, keep=job.key in self.needed)
        if self._last_compiled() > compiled:  # The warm-up was too small to reach every kernel.
            timing = self._run(job, keep=job.key in self.needed)
        return timing

    def _last_compiled(self) -> float:
        return max((path.stat().st_mtime for path in self.root.glob("kernels/*/*")), default=0)

    def _kept(self, job: Job) -> Path:
        return self.root / ("peer-caches" if job.lasting else SCRATCH) / job.key

    def _run(self, job: Job, keep: bool) -> Timing:
        # Always the same folder, so that retraining finds its shards where it left them.
        folder = self.root / SCRATCH / "job"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / "job.toml").write_text(_toml(job.config))
        if job.data:
            (folder / "data").symlink_to(job.data.folder(self.root, self.reference))
        if job.needs:
            (folder / "before").symlink_to(self._kept(job.needs))
        if job.prepare:
            job.prepare(folder)

        kernels = (folder if job.cold else self.root) / "kernels"
        process = subprocess.run(
            [sys.executable, "-m", "benchmarks.stopwatch", str(self.timeout), *job.command],
            cwd=folder,
            env=os.environ | _AS_INSTALLED | {"NUMBA_CACHE_DIR": str(kernels)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        if process.returncode:
            log = self.root / f"failed-{job.key}.log"
            log.write_text(f"{job.command}\n\n{_toml(job.config)}\n{process.stderr}")
            last_line = process.stderr.strip().rpartition("\n")[2][:120]
            raise Failed(f"{last_line or f'status {process.returncode}'} (see {log.name})")

        timing = Timing(**json.loads((folder / RESULT).read_text()))
        if keep:
            shutil.rmtree(self._kept(job), ignore_errors=True)
            self._kept(job).parent.mkdir(exist_ok=True)
            folder.rename(self._kept(job))
        else:
            shutil.rmtree(folder)
        return timing


def _toml(config: dict[str, Any]) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f'"{key}" = {spell(item)}' for key, item in value.items()) + "}"
        return f"[{', '.join(map(spell, value))}]" if isinstance(value, list) else json.dumps(value)

    return "".join(f"{section} = {spell(keys)}\n" for section, keys in config.items())
