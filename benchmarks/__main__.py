"""Time snowglm beside its peers, and print the results as Markdown tables."""

import argparse
import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from benchmarks.bench import PROJECT, Bench
from benchmarks.cases import Case, Spread
from benchmarks.suites import SUITES

LIBRARIES = ["snowglm", "numba", "pyarrow", "vowpalwabbit", "scikit-learn", "scipy", "pandas"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="suites:\n"
        + "\n".join(f"  {name:12}{suite.cases.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", default=["headline"], help="or all; default headline")
    add("--data", type=Path, default=PROJECT / "build" / "benchmarks", help="where data is kept")
    add("--reference", type=Path, help="a folder with the data sets flights, bibtex and pos")
    add("--rows", type=int, nargs="+", help="sizes to run, in place of each suite's own")
    add("--repeat", type=int, help="runs of each job, in place of each suite's own")
    add("--only", default="", metavar="REGEX", help="run only the cases with a matching title")
    add("--timeout", type=float, default=900, help="seconds after which a run has failed")
    add("--prepare", action="store_true", help="write the data and compile, but time nothing")
    arguments = parser.parse_args()
    if arguments.suites == ["all"]:
        arguments.suites = list(SUITES)
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(sorted(unknown))}: choose from {', '.join(SUITES)}")
    if any(n is not None and n < 1 for n in [arguments.repeat, *(arguments.rows or [])]):
        parser.error("--repeat and --rows must be at least 1")
    return arguments


def machine() -> str:
    processor, versions = platform.processor(), [f"Python {platform.python_version()}"]
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{library} {version(library)}")
    memory = psutil.virtual_memory().total / 1e9
    hardware = f"{processor}, {os.cpu_count()} cores, {memory:.0f} GB, {platform.system()}"
    return f"{hardware}. {', '.join(versions)}."


def print_row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cell.replace("|", r"\|") for cell in cells), "|", flush=True)


def print_table(name: str, cases: list[Case | Spread], bench: Bench) -> None:
    runs = f"median of {bench.repeat}" if bench.repeat > 1 else "one run"
    print(f"\n### `{name}` ({runs})\n\n{SUITES[name].cases.__doc__}\n", flush=True)
    for number, case in enumerate(cases):
        cells = case.cells(bench.measure)
        if number == 0:
            print_row(cells)
            print_row("---" for _ in cells)
        print_row(cells.values())


def main() -> int:
    arguments = parse_arguments()
    tables = {
        name: [
            case
            for rows in (any(SUITES[name].sizes) and arguments.rows) or SUITES[name].sizes
            for case in SUITES[name].cases(rows)
            if re.search(arguments.only, case.title)
        ]
        for name in arguments.suites
    }
    jobs = [job for cases in tables.values() for case in cases for job in case.jobs]
    bench = Bench(
        root=arguments.data.resolve(),
        reference=arguments.reference,
        timeout=arguments.timeout,
        needed={step.key for job in jobs for step in job.chain[:-1]},
    )
    try:
        if arguments.prepare:
            for problem in dict.fromkeys(filter(None, map(bench.prepare, jobs))):
                print(problem)
        else:
            print(machine())
            print(
                "Wall time and peak memory of whole processes. A job in two tables is timed once."
            )
            for name, cases in tables.items():
                bench.repeat = arguments.repeat or SUITES[name].repeat
                print_table(name, cases, bench)
    finally:
        bench.clean()
    return int(bench.failed)


if __name__ == "__main__":
    sys.exit(main())
