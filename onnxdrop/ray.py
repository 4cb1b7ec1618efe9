"""Sampling with Ray Data, which the extra `ray` brings."""

from onnxdrop.pipeline.ray import Sampler, sample, select

__all__ = ["Sampler", "sample", "select"]
