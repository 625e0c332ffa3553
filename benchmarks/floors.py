"""Timed programs that only move a job's data, and learn nothing."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

CORES = os.cpu_count() or 1


def _weight_files() -> list[pq.ParquetFile]:
    paths = sorted(Path("before/run").glob("**/weights/*.parquet"))
    return [pq.ParquetFile(path, read_dictionary=["feature"]) for path in paths]


def _writer(number: int, schema: pa.Schema) -> pq.ParquetWriter:
    """Return a writer with pyarrow's fastest settings for a weight table."""
    return pq.ParquetWriter(
        f"weights-{number}.parquet",
        schema,
        use_dictionary=["feature"],
        compression="none",
        write_statistics=False,
    )


def decode() -> None:
    """Decode the input."""

    def read(path: Path) -> None:
        for _ in pq.ParquetFile(path).iter_batches(2**12, use_threads=False):
            pass

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(read, Path("data").iterdir()))


def decode_and_write() -> None:
    """Decode the input, and write a table with as many rows as the weights have."""
    files = _weight_files()
    links = sum(file.metadata.num_rows for file in files)
    sample = next(max(files, key=lambda file: file.metadata.num_rows).iter_batches(2**18))

    def write(number: int) -> None:
        with _writer(number, sample.schema) as writer:
            for left in range(links // CORES, 0, -len(sample)):
                writer.write_batch(sample[:left])

    decode()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write, range(CORES)))


def rewrite() -> None:
    """Read the weights, and write them again."""

    def copy(number: int, file: pq.ParquetFile) -> None:
        with _writer(number, file.schema_arrow) as writer:
            for batch in file.iter_batches(2**18, use_threads=False):
                writer.write_batch(batch)

    files = _weight_files()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(copy, range(len(files)), files))
