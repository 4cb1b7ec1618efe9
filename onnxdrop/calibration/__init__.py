"""Fitting uncertainty to labelled rows, and the file that holds the fit."""
