"""Result files. Each format is a context manager that yields a function, which takes columns with rows first."""
