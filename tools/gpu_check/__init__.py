"""Tests, tunes, benchmarks and profiles hoifast on a GPU, and writes the results into the docs."""
