"""Fitting uncertainty to labelled rows."""
