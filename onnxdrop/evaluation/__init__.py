"""Judging uncertainty on labelled rows: metrics, the comparison with one pass, and the report."""
