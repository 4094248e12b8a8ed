"""A model at work: evaluation, prediction and their results."""
