"""The run folder: all that a fleet and its coordinator say to each other."""
