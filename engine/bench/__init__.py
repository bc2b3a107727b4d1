"""Comparisons, sweeps, micro-benchmarks and outside peers."""
