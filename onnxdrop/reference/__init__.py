"""NumPy definitions of every operator: the specification that the kernels are tested against."""
