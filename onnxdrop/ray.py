"""Sampling with Ray Data, which the extra `ray` brings."""

from onnxdrop.predict.ray import Sampler, infer, sample, select

__all__ = ["Sampler", "infer", "sample", "select"]
