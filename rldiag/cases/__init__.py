"""Broken and fixed pairs, built from the real libraries, for the notebooks, tests and benchmarks."""
