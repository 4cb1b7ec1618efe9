"""Fitting Monte Carlo uncertainty to labelled rows, and judging it against one plain pass."""
