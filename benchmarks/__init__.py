"""Benchmarks. Every figure is a ratio within one interleaved run."""
