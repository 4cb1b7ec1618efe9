"""Thirty samples of convolutional nets with dropout throughout, in plain passes."""
