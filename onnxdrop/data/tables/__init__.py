"""Tables of any format, as cells, and the way from their columns to a model's inputs."""
