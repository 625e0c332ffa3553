"""Timings of snowglm beside its peers: see ``python -m benchmarks --help``."""
