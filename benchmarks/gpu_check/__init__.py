"""Checks the CUDA kernels and whole Monte Carlo jobs on a GPU: their results, and their speed."""
