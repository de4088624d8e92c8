"""Runs PyTorch models that were written for CUDA's sparse libraries, on this package's kernels."""

from .setup import install

__all__ = ["install"]
