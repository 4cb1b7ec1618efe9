"""Graph rewrites, one a file: a model in, a model and a report out."""
