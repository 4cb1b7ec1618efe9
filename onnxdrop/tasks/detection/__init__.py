"""Reading the outputs of a detector as boxes, and matching those across samples."""
