"""Checks the CUDA kernels on a GPU: their results against the reference, and their speed beside a device copy."""
