"""Every task through every way in, beside the code that a user would write by hand."""
