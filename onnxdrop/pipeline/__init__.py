"""Streaming users' rows through a sampler into results, on one machine or with Ray."""
